"""STPU, whose codes span -127..127 and whose concatenations share a scale."""

from dataclasses import replace

from fxquant.custom_quantizer.backends.base import ACTIVATION, INT8_PER_TENSOR, WEIGHT, accelerator
from fxquant.kinds import Kind
from fxquant.scheme import QuantizeScheme

_WEIGHT, _ACTIVATION = (replace(each, scheme=QuantizeScheme(symmetric_range=True)) for each in (WEIGHT, ACTIVATION))
_LIMITS = replace(INT8_PER_TENSOR, lowest_code=False)
STPU = accelerator("STPU", _WEIGHT, _ACTIVATION, _LIMITS, "stpu", bias_bit=32)
STPU = replace(STPU, shares_scale=STPU.shares_scale | {Kind.CONCAT})
