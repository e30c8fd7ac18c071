"""The academic setting, with no exception for the first and last layers."""

from dataclasses import replace

from fxquant.custom_quantizer.backends import academic

BACKEND = replace(academic.BACKEND, name="Academic_NLP", edge_bit=None)
