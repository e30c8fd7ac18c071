"""HiSilicon's NNIE, which has a logarithmic format and rounds only operands."""

from dataclasses import replace

from fxquant.config import QuantizerSettings
from fxquant.custom_quantizer.backends.base import INT8_PER_TENSOR, accelerator
from fxquant.scheme import QuantizeScheme

_LOGARITHMIC = QuantizerSettings(QuantizeScheme(number="log"), "MinMaxObserver", "NNIEFakeQuantize")
_LIMITS = replace(INT8_PER_TENSOR, numbers=("log",))
NNIE = replace(accelerator("NNIE", _LOGARITHMIC, _LOGARITHMIC, _LIMITS, "nnie"), outputs=frozenset())
