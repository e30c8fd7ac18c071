"""How much of a model is quantized: the share of its multiply-adds, and the size of its weights."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakTensorKeyDictionary

from fxquant.fake_quantize import FakeQuantize
from fxquant.graph.ops import function_op, multiply_adds
from fxquant.kinds import PRODUCTS, Kind
from fxquant.nn.interception import intercept
from fxquant.nn.recurrent import Recurrence, Results
from fxquant.nn.stored import stored_modules
from fxquant.nn.weights import Operands
from fxquant.ptq.core.inspection import LayerCall, Survey, intercepting_layers
from fxquant.ptq.core.recorded_batch import RecordedBatch
from fxquant.utils.modules import evaluating

_COPYING = (torch.nn.functional.pad, Tensor.repeat_interleave)


class _Counter(TorchFunctionMode):
    """Counts all multiply-adds, and those whose operands are both in ``rounded`` or are rearranged from there."""

    def __init__(self) -> None:
        super().__init__()
        self.rounded = WeakTensorKeyDictionary()
        self.total = self.quantized = 0

    def __torch_function__(
        self, func: Callable[..., Tensor], types: object, args: Any = (), kwargs: Any = None
    ) -> object:
        result, op = func(*args, **kwargs or {}), function_op(func, args, kwargs)
        rearranges = func in _COPYING or (op and op.kind is Kind.RESHAPE)
        if op and op.kind in PRODUCTS:
            ordered = op.positional(args, kwargs or {})[0]
            first, second = (ordered[index] for index in op.operands[:2])
            work = multiply_adds(op.kind, first, second, result)
            self.total += work
            self.quantized += work * (first in self.rounded and second in self.rounded)
        elif rearranges and torch.is_tensor(result) and args[0] in self.rounded:
            self.rounded[result] = True
        return result


def quantized_share(model: nn.Module, batch: RecordedBatch) -> float:
    """Return the share of the multiply-adds whose operands are both quantized."""
    counter = _Counter()

    def activation(
        name: str, quantizer: FakeQuantize, own: Callable[..., object], *args: object, **kwargs: object
    ) -> object:
        result = own(*args, **kwargs)
        if quantizer.quantizing and isinstance(result, Tensor):
            counter.rounded[result] = True
        return result

    def layer(call: LayerCall) -> Operands:
        operands = call.operands()
        if operands.weight_grid is not None:
            counter.rounded[operands.weight] = True
        return operands

    def recurrence(name: str, module: nn.Module, own: Recurrence, *args: object) -> Results:
        before, results = counter.total, own(*args)
        counter.quantized += counter.total - before  # Only an integer LSTM runs as products.
        return results

    handlers = intercept(model, activation=activation, recurrence=recurrence)
    with evaluating(model), intercepting_layers(model, layer), handlers, counter:
        batch.run(model)
    return counter.quantized / max(counter.total, 1)


def weight_sizes(model: nn.Module, batch: RecordedBatch) -> dict[str, float]:
    """Return the MiB that the parameters take in float32, and with each quantized weight at its width."""
    stored = stored_modules(model)
    weights: list[tuple[Tensor, FakeQuantize]]
    weights = [(x, each.weight_fake_quant) for each in stored for x in each.parameters(recurse=False) if x.dim() == 2]
    weights += [
        (call.parameter, call.quantizer) for call in Survey(model, batch).calls
    ]  # A tied head has the last word.
    saved = sum({x.data_ptr(): x.numel() * (4 - _bytes_per_weight(quantizer)) for x, quantizer in weights}.values())
    total = 4 * sum(each.numel() for name, each in model.named_parameters() if "fake_quant" not in name)
    return {"float_weights_mib": total / 2**20, "quantized_weights_mib": max(total - saved, 0) / 2**20}


def _bytes_per_weight(quantizer: FakeQuantize) -> float:
    """Return the size of a code, with its share of its block's scale and zero point."""
    scheme = quantizer.scheme
    for_block = 1 if scheme.format.block_size else 4 + scheme.bit / 8 * (not scheme.symmetry)
    return scheme.bit / 8 + (for_block / scheme.block_size if scheme.block_size else 0)
