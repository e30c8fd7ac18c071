# ruff: noqa: F401 (Aliases.)
from fxquant.graph.passes.patch_embeddings import patches_as_products
