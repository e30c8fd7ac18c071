"""OpenPPL on CUDA."""

from fxquant.custom_quantizer.backends.base import ACTIVATION, INT8, WEIGHT, accelerator

BACKEND = accelerator("PPLCUDA", WEIGHT, ACTIVATION, INT8, "ppl-cuda")
