# ruff: noqa: F401, I001 (Aliases.)
from fxquant.graph.region import LITERALS
from fxquant.graph.region import Reads
