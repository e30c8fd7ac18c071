# ruff: noqa: F401 (Aliases.)
from fxquant.graph.ops import iadd
