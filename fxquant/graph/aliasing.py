# ruff: noqa: F401, I001 (Aliases.)
from fxquant.graph.passes.in_place import resolve_in_place
from fxquant.graph.passes.in_place import snapshot
