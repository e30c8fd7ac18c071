"""In evaluation, convolutions run on INT8 kernels that also activate and round, and hand each other 8-bit codes."""

import math

import torch
from torch import Tensor

from fxquant.accel import chains, int8
from fxquant.accel.chains import BOUNDS, Started, Tail
from fxquant.accel.codes import Codes, encode, has_codes, highest_code, unsigned_grid
from fxquant.accel.int8 import Epilogue
from fxquant.accel.products import geometry_of
from fxquant.accel.registry import fast_path
from fxquant.fake_quantize import FakeQuantize
from fxquant.nn import QuantizedLayer
from fxquant.utils.lowering import lowers, reference_of

MIN_INPUTS = 1 << 14  # Making the codes of fewer inputs than this takes longer than the float convolution.


@fast_path("integer_evaluation")
def applies(layer: QuantizedLayer, x: Tensor | Codes, source: FakeQuantize | None, *others: object) -> bool:
    if source is None or torch.is_grad_enabled():
        return False
    pays = isinstance(x, Codes) or (isinstance(x, Tensor) and x.numel() >= MIN_INPUTS)
    return pays and int8.is_exact(source, layer.weight_fake_quant) and chains.is_evaluation(layer, x, source)


@lowers(chains.start_chain, when=applies)
def _start(layer: QuantizedLayer, x: Tensor | Codes, source: FakeQuantize, steps: Tail, feeds_chains: bool) -> Started:
    operands = layer.operands(layer.weight, layer.bias, source, None, None, fold=True)
    (_, _, activation, quantizer), rest = chains.split_steps(chains.with_own_activation(layer, steps))
    rounding = None
    if feeds_chains and quantizer is not None and has_codes(quantizer):
        grid = unsigned_grid(quantizer)
        rounding = _rounding_epilogue(activation, highest_code(quantizer), *grid)
    codes, epilogue = x if isinstance(x, Codes) else encode(x, source), rounding or _float_epilogue(activation)
    y = None if codes is None else int8.multiply(codes, operands, layer.weight_fake_quant, geometry_of(layer), epilogue)
    if y is None:  # An operand holds NaN.
        return reference_of(chains.start_chain)(layer, x, source, steps, feeds_chains)
    if rounding is not None:  # The quantizer is always the last step.
        return Started(y, (), lambda codes, *_: Codes(codes, *grid))
    return Started(y, rest if quantizer is None else (("round", quantizer),), chains.finish_evaluation)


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
