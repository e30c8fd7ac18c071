"""A chain is a convolution with the steps that alone read its result. ``graphs.py`` makes two calls of each chain:

    layer -> range observer -> residual addition -> activation -> quantizer

By default the steps run one by one. A fast path lowers ``start_chain``, and decides call by call how many of the steps
its kernel takes.
"""

import functools
import math
import operator
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fxquant.accel.codes import Codes, decode
from fxquant.accel.conditions import has_constant_operands, may_skip, only_rounds
from fxquant.accel.layouts import is_channels_last
from fxquant.accel.products import is_plain_call
from fxquant.fake_quantize import FakeQuantize
from fxquant.nn import QuantizedLayer
from fxquant.nn.batch_norm import is_fixed
from fxquant.observer import RangeObserver
from fxquant.utils.lowering import lowerable

# Each step is a role and its module, if it has one. The roles are "range", "round", "identity", the names of the
# additions, and the names of the activations.
Tail = tuple[tuple[str, nn.Module | None], ...]
ADDITIONS = {"add": operator.add, "iadd": operator.iadd}
# The activations that kernels can apply, by their names in torch.nn.functional. Some only clamp to bounds.
ACTIVATIONS: dict[type, str] = {nn.ReLU: "relu", nn.ReLU6: "relu6", nn.SiLU: "silu", nn.Hardswish: "hardswish"}
BOUNDS = {None: (-math.inf, math.inf), "relu": (0.0, math.inf), "relu6": (0.0, 6.0)}
Activation = Tensor | str


class Started(NamedTuple):
    """A layer's result, the steps that remain, and the function that takes both and the addition's other operand."""

    y: Tensor
    steps: Tail
    finish: Callable[[Tensor, Tail, object], Tensor | Codes]


class Fused(NamedTuple):
    """The steps that one kernel does, in their order."""

    observer: RangeObserver | None
    summand: Tensor | None
    activation: str | None
    quantizer: FakeQuantize | None


@lowerable
def start_chain(
    layer: QuantizedLayer, x: Tensor | Codes, source: FakeQuantize | None, steps: Tail, feeds_chains: bool
) -> Started:
    """Run the layer. If only other chains read the result, as ``feeds_chains`` says, that may be ``Codes``."""
    return Started(layer(as_float(x), planned=True, source=source), steps, run_tail)


def finish_chain(started: Started, other: object = None) -> Tensor | Codes:
    return started.finish(started.y, started.steps, other)


def as_float(x: Tensor | Codes) -> Tensor:
    return decode(*x) if isinstance(x, Codes) else x


def run_tail(y: Tensor, steps: Tail, other: object) -> Tensor:
    for role, module in steps:
        y = module(y) if module is not None else ADDITIONS[role](y, other) if role in ADDITIONS else getattr(F, role)(y)
    return y


@lowerable
def finish_evaluation(y: Tensor, steps: Tail, other: object) -> Tensor:
    """Run the steps on a result that needs no gradient and may be overwritten."""
    return run_tail(y, steps, other)


def with_own_activation(layer: QuantizedLayer, steps: Tail) -> Tail:
    return steps if layer.fused_activation is None else ((layer.fused_activation, None), *steps)


def can_start(layer: QuantizedLayer, x: object) -> bool:
    """Return whether a fast path may compute the layer's result for ``x`` without calling the layer."""
    if type(x) is not Tensor or not x.is_cpu or not x.numel() or torch.is_autocast_enabled("cpu"):
        return False
    return is_channels_last(x) and layer.weight_fake_quant.quantizing and may_skip(layer)


def is_evaluation(layer: QuantizedLayer, x: Tensor | Codes, source: FakeQuantize | None) -> bool:
    """Return whether a chain is being evaluated in float32, with a BN that is folded if it has one."""
    values = x.values if isinstance(x, Codes) else x
    if source is None or not (has_constant_operands(layer, source) and can_start(layer, values)):
        return False
    in_float32 = layer.weight.dtype == torch.float32 and (isinstance(x, Codes) or x.dtype == torch.float32)
    return in_float32 and (layer.bn is None or is_fixed(layer.bn)) and is_plain_call(layer, values)


def fits_kernel(y: Tensor) -> bool:
    """Return whether the fused kernels can take a layer's result as rows of channels."""
    dense = y.is_contiguous(memory_format=torch.channels_last)
    return dense and y.dtype == torch.float32 and y.is_cpu and y.numel() > y.shape[1] > 1


@functools.cache
def for_kernel(name: str | None, device: torch.device) -> Activation:
    """Return the name of a smooth activation, or the two bounds of one that clamps: those share one compilation."""
    if name is not None and name not in BOUNDS:
        return name
    with torch.inference_mode(False):
        return torch.tensor(BOUNDS[name], dtype=torch.float32, device=device)


def activated(z: Tensor, activation: Activation) -> Tensor:
    return getattr(F, activation)(z) if isinstance(activation, str) else z.clamp(activation[0], activation[1])


def split_steps(steps: Tail, y: Tensor | None = None, other: object = None) -> tuple[Fused, Tail]:
    """Return the leading steps that one kernel can do, and the rest. It can add ``other`` only to a given ``y``."""
    observer = summand = activation = quantizer = None
    trains, count = torch.is_grad_enabled(), 0
    for role, module in steps:
        if module is not None and not may_skip(module):
            break
        if isinstance(module, RangeObserver):
            comes_first = activation is None and summand is None and observer is None
            if trains and comes_first and module.training and module.smoothing_scale is None:
                observer = module
            elif trains or module.training or module.observing:
                break
        elif isinstance(module, FakeQuantize):
            if not only_rounds(module):
                break
            quantizer = module
        elif role in ADDITIONS:
            if activation is not None or y is None or type(other) is not Tensor:
                break
            if (other.shape, other.dtype, other.device) != (y.shape, y.dtype, y.device):
                break
            summand = other
        elif role != "identity":
            if activation is not None or (summand is not None and role not in BOUNDS):
                break
            activation = role
        count += 1
    return Fused(observer, summand, activation, quantizer), steps[count:]
