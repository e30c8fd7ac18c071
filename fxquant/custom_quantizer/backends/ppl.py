"""OpenPPL, with 16-bit activations or on CUDA."""

from dataclasses import replace

from fxquant.custom_quantizer.backends.base import ACTIVATION, INT8, UINT8_WEIGHT, WEIGHT, Limits, accelerator
from fxquant.scheme import QuantizeScheme

_UINT16 = replace(ACTIVATION, scheme=QuantizeScheme(symmetry=False, bit=16))
PPLW8A16 = accelerator("PPLW8A16", UINT8_WEIGHT, _UINT16, Limits(), "ppl")
PPLCUDA = accelerator("PPLCUDA", WEIGHT, ACTIVATION, INT8, "ppl-cuda")
