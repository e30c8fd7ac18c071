"""Runs a convolution with the steps that follow it, on a CPU: as many in one kernel as may be, and the rest one by one.

That is decided call by call. A kernel takes a step only if nothing watches it: no hook, probe, exporter or compiler.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fxquant.accel import integer
from fxquant.accel.activations import BOUNDS
from fxquant.accel.codes import Codes, decode, encode, has_codes, unsigned_grid
from fxquant.accel.fused_norm import Tail, activate_and_round_, can_fuse, norm_and_round
from fxquant.accel.product import geometry_of, on_codes
from fxquant.accel.reuse import is_at_rest
from fxquant.fake_quantize import FakeQuantize
from fxquant.nn.batch_norm import is_fixed
from fxquant.utils.modules import is_unwatched

# Each step is a role and its module, if it has one. The roles: "range", "round", "idle", an addition, an activation.
Steps = tuple[tuple[str, Any], ...]
ADDITIONS = {"add": operator.add, "iadd": operator.iadd}
_FEW = 1 << 14  # Making the codes of fewer inputs than this takes longer than the float convolution.


def start_chain(layer: Any, x: Any, source: FakeQuantize | None, steps: Steps, coded: bool) -> Callable[..., Any]:
    """Run the layer. The function that this returns runs the steps, and takes the other operand of an addition.

    With ``coded``, only chains read the result, so in evaluation it may be ``Codes``, as ``x`` may be.
    """
    values = x.values if isinstance(x, Codes) else x
    fast = _is_open(layer, values)
    if fast and source is not None and (rest := _evaluate(layer, x, source, steps, coded)) is not None:
        return rest
    if isinstance(x, Codes):
        x = decode(*x)
    if fast and _trains_plainly(layer):
        y = layer.before_norm(x.contiguous(memory_format=torch.channels_last), layer.weight, layer.bias, source)
        return functools.partial(_finish_training, layer, y, steps)
    return functools.partial(_one_by_one, layer(x, planned=True, source=source, channels_last=True), steps)


def finish_chain(rest: Callable[..., Any], other: Any = None) -> Any:
    return rest(other)


def _is_open(layer: Any, x: Any) -> bool:
    if torch.compiler.is_compiling() or torch.jit.is_tracing() or torch.is_autocast_enabled("cpu"):
        return False
    usual = type(x) is Tensor and x.is_cpu and x.dim() == 4 and x.numel() > 0
    return usual and is_unwatched(layer) and "operands" not in vars(layer) and layer.weight_fake_quant.quantizing


def _trains_plainly(layer: Any) -> bool:
    norm = layer.bn
    if type(norm) is not nn.BatchNorm2d or not (norm.training and torch.is_grad_enabled()):
        return False
    plain = norm.bias is not None and norm.momentum is not None and norm.weight.dtype == torch.float32
    plain = plain and norm.track_running_stats and norm.running_mean is not None
    return plain and is_unwatched(norm) and not layer.folds_batch_statistics


def _take(layer: Any, steps: Steps, y: Tensor | None = None, other: Any = None) -> tuple[Tail, Steps]:
    """The leading steps that one kernel can do, and the others. It can add ``other`` only to a given ``y``."""
    observer = summand = quantizer = None
    activation, trains, count = layer.fused_activation, torch.is_grad_enabled(), 0
    for role, module in steps:
        if module is not None and not is_unwatched(module):
            break
        if role == "range":
            bare = activation is None and summand is None and observer is None
            if trains and bare and module.training and module.smoothing_scale is None:
                observer = module
            elif trains or module.training or module.observing:
                break
        elif role in ADDITIONS:
            alike = y is not None and type(other) is Tensor and other.shape == y.shape and other.dtype == y.dtype
            if activation is not None or not (alike and other.is_cpu):
                break
            summand = other
        elif role == "round":
            if not module.is_settled:
                break
            quantizer = module
        elif role != "idle":
            if activation is not None or (summand is not None and role not in BOUNDS):
                break
            activation = role
        count += 1
    return Tail(observer, summand, activation, quantizer), steps[count:]


def _one_by_one(y: Any, steps: Steps, other: Any) -> Any:
    for role, module in steps:
        y = module(y) if module is not None else ADDITIONS[role](y, other) if role in ADDITIONS else getattr(F, role)(y)
    return y


def _finish_training(layer: Any, y: Tensor, steps: Steps, other: Any) -> Any:
    if not can_fuse(y):
        return _one_by_one(layer.activate_(layer.after_operation(y)), steps, other)
    tail, rest = _take(layer, steps, y, other)
    return _one_by_one(norm_and_round(y, layer.bn, tail, layer.output_factor), rest, other)


def _evaluate(layer: Any, x: Any, source: FakeQuantize, steps: Steps, coded: bool) -> Callable[..., Any] | None:
    """None if this is no plain evaluation, or the input is not what the layer takes."""
    if not is_at_rest(layer, source) or not (layer.bn is None or is_fixed(layer.bn)):
        return None
    given = isinstance(x, Codes)
    values, own, weight = x.values if given else x, layer.weight_fake_quant, layer.weight
    geometry = geometry_of(layer, values)
    if geometry is None or weight.dtype != torch.float32 or not (given or x.dtype == torch.float32):
        return None
    operands, (tail, rest) = layer.folded(weight, layer.bias, source), _take(layer, steps)
    x = x if given else x.contiguous(memory_format=torch.channels_last)
    if (given or x.numel() >= _FEW) and integer.is_exact(source, own):
        finish, sink = None, tail.quantizer
        if coded and sink is not None and has_codes(sink):
            grid = unsigned_grid(sink)
            finish = integer.finishing_in_codes(tail.activation, sink, *grid)
        if codes := x if given else encode(x, source):
            y = on_codes(codes, operands, own, geometry, finish or integer.finishing(tail.activation))
            if y is not None and finish is not None:
                return functools.partial(_one_by_one, Codes(y, *grid), rest)
            if y is not None:
                return functools.partial(_finish_evaluation, layer, y, steps, tail.activation is not None)
    y = layer.product(decode(*x) if given else x, operands, None, None, True)
    return functools.partial(_finish_evaluation, layer, y, steps, False)


def _finish_evaluation(layer: Any, y: Tensor, steps: Steps, activated: bool, other: Any) -> Any:
    (_, summand, name, quantizer), rest = _take(layer, steps, y, other)
    name = None if activated else name
    if quantizer is not None and can_fuse(y):
        return _one_by_one(activate_and_round_(y, summand, name, quantizer), rest, other)
    y = y if summand is None else y.add_(summand)
    y = y if name is None else getattr(F, name)(y, inplace=True)
    return _one_by_one(y if quantizer is None else quantizer(y), rest, other)
