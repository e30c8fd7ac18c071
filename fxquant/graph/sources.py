# ruff: noqa: F401, I001 (Aliases.)
from fxquant.graph.tracing.graph_modules import GRAPH_STATE
from fxquant.graph.tracing.graph_modules import replace_graph_modules
