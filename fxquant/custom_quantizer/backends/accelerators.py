"""The vendors' accelerators, which keep the operands and the results of all their operations in integers."""

from dataclasses import replace

from fxquant.config import QuantizerSettings
from fxquant.custom_quantizer.backends import base
from fxquant.custom_quantizer.backends.base import ACTIVATION, EVERY_KIND, UINT8_ACTIVATION, WEIGHT, Backend, Limits
from fxquant.fusion_rules import REARRANGING
from fxquant.kinds import Kind
from fxquant.scheme import QuantizeScheme


def accelerator(
    name: str,
    weight: QuantizerSettings,
    activation: QuantizerSettings,
    limits: Limits,
    writer: str,
    kinds: frozenset[Kind] = base.BASE_KINDS,
    bias_bit: int = 0,
) -> Backend:
    """Return the table of a runtime that keeps the operands and the results of ``kinds`` in integers."""
    table = Backend(name, weight, activation, limits, replace(limits, per_channel=False), inputs=kinds, outputs=kinds)
    return replace(table, shares_scale=REARRANGING, bias_bit=bias_bit, writers=(writer,))


_UINT8_WEIGHT = replace(WEIGHT, scheme=UINT8_ACTIVATION.scheme)
SNPE = accelerator("SNPE", _UINT8_WEIGHT, UINT8_ACTIVATION, Limits(), "snpe", EVERY_KIND, bias_bit=32)

_UINT8 = replace(base.ANY8_PER_TENSOR, fixed=("symmetry",))
TENGINE = accelerator("Tengine_u8", _UINT8_WEIGHT, UINT8_ACTIVATION, _UINT8, "tengine", EVERY_KIND, bias_bit=32)

_UINT16_ACTIVATION = replace(ACTIVATION, scheme=QuantizeScheme(symmetry=False, bit=16))
PPLW8A16 = accelerator("PPLW8A16", _UINT8_WEIGHT, _UINT16_ACTIVATION, Limits(), "ppl")
PPLCUDA = accelerator("PPLCUDA", WEIGHT, ACTIVATION, base.INT8, "ppl-cuda")

_POT_WEIGHT = QuantizerSettings(QuantizeScheme(pot_scale=True), "MinMaxFloorObserver", "TqtFakeQuantize")
_POT_ACTIVATION = QuantizerSettings(QuantizeScheme(pot_scale=True, ties_up=True), "PoTModeObserver", "TqtFakeQuantize")
_POT = replace(base.INT8_PER_TENSOR, fixed=("pot_scale",))
VITIS = accelerator("Vitis", _POT_WEIGHT, _POT_ACTIVATION, _POT, "vitis", base.BASE_KINDS | {Kind.CONCAT}, bias_bit=8)

_LOG = QuantizerSettings(QuantizeScheme(number="log"), "MinMaxObserver", "NNIEFakeQuantize")
NNIE = accelerator("NNIE", _LOG, _LOG, replace(base.INT8_PER_TENSOR, numbers=("log",)), "nnie")
NNIE = replace(NNIE, outputs=frozenset())  # It alone rounds only operands.

_NARROW_WEIGHT, _NARROW = (replace(each, scheme=QuantizeScheme(symmetric_range=True)) for each in (WEIGHT, ACTIVATION))
STPU = accelerator("STPU", _NARROW_WEIGHT, _NARROW, replace(base.INT8_PER_TENSOR, lowest_code=False), "stpu")
STPU = replace(STPU, shares_scale=REARRANGING | {Kind.CONCAT}, bias_bit=32)
