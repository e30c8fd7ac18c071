"""Finds, in a running model, the layers whose input channels can be rescaled at no cost.

    layer(x * v) = layer'(x * (v / s))        where layer' has each column of the weight multiplied by s

Here v is the weight of a norm, or the rows of an earlier layer. On the way to the layers that read it, the tensor may
be reshaped, or multiplied by another, as in a gate. Any other use of it rules the rescaling out.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.weak import WeakTensorKeyDictionary

from fxquant.graph.ops import function_op
from fxquant.kinds import Kind
from fxquant.ptq.core.inspection import (
    LayerCall,
    ProductMode,
    RunningProduct,
    Survey,
    intercepting_layers,
    unrounded_activations,
)
from fxquant.ptq.core.recorded_batch import RecordedBatch
from fxquant.scheme import along
from fxquant.utils.lowering import unaccelerated
from fxquant.utils.modules import evaluating
from fxquant.utils.padding import zero_padding
from fxquant.utils.trees import tensors_in

_KEEP_CHANNELS = (Tensor.view, Tensor.reshape, Tensor.contiguous, Tensor.to, Tensor.type_as, Tensor.float, F.dropout)
_NORMS = (F.layer_norm, F.rms_norm)


@dataclass(eq=False)
class Channels:
    """The last axis of a tensor, with the parameters that scale it and the layers that read it."""

    parameters: list[tuple[Tensor, int]]  # Each with its axis of channels.
    writer: LayerCall | None = None  # The layer whose parameters those are, if they are no norm's.
    readers: dict[str, LayerCall] = field(default_factory=dict)
    power: Tensor | float = 0.0  # For each channel, the sum of the squares that were read.
    escapes: bool = False  # Whether anything else reads the tensor.

    @torch.no_grad()
    def rescale(self, scale: Tensor) -> None:
        """Divide the channels by ``scale``, and have the readers undo that."""
        for parameter, axis in self.parameters:
            parameter.div_(along(scale, axis, parameter.dim()))
        for call in self.readers.values():
            call.parameter.mul_(along(scale, 1 - call.layer.output_axis, 2))


def rescalable_channels(model: nn.Module, batches: Sequence[RecordedBatch]) -> list[Channels]:
    """Return the tensors that can be rescaled, as far as ``batches`` show."""
    flow = _Flow(fittable := Survey(model, batches[0]).fittable_layers())
    with evaluating(model), unaccelerated(), unrounded_activations(model), intercepting_layers(model, flow.operands):
        for batch in batches:
            with flow:
                outputs = batch.run(model)
            flow.escape(outputs)
    return [
        each
        for each in flow.found.values()
        if each.readers
        and not each.escapes
        and (each.writer or flow.read.isdisjoint(id(x) for x, _ in each.parameters))
        if all(name in fittable and flow.sources[name] == {each} for name in each.readers)
    ]


class _Flow(ProductMode):
    """Follows each tensor from the parameters that scale its channels to its readers."""

    def __init__(self, fittable: set[str]) -> None:
        super().__init__(self._product)
        self.found: dict[object, Channels] = {}  # By a layer's name, or the ids of a norm's parameters.
        self.sources: dict[str, set[Channels | None]] = defaultdict(set)  # What each layer has read.
        self.read: set[int] = set()  # The ids of the parameters that were used as no norm's.
        self._fittable, self._carried, self._was_product = fittable, WeakTensorKeyDictionary(), False

    def escape(self, value: object) -> None:
        """Note that the tensors in ``value`` have a reader that could not undo a scale."""
        for _, x in tensors_in(value, "", objects=True):
            if isinstance(x, nn.Parameter):
                self.read.add(id(x))
            elif x in self._carried:
                self._carried[x].escapes = True

    def __torch_function__(
        self, func: Callable[..., Tensor], types: object, args: Sequence[object] = (), kwargs: Any = None
    ) -> object:
        self._was_product = False
        result = super().__torch_function__(func, types, args, kwargs)
        is_attribute = getattr(func, "__name__", "") == "__get__" and not isinstance(result, Tensor)
        if not (self._was_product or is_attribute or isinstance(result, torch.Size | int)):
            operands = [x for _, x in tensors_in((args, kwargs), "")]
            channels, passed = self._origin(func, operands, result) if isinstance(result, Tensor) else (None, [])
            self.escape([x for x in operands if not any(x is each for each in passed)])
            if channels is not None:
                self._carried[result] = channels
        return result

    def _origin(self, func: object, operands: list[Tensor], result: Tensor) -> tuple[Channels | None, list[Tensor]]:
        """Return the channels that a result carries, if any, and the operands through which they came."""
        width, op = result.shape[-1:], function_op(func)
        vectors = [x for x in operands if isinstance(x, nn.Parameter) and x.dim() == 1 and x.shape == width]
        is_mul = op is not None and op.kind is Kind.MUL and len(operands) == 2 and operands[0] is not operands[1]
        if (is_mul and len(vectors) == 1) or (func in _NORMS and 0 < len(vectors) == len(operands) - 1):
            made = Channels([(each, 0) for each in vectors])
            return self.found.setdefault(tuple(map(id, vectors)), made), list(vectors)
        for x in operands if is_mul else operands[:1] if func in _KEEP_CHANNELS else ():
            if x in self._carried and x.shape[-1:] == width and result.is_floating_point():
                return self._carried[x], [x]
        return None, []

    def _product(self, product: RunningProduct) -> Tensor:
        call, x, result = product.call, product.input, product.run()
        channels, is_matrix = self._carried.get(x), call.weight.dim() == 2
        self.escape([each for each in product.args if each is not x or not is_matrix])
        self.sources[call.name].add(channels)
        if channels is not None and is_matrix:
            channels.readers[call.name] = call
            channels.power = channels.power + zero_padding(x).reshape(-1, x.shape[-1]).float().square().sum(0)
        has_own_bias = len(product.args) == 2 or product.op.kind is Kind.LINEAR
        if call.name in self._fittable and is_matrix and has_own_bias and call.folded is None:
            biases = [] if call.bias is None else [(call.bias, 0)]
            made = Channels([(call.parameter, call.layer.output_axis), *biases], call)
            self._carried[result] = self.found.setdefault(call.name, made)
        self._was_product = True
        return result
