# ruff: noqa: F401, I001 (Aliases.)
from fxquant.graph.untraced.places import DEPTH
from fxquant.graph.untraced.places import Place
from fxquant.graph.untraced.places import Step
from fxquant.graph.untraced.places import digest
from fxquant.graph.untraced.places import function_digest
from fxquant.graph.untraced.places import to_tensor
from fxquant.graph.untraced.places import from_tensor
from fxquant.graph.untraced.places import is_same
from fxquant.graph.untraced.places import are_different_calls
from fxquant.graph.untraced.places import share_a_call
from fxquant.graph.untraced.places import was_edited
from fxquant.graph.untraced.places import comes_before
