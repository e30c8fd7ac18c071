"""The former name of ``rounding.py``."""

from fxquant.fake_quantize.rounding import fake_quantize as fake_quantize
