# ruff: noqa: F401, I001 (Aliases.)
from fxquant.graph.passes.simplify import remove_unused_reads
from fxquant.graph.passes.simplify import simplify
