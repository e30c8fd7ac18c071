# ruff: noqa: F401 (Aliases.)
from fxquant.graph.passes.fuse import fuse
