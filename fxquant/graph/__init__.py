"""Capturing a model as graphs, and rewriting them."""

from fxquant.graph.ops import register_op
from fxquant.kinds import Kind

__all__ = ["Kind", "register_op"]
