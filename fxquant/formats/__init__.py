"""Number formats. A new one is a subclass of ``NumberFormat`` in a file of its own, and an entry here."""

from fxquant.formats.base import GridLike, NumberFormat
from fxquant.formats.fp8 import Float8
from fxquant.formats.integer import Integer
from fxquant.formats.logarithmic import Logarithmic

FORMATS: dict[str, NumberFormat] = {"int": Integer(), "fp8": Float8(), "log": Logarithmic()}

__all__ = ["FORMATS", "GridLike", "NumberFormat"]
