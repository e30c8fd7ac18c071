# ruff: noqa: F401, I001 (Aliases.)
from fxquant.graph.tracing.capture import Capture
from fxquant.graph.tracing.capture import Explorer
from fxquant.graph.tracing.capture import KeepPython
from fxquant.graph.attach import attach
from fxquant.graph.untraced.mixins import route_to_sites as intercept
from fxquant.graph.untraced.wrapped_functions import wrap_opaque_functions
