# ruff: noqa: F401 (Aliases.)
from fxquant.graph.tracing.tracer import CONSTANT
