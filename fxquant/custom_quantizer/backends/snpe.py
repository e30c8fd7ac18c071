"""Qualcomm's SNPE."""

from fxquant.custom_quantizer.backends.base import EVERY_KIND, UINT8_ACTIVATION, UINT8_WEIGHT, Limits, accelerator

SNPE = accelerator("SNPE", UINT8_WEIGHT, UINT8_ACTIVATION, Limits(), "snpe", EVERY_KIND, bias_bit=32)
