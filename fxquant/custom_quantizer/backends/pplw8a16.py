"""OpenPPL with 8-bit weights and 16-bit activations."""

from dataclasses import replace

from fxquant.custom_quantizer.backends.base import ACTIVATION, UINT8_WEIGHT, Limits, accelerator
from fxquant.scheme import QuantizeScheme

_ACTIVATION = replace(ACTIVATION, scheme=QuantizeScheme(symmetry=False, bit=16))
BACKEND = accelerator("PPLW8A16", UINT8_WEIGHT, _ACTIVATION, Limits(), "ppl")
