"""Questions that the predicates of several fast paths ask."""

import functools
from typing import TypeGuard

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

from fxquant.fake_quantize import FakeQuantize
from fxquant.nn import QuantizedLayer
from fxquant.nn.interception import is_intercepted
from fxquant.utils.modules import has_hooks

PLAIN_TYPES: tuple[type, ...] = (Tensor, nn.Parameter)
_FLOATS = (torch.float32, torch.bfloat16, torch.float16)
_LARGEST_CONSTANT_WEIGHT = 1 << 22  # Keeping copies of a larger weight would cost more than the time is worth.
_LARGEST_UNROUNDED_WEIGHT = 1 << 17  # In calibration, folding a larger one again takes no longer than comparing it.


@functools.cache
def has_onednn() -> bool:
    return torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability().startswith("AVX")


def is_on_known_device(x: Tensor) -> bool:
    """Return whether the fast paths serve the tensor's device. Others may lack strides, and none has been tried."""
    return x.is_cuda or x.is_cpu or x.is_meta


def is_plain_float(x: object) -> TypeGuard[Tensor]:
    """Return whether ``x`` is an ordinary tensor with elements, which float32 holds exactly."""
    if type(x) not in PLAIN_TYPES or forward_ad._current_level >= 0:  # The kernels would drop a tangent.
        return False
    assert isinstance(x, Tensor)
    plain = x.layout is torch.strided and not x.is_nested and is_on_known_device(x)
    return plain and x.dtype in _FLOATS and x.numel() > 0


def autocast_type(x: Tensor) -> torch.dtype | None:
    """Return the type in which autocast runs products on the tensor's device, or None if it is off."""
    device = "cuda" if x.is_cuda else "cpu" if x.is_cpu else None
    return torch.get_autocast_dtype(device) if device and torch.is_autocast_enabled(device) else None


def may_skip(module: nn.Module) -> bool:
    """Return whether a kernel may do a module's work without calling it: no hook or handler waits for the call."""
    return not (has_hooks(module) or is_intercepted(module))


def only_rounds(quantizer: FakeQuantize) -> bool:
    """Return whether a call only smooths and rounds, to one fixed grid of integers with the standard gradients."""
    if quantizer.observing or not quantizer.quantizing:
        return False
    observer = quantizer.activation_post_process
    fixed = observer.axis is None and quantizer.observations >= max(observer.calls, 1)
    return fixed and quantizer.has_standard_rounding


def gives_8_bit_codes(quantizer: FakeQuantize) -> bool:
    """Return whether the result is sure to lie on a grid of at most 8-bit integers. A subclass may do otherwise."""
    known = type(quantizer).quantize is FakeQuantize.quantize or not quantizer.needs_calibration
    if not (known and quantizer.quantizing) or is_intercepted(quantizer):
        return False
    scheme = quantizer.scheme
    is_fixed = scheme.format.is_integer and not scheme.dynamic
    return scheme.bit <= 8 and is_fixed and quantizer.inverse_smoothing_scale is None


def has_constant_operands(layer: QuantizedLayer, source: FakeQuantize | None) -> bool:
    """Return whether the layer is being evaluated, with operands that depend only on its tensors and its source's."""
    if torch.is_grad_enabled() or layer.training or is_intercepted(layer):
        return False
    own, weight = layer.weight_fake_quant, layer._parameters.get("weight")
    if type(weight) is not nn.Parameter or not weight.is_cpu or weight.numel() > _LARGEST_CONSTANT_WEIGHT:
        return False
    if source is not None and type(source).grid is not FakeQuantize.grid:
        return False
    if own.quantizing:
        known = gives_8_bit_codes(own) and own.has_free_scale
    else:
        known = weight.numel() <= _LARGEST_UNROUNDED_WEIGHT
    # While scales are deferred, a weight that has been observed once is not observed again.
    return known and own.calibrated and (own.deferred or not own.observing) and not has_hooks(own)
