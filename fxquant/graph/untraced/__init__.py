"""Finds the convolutions and matrix products of untraced code while it runs. Start reading at ``products.py``."""

# ruff: noqa: F401, I001 (Aliases.)
from fxquant.graph.untraced.products import Call
from fxquant.graph.untraced.products import Invocation
from fxquant.graph.untraced.products import Source
from fxquant.graph.untraced.products import paused
from fxquant.graph.untraced.products import running_call
from fxquant.graph.untraced.products import running_frames
from fxquant.graph.untraced.products import is_checkpoint
from fxquant.graph.untraced.mixins import FloatLayer
from fxquant.graph.untraced.mixins import PythonForward
from fxquant.graph.untraced.mixins import is_added_layer
from fxquant.graph.untraced.wrapped_functions import PythonCall
