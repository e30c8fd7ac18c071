# ruff: noqa: F401 (Aliases.)
from fxquant.graph.tracing.foreign_norms import canonicalize_norms
