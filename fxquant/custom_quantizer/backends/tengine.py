"""Tengine in uint8."""

from fxquant.custom_quantizer.backends.base import EVERY_KIND, UINT8_ACTIVATION, UINT8_WEIGHT, Limits, accelerator

_UINT8 = Limits(max_bit=8, per_channel=False, fixed=("symmetry",))
TENGINE = accelerator("Tengine_u8", UINT8_WEIGHT, UINT8_ACTIVATION, _UINT8, "tengine", EVERY_KIND, bias_bit=32)
