"""The share of a model's multiply-adds whose operands are both quantized."""

import functools
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakTensorKeyDictionary

from fxquant.fake_quantize import FakeQuantize
from fxquant.graph.ops import function_op
from fxquant.kinds import PRODUCTS, Kind
from fxquant.nn.interception import overriding
from fxquant.nn.weights import Operands
from fxquant.ptq.probes import LayerCall, activation_quantizers, intercepting_layers
from fxquant.ptq.sample import Chunk
from fxquant.utils.modules import evaluating

_COPYING = (torch.nn.functional.pad, Tensor.repeat_interleave)


class _Counter(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.rounded = WeakTensorKeyDictionary()
        self.total = self.quantized = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, op = func(*args, **kwargs or {}), function_op(func, args, kwargs)
        if op and op.kind in PRODUCTS:
            ordered = op.positional(args, kwargs or {})[0]
            first, second = (ordered[index] for index in op.operands[:2])
            work = multiply_adds(op.kind, first, second, result)
            self.total += work
            self.quantized += work * (first in self.rounded and second in self.rounded)
        elif (
            (func in _COPYING or (op and op.kind is Kind.RESHAPE))
            and torch.is_tensor(result)
            and args[0] in self.rounded
        ):
            self.rounded[result] = True
        return result


def multiply_adds(kind: Kind, first: Tensor, second: Tensor, result: Tensor) -> int:
    if kind is Kind.ATTENTION:
        return (first.numel() + result.numel()) * second.shape[-2]
    if kind in (Kind.MATMUL, Kind.LINEAR):
        return result.numel() * first.shape[-1]
    return (first if kind is Kind.DECONV else result).numel() * second[0].numel()


def quantized_share(model: nn.Module, chunk: Chunk) -> float:
    counter = _Counter()

    def activation(quantizer: FakeQuantize, *args: Any, **kwargs: Any) -> Any:
        result = type(quantizer).forward(quantizer, *args, **kwargs)
        if quantizer.quantizing and isinstance(result, Tensor):
            counter.rounded[result] = True
        return result

    def layer(call: LayerCall) -> Operands:
        operands = call.operands()
        if operands.weight_grid is not None:
            counter.rounded[operands.weight] = True
        return operands

    with evaluating(model), intercepting_layers(model, layer), ExitStack() as stack:
        for quantizer in activation_quantizers(model).values():
            stack.enter_context(overriding(quantizer, "forward", functools.partial(activation, quantizer)))
        with counter:
            chunk(model)
    return counter.quantized / max(counter.total, 1)
