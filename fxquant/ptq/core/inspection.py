"""The layers of a running model, with their weights, activations and products. It stands on ``nn/interception.py``.

To intercept a product however the model spells it, the layer is given its float operands, and a ``TorchFunctionMode``
then recognizes the operation by that weight.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fxquant.errors import ConfigError
from fxquant.fake_quantize import FakeQuantize
from fxquant.fake_quantize.pairs import PAIR_LIMIT, BoundedPairs, pair_bounds, partners
from fxquant.graph.ops import Op, function_op
from fxquant.kinds import LAYERS, PRODUCTS, Kind
from fxquant.nn import QuantizedLayer, QuantizedWeights
from fxquant.nn.interception import intercept
from fxquant.nn.layer import Constant
from fxquant.nn.pruning import MaskedWeight, masked_weight
from fxquant.nn.ranges import quantizers
from fxquant.nn.weights import Operands
from fxquant.ptq.core.recorded_batch import RecordedBatch
from fxquant.scheme import Grid
from fxquant.utils.matmul import linear
from fxquant.utils.modules import evaluating


@dataclass(frozen=True)
class LayerCall:
    """One call of an operation with weights. Its weight is ``parameter``, times the ``mask`` of a pruning tool.

    The runtime's weight is that weight with BN, equalization and smoothing folded in.
    """

    name: str
    layer: QuantizedWeights
    parameter: Tensor
    bias: Tensor | None
    source: FakeQuantize | None  # The quantizer of the input.
    folded: tuple[Constant, Constant] | None  # The constant scale and shift, if those or a BN are folded in.
    operands: Callable[[], Operands]  # Returns the runtime's weight and bias, rounded.
    mask: Tensor | None = None

    @property
    def quantizer(self) -> FakeQuantize:
        return self.layer.weight_fake_quant

    @property
    def norm(self) -> Any:
        """The BN that is fused behind the layer, or None."""
        return getattr(self.layer, "bn", None)

    @property
    def weight(self) -> Tensor:
        return self.parameter if self.mask is None else self.parameter * self.mask

    @property
    def pruned(self) -> Tensor:
        """Whether each weight is exactly zero. Those stay zero, with or without a mask."""
        return self.weight == 0

    @property
    def has_bias(self) -> bool:
        """Whether ``shift_bias`` has a stored bias or a BN to write to."""
        is_stored = self.bias is not None and isinstance(base_of(self.bias), nn.Parameter)
        return is_stored or (self.folded is not None and self.norm is not None)

    def float_operands(self) -> Operands:
        """Return the runtime's weight and bias before rounding."""
        weight, bias, layer = self.layer.rescaled(self.weight, self.source), self.bias, self.layer
        if self.folded is not None and isinstance(layer, QuantizedLayer):
            factor, offset = layer.affine(weight, *self.folded)
            bias = (offset if bias is None else bias * factor + offset).to(weight.dtype)
            weight = (weight * layer.by_output_channel(factor, weight)).to(weight.dtype)
        return Operands(weight, layer.compensated(bias, weight, self.source))

    @torch.no_grad()
    def detached_operands(self) -> Operands:
        """Return ``float_operands`` as new tensor objects that need no gradient."""
        plain = self.float_operands()
        return Operands(plain.weight.detach(), None if plain.bias is None else plain.bias.detach())

    def with_weight(self, plain: Operands, weight: Tensor) -> Operands:
        """Return the float operands ``plain`` with another weight, and the bias that goes with it."""
        return Operands(weight, self.layer.compensated(plain.bias, weight - plain.weight, self.source))

    def store_weight(self, weight: Tensor) -> None:
        """Overwrite the parameter so that the runtime's weight, before rounding, is ``weight`` where not pruned."""
        multiplier = self.layer.rescaled(torch.ones_like(self.weight), self.source)
        if self.folded is not None and isinstance(self.layer, QuantizedLayer):
            factor = self.layer.affine(self.weight, *self.folded)[0]
            multiplier = multiplier * self.layer.by_output_channel(factor, multiplier)
        kept = self.pruned | (multiplier.abs() < 1e-20)
        self.parameter.copy_(torch.where(kept, self.parameter, weight / multiplier))

    def shift_bias(self, shift: Tensor) -> None:
        """Add ``shift`` to the runtime's bias."""
        if self.folded is not None and isinstance(self.layer, QuantizedLayer):
            factor = self.layer.affine(self.weight, *self.folded)[0]
            shift = (shift / factor).masked_fill(factor.abs() < 1e-20, 0)
        if self.folded is not None and self.norm is not None:
            self.norm.running_mean.sub_(shift)  # Training on batch statistics needs no correction, and forgets this.
        elif self.bias is not None:
            self.bias.add_(shift)

    def refit_grid(self) -> None:
        """Have the weight's quantizer choose its grid again."""
        observing, self.quantizer.observing = self.quantizer.observing, True
        self.operands()
        self.quantizer.observing = observing

    def code_bounds(self, weight: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the step of each element of the runtime's ``weight``, and the lowest and highest code it may take."""
        grid, quantizer = self.operands().weight_grid, self.quantizer
        assert grid is not None
        scale, low, high = grid.broadcast(weight.dim())
        steps, follows_weight = weight / scale, not quantizer.needs_calibration
        code = steps.round().clamp(low, high) if grid.format.is_integer else grid.codes(weight)
        pinned = self.pruned
        if follows_weight or grid.format.block_size:  # Such a grid would move with the extremes, so they must stay.
            pinned = pinned | _sets_range(steps, grid, low, high)
        if isinstance(quantizer, BoundedPairs) and quantizer.bounds_pairs_of(weight):
            axis = quantizer.output_axis
            code = code.clamp(*pair_bounds(code, axis))
            lowest, highest = pair_bounds(code, axis)
            low, high = torch.maximum(low, lowest), torch.minimum(high, highest)
            if follows_weight:
                pinned = pinned | ((steps + partners(steps, axis)).abs() > PAIR_LIMIT - 2e-3)
        return scale, torch.where(pinned, code, low), torch.where(pinned, code, high)


def base_of(tensor: Tensor) -> Tensor:
    """Return the tensor of which ``tensor`` is a view, or itself."""
    return tensor if tensor._base is None else tensor._base


def _sets_range(steps: Tensor, grid: Grid, low: Tensor, high: Tensor) -> Tensor:
    """Return which weights are the extremes that a grid takes its scales from."""
    if grid.format.block_size:  # A block's scale is rounded, so its largest weight may lie short of the range's end.
        sizes = steps.abs().movedim(grid.axis or 0, -1).unflatten(-1, (-1, grid.block_size))
        return (sizes == sizes.amax(-1, keepdim=True)).flatten(-2).movedim(-1, grid.axis or 0)
    if grid.block_size:  # Each block has its own, at the end of the range.
        extreme = (steps > high - 1e-3) | (steps < low + 1e-3)
    else:
        others = [axis for axis in range(steps.dim()) if axis != grid.axis]
        extreme = (steps == steps.amax(others, keepdim=True)) | (steps == steps.amin(others, keepdim=True))
    return extreme & ((steps > high - 0.5) | (steps < low + 0.5))


def intercepting_layers(model: nn.Module, handle: Callable[[LayerCall], Operands]) -> AbstractContextManager[None]:
    """Return a context in which ``handle`` gives the operands of every operation with weights."""
    masks: dict[str, MaskedWeight | None] = {}

    def operands(
        name: str, layer: QuantizedWeights, own: Callable[..., Operands], *args: Any, **kwargs: Any
    ) -> Operands:
        weight, bias, source, *constants = args
        folds = kwargs.get("fold") and isinstance(layer, QuantizedLayer) and layer.folds(*constants)
        if name not in masks:
            masks[name] = masked_weight(layer, weight)
        parameter, mask = masks[name] or (weight, None)

        def compute() -> Operands:
            return own(parameter if mask is None else parameter * mask, *args[1:], **kwargs)

        folded = (constants[0], constants[1]) if folds else None
        return handle(LayerCall(name, layer, parameter, bias, source, folded, compute, mask))

    return intercept(model, operands=operands)


def intercepting_activations(
    model: nn.Module, handle: Callable[[FakeQuantize, Tensor], Tensor]
) -> AbstractContextManager[None]:
    """Return a context in which ``handle`` gets each smoothed activation, and stands in for its rounding."""

    def rounding(name: str, quantizer: FakeQuantize, own: Callable[..., Tensor], x: Tensor) -> Tensor:
        return handle(quantizer, x)

    return intercept(model, rounding=rounding)


def unrounded_activations(model: nn.Module) -> AbstractContextManager[None]:
    """Return a context in which no activation is rounded. ``model`` may be a single quantizer."""
    return intercepting_activations(model, lambda _, x: x)


@contextmanager
def in_float(model: nn.Module) -> Iterator[None]:
    """Round neither weights nor activations, and change no switch."""
    with intercepting_layers(model, LayerCall.detached_operands), unrounded_activations(model):
        yield


def require_quantizing(model: nn.Module) -> nn.Module:
    """Return ``model``, or raise unless it is calibrated and rounds to fixed grids."""
    found = quantizers(model).values()
    observing = any(each.observing and not each.for_weight for each in found)
    if observing or not any(each.calibrated and each.quantizing for each in found):
        raise ConfigError(
            "The model must be calibrated, with quantization on and observers off. Call fxquant.calibrate(model, "
            "batches) first, or enable_quantization(model) after calibrating by hand."
        )
    return model


@dataclass(frozen=True)
class RunningProduct:
    """A convolution or matrix product that is about to run, on the float operands of ``call``."""

    call: LayerCall
    op: Op
    function: Callable[..., Tensor]
    args: list[Any]
    kwargs: dict[str, object]
    takes_bias: bool  # Whether the layer's bias is the third argument.
    importance: Tensor | None = None  # A weight for each position of the result, if a fit is to use such.

    @property
    def input(self) -> Tensor:
        return self.args[self.op.operands[0]]

    def run(self, operands: Operands | None = None, input: Tensor | None = None) -> Tensor:
        """Return the result, with other operands or another input if they are given."""
        args = list(self.args)
        if input is not None:
            args[self.op.operands[0]] = input
        if operands is not None:
            args[self.op.operands[1]] = operands.weight
            if self.takes_bias:
                args[2:3] = [operands.bias]
        if len({each.dtype for each in args if isinstance(each, Tensor)}) > 1:  # Autocast may be off by now.
            args = [each.float() if isinstance(each, Tensor) else each for each in args]
        return self.function(*args, **self.kwargs)

    def option(self, name: str, default: int) -> Any:
        """Return an argument of a convolution."""
        position = 3 + ("stride", "padding", "dilation", "groups").index(name)
        return self.args[position] if position < len(self.args) else self.kwargs.get(name, default)


@contextmanager
def intercepting_products(model: nn.Module, handle: Callable[[RunningProduct], Tensor]) -> Iterator[None]:
    """Let ``handle`` compute every product with weights that ``model`` makes in this thread."""
    with ProductMode(handle) as products, intercepting_layers(model, products.operands):
        yield


class ProductMode(TorchFunctionMode):
    """Has ``handle`` compute the products whose weights ``operands`` has given out. Each thread needs its own."""

    def __init__(self, handle: Callable[[RunningProduct], Tensor]) -> None:
        super().__init__()
        self.handle = handle
        self.expected: dict[int, tuple[LayerCall, Operands]] = {}  # By the id of the weight.

    def operands(self, call: LayerCall) -> Operands:
        """Return the float operands, and expect their product. This is the handler for ``intercepting_layers``."""
        plain = call.detached_operands()
        self.expected[id(plain.weight)] = call, plain
        return plain

    def __torch_function__(
        self, func: Callable[..., Tensor], types: object, args: Sequence[object] = (), kwargs: Any = None
    ) -> object:
        kwargs = kwargs or {}
        function = linear if func is F.linear else func  # The same operation, with a lowering.
        if self.expected and (op := function_op(func, args, kwargs)) and op.kind in PRODUCTS:
            ordered, named = op.positional(args, kwargs)
            if len(ordered) > op.operands[1] and (found := self.expected.pop(id(ordered[op.operands[1]]), None)):
                takes_bias = op.kind in LAYERS and found[1].bias is not None
                return self.handle(RunningProduct(found[0], op, function, ordered, named, takes_bias))
        return func(*args, **kwargs)


class Survey:
    """Runs ``batch`` through a prepared model with rounding off, and notes what it meets."""

    def __init__(self, model: nn.Module, batch: RecordedBatch) -> None:
        self.calls: list[LayerCall] = []
        self.input_channels: dict[str, int] = {}  # By the name of each layer whose product was seen.
        self.activation_shapes: dict[FakeQuantize, set[tuple[int, ...]]] = defaultdict(set)
        self._conv_shapes: set[tuple[int, ...]] = set()  # Of the inputs and results of convolutions.
        self._matmul_shapes: set[tuple[int, ...]] = set()
        self._model, self._products = model, ProductMode(self._note_product)
        self._largest_bytes = self._last_bytes = 1
        with (
            evaluating(model),
            intercepting_activations(model, self._note_activation),
            intercepting_layers(model, self._note_call),
            self._products,
        ):
            batch.run(model)
        # The size of the largest tensor over that of the batch: before the last result, and with it.
        self.inner_memory_ratio = self._largest_bytes / max(1, batch.bytes)
        self.memory_ratio = max(self._largest_bytes, self._last_bytes) / max(1, batch.bytes)

    def _note_activation(self, quantizer: FakeQuantize, x: Tensor) -> Tensor:
        self.activation_shapes[quantizer].add(tuple(x.shape))
        return x

    def _note_call(self, call: LayerCall) -> Operands:
        self.calls.append(call)
        return self._products.operands(call)

    def _note_product(self, product: RunningProduct) -> Tensor:
        x, result, convolves = product.input, product.run(), product.op.kind in (Kind.CONV, Kind.DECONV)
        (self._conv_shapes if convolves else self._matmul_shapes).update((x.shape, result.shape))
        self.input_channels[product.call.name] = x.shape[1 - product.call.weight.dim() if convolves else -1]
        # A pass holds a result while it waits at a later layer. The last one, which may be logits, is not held.
        self._largest_bytes, self._last_bytes = max(self._largest_bytes, x.nbytes, self._last_bytes), result.nbytes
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
