"""Which tensors have their channels on axis 1. The number of axes does not tell: ConvNeXt's blocks have them last."""

from collections.abc import Sequence

from torch import Tensor, nn

from fxquant.kinds import Kind
from fxquant.ptq.probes import LayerCall
from fxquant.ptq.products import Product, watchable
from fxquant.ptq.sample import Chunk


class Layouts:
    """The shapes that the layers of ``model`` read and write in one call."""

    def __init__(self, model: nn.Module, chunk: Chunk) -> None:
        self.of_convolutions: set[tuple[int, ...]] = set()
        self.of_matrices: set[tuple[int, ...]] = set()
        self.calls: dict[str, LayerCall] = {}
        self.input_channels: dict[str, int] = {}  # By the name of the layer.
        with watchable(model) as watch, watch(self._note):
            chunk(model)

    def _note(self, product: Product) -> Tensor:
        result, convolves = product.run(), product.op.kind in (Kind.CONV, Kind.DECONV)
        (self.of_convolutions if convolves else self.of_matrices).update((product.input.shape, result.shape))
        self.input_channels[product.call.name] = product.input.shape[1 - product.call.weight.dim() if convolves else -1]
        self.calls[product.call.name] = product.call
        return result

    def is_feature_map(self, shape: Sequence[int]) -> bool:
        """Return whether a tensor shares its channels or its size with a convolution's, and is no matrix product's."""
        shape = tuple(shape)
        alike = (each for each in self.of_convolutions if len(each) == len(shape) > 3)
        return shape not in self.of_matrices and any(x[1] == shape[1] or x[2:] == shape[2:] for x in alike)
