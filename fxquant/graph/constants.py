# ruff: noqa: F401 (Aliases.)
from fxquant.graph.passes.constants import constant_values
