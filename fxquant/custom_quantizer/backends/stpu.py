"""STPU, whose codes span -127..127 and whose concatenations share a scale."""

from dataclasses import replace

from fxquant.custom_quantizer.backends.base import ACTIVATION, INT8_PER_TENSOR, WEIGHT, accelerator
from fxquant.fusion_rules import REARRANGING
from fxquant.kinds import Kind
from fxquant.scheme import QuantizeScheme

_WEIGHT, _ACTIVATION = (replace(each, scheme=QuantizeScheme(symmetric_range=True)) for each in (WEIGHT, ACTIVATION))
_TABLE = accelerator("STPU", _WEIGHT, _ACTIVATION, replace(INT8_PER_TENSOR, lowest_code=False), "stpu", bias_bit=32)
BACKEND = replace(_TABLE, shares_scale=REARRANGING | {Kind.CONCAT})
