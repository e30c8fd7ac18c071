"""Captures a model as torch.fx graphs, rewrites them, and keeps them in step with the model.

    tracing/    divides a model into traced regions and forwards that stay Python
    passes/     rewrites and analyses a region's graph
    sync/       decides at each call of a prepared model which graph runs
    untraced/   finds the products of a Python forward while it runs

The files beside them are shared: ``ops.py`` is the op table, and ``cpython.py`` holds all that depends on the
interpreter's internals.
"""

from fxquant.graph.ops import register_op
from fxquant.kinds import Kind

__all__ = ["Kind", "register_op"]
