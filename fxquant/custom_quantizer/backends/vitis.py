"""Vitis AI, whose scales are powers of two."""

from dataclasses import replace

from fxquant.config import QuantizerSettings
from fxquant.custom_quantizer.backends.base import BASE_KINDS, INT8_PER_TENSOR, accelerator
from fxquant.kinds import Kind
from fxquant.scheme import QuantizeScheme

_WEIGHT = QuantizerSettings(QuantizeScheme(pot_scale=True), "MinMaxFloorObserver", "TqtFakeQuantize")
_ACTIVATION = QuantizerSettings(QuantizeScheme(pot_scale=True, ties_up=True), "PoTModeObserver", "TqtFakeQuantize")
_LIMITS = replace(INT8_PER_TENSOR, fixed=("pot_scale",))
VITIS = accelerator("Vitis", _WEIGHT, _ACTIVATION, _LIMITS, "vitis", BASE_KINDS | {Kind.CONCAT}, bias_bit=8)
