"""What one float pass shows of a model: the calls of its layers, and the shapes of its tensors."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from torch import Tensor, nn

from fxquant.fake_quantize import FakeQuantize
from fxquant.kinds import Kind
from fxquant.nn.weights import Operands
from fxquant.ptq.data.batch import RecordedBatch
from fxquant.ptq.inspection.layers import LayerCall, base_of, intercepting_activations, intercepting_layers
from fxquant.ptq.inspection.products import Product, ProductInterceptor
from fxquant.utils.modules import evaluating


class Survey:
    """Runs ``batch`` through a prepared model with rounding off, and notes what it meets."""

    def __init__(self, model: nn.Module, batch: RecordedBatch) -> None:
        self.calls: list[LayerCall] = []
        self.input_channels: dict[str, int] = {}  # By the name of each layer whose product was seen.
        self.activation_shapes: dict[FakeQuantize, set[tuple[int, ...]]] = defaultdict(set)
        self._conv_shapes: set[tuple[int, ...]] = set()  # Of the inputs and results of convolutions.
        self._matmul_shapes: set[tuple[int, ...]] = set()
        self._model, self._largest_bytes, self._products = model, 1, ProductInterceptor()
        with (
            evaluating(model),
            intercepting_activations(model, self._note_activation),
            intercepting_layers(model, self._note_call),
            self._products.handled_by(self._note_product),
        ):
            batch.replay(model)
        self.memory_ratio = self._largest_bytes / max(1, batch.bytes)  # The largest tensor's size over the batch's.

    def _note_activation(self, quantizer: FakeQuantize, x: Tensor) -> Tensor:
        self.activation_shapes[quantizer].add(tuple(x.shape))
        return x

    def _note_call(self, call: LayerCall) -> Operands:
        self.calls.append(call)
        return self._products.operands(call)

    def _note_product(self, product: Product) -> Tensor:
        x, result, convolves = product.input, product.run(), product.op.kind in (Kind.CONV, Kind.DECONV)
        (self._conv_shapes if convolves else self._matmul_shapes).update((x.shape, result.shape))
        self.input_channels[product.call.name] = x.shape[1 - product.call.weight.dim() if convolves else -1]
        self._largest_bytes = max(self._largest_bytes, x.nbytes, result.nbytes)
        return result

    def is_feature_map(self, shape: Sequence[int]) -> bool:
        """Return whether a tensor has its channels on axis 1. Its rank does not tell: ConvNeXt has them last.

        It must share its channels or its size with a convolution's tensor, and be no matrix product's.
        """
        shape = tuple(shape)
        alike = (each for each in self._conv_shapes if len(each) == len(shape) > 3)
        return shape not in self._matmul_shapes and any(x[1] == shape[1] or x[2:] == shape[2:] for x in alike)

    def fittable_layers(self) -> set[str]:
        """Return the layers with a stored weight that has no second use, which fitting it to the first would harm."""
        uses = Counter(call.parameter.data_ptr() for call in self.calls)
        names = Counter(id(parameter) for _, parameter in self._model.named_parameters(remove_duplicate=False))
        return {
            call.name
            for call in self.calls
            if call.name in self.input_channels and call.quantizer.quantizing
            if names[id(base_of(call.parameter))] == uses[call.parameter.data_ptr()] == 1
        }
