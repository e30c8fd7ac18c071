"""In evaluation, convolutions run on INT8 kernels that also activate and round, and hand each other 8-bit codes."""

import math

import torch
from torch import Tensor

from fxquant.accel import chains, int8
from fxquant.accel.chains import Started, Tail
from fxquant.accel.codes import Codes, encode, has_codes, highest_code, unsigned_grid
from fxquant.accel.conditions import autocast_type, has_constant_operands, is_plain_float, may_skip, only_rounds
from fxquant.accel.int8 import Epilogue
from fxquant.accel.layouts import is_channels_last
from fxquant.accel.products import geometry_of, is_plain_call
from fxquant.accel.registry import fast_path
from fxquant.fake_quantize import FakeQuantize
from fxquant.nn import QuantizedLayer
from fxquant.nn.batch_norm import is_fixed
from fxquant.observer import RangeObserver
from fxquant.utils.lowering import lowers, reference_of

MIN_INPUTS = 1 << 14  # Making the codes of fewer inputs than this takes longer than the float convolution.
BOUNDS = {None: (-math.inf, math.inf), "relu": (0.0, math.inf), "relu6": (0.0, 6.0)}  # These activations only clamp.
_ACTIVATIONS = ("relu", "relu6", "silu", "hardswish")


@fast_path("integer_evaluation")
def applies(layer: QuantizedLayer, x: Tensor | Codes, source: FakeQuantize | None, *others: object) -> bool:
    if source is None or torch.is_grad_enabled():
        return False
    if isinstance(x, Codes):
        x = x.values
    elif not (is_plain_float(x) and x.is_cpu and x.dtype == torch.float32 and x.numel() >= MIN_INPUTS):
        return False
    if not (has_constant_operands(layer, source) and int8.is_exact(source, layer.weight_fake_quant)):
        return False
    in_float32 = layer.weight.dtype == torch.float32 and autocast_type(x) is None
    is_folded = layer.bn is None or is_fixed(layer.bn)
    return (
        in_float32
        and is_folded
        and x.dim() == layer.weight.dim() == 4
        and is_channels_last(x)
        and may_skip(layer)
        and is_plain_call(layer, x)
    )


def _split(steps: Tail) -> tuple[str | None, Tail]:
    """Return the activation that the kernel can apply, and the steps that then remain to be done."""
    activation = None
    for index, (role, module) in enumerate(steps):
        if module is not None and not may_skip(module):
            return activation, steps[index:]
        if role in _ACTIVATIONS and activation is None:
            activation = role
        elif isinstance(module, RangeObserver) and not (module.training or module.observing):
            continue
        elif role != "identity" or not chains.is_identity(module):
            return activation, steps[index:]
    return activation, ()


@lowers(chains.start_chain, when=applies)
def _start(layer: QuantizedLayer, x: Tensor | Codes, source: FakeQuantize, steps: Tail, feeds_chains: bool) -> Started:
    operands = layer.operands(layer.weight, layer.bias, source, None, None, fold=True)
    activation, rest = _split(chains.with_own_activation(layer, steps))
    rounding, quantizer = None, rest[0][1] if rest else None
    if feeds_chains and isinstance(quantizer, FakeQuantize) and quantizer.smoothing_scale is None:  # noqa: SIM102
        if may_skip(quantizer) and only_rounds(quantizer) and has_codes(quantizer):
            grid = unsigned_grid(quantizer)
            rounding = _rounding_epilogue(activation, highest_code(quantizer), *grid)
    codes, epilogue = x if isinstance(x, Codes) else encode(x, source), rounding or _float_epilogue(activation)
    y = None if codes is None else int8.multiply(codes, operands, layer.weight_fake_quant, geometry_of(layer), epilogue)
    if y is None:  # An operand holds NaN.
        return reference_of(chains.start_chain)(layer, x, source, steps, feeds_chains)
    if rounding is not None:  # The quantizer is always the last step.
        return Started(y, (), lambda codes, *_: Codes(codes, *grid))
    return Started(y, rest, chains.run_tail)


def _float_epilogue(activation: str | None) -> Epilogue:
    if activation is None:
        return Epilogue()
    if activation in BOUNDS:
        return Epilogue(activation="hardtanh", bounds=BOUNDS[activation])
    return Epilogue(activation="swish" if activation == "silu" else activation)


def _rounding_epilogue(activation: str | None, highest: int, scale: Tensor, zero_point: Tensor) -> Epilogue | None:
    """Return None if the kernel cannot round to the codes 0..highest. By itself it only clamps to 0..255."""
    step, zero = scale.item(), int(zero_point)
    if not math.isfinite(step):
        return None
    if activation not in BOUNDS:
        return Epilogue(step, zero, None, _float_epilogue(activation).activation) if highest == 255 else None
    low, high = BOUNDS[activation]
    return Epilogue(step, zero, None, "hardtanh", (max(low, -zero * step), min(high, (highest - zero) * step)))
