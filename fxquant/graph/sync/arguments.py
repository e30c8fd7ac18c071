"""Splits the arguments of a call into the inputs of a variant's graph and the constants that it is traced for."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from fxquant.graph.region import LITERALS
from fxquant.graph.tracing.obstacles import Untraceable
from fxquant.graph.tracing.tracer import Args, Kwargs, NewInput


@dataclass
class _Dynamic:
    """Marks a number or a shape as one input."""

    value: object


class Arguments:
    """``inputs`` go into the graph, and ``key`` holds the rest. ``dynamic`` names further arguments that are inputs."""

    def __init__(self, args: Args, kwargs: Kwargs, dynamic: frozenset[int | str]) -> None:
        def marked(key: int | str, value: object) -> object:
            return _Dynamic(value) if key in dynamic and type(value) in (int, float, torch.Size, tuple) else value

        given = tuple(marked(*each) for each in enumerate(args)), {key: marked(key, kwargs[key]) for key in kwargs}
        self._leaves, self._structure = pytree.tree_flatten(given)
        self.inputs = [each.value if type(each) is _Dynamic else each for each in self._leaves if _is_input(each)]
        constants = tuple(
            "input" if _is_input(each) else (type(each), each if type(each) in LITERALS else None)
            for each in self._leaves
        )
        self.key = str(self._structure), constants

    def with_inputs(self, new_input: NewInput) -> tuple[Args, Kwargs]:
        """Return the arguments with a proxy in place of each input."""
        leaves = []
        for each in self._leaves:
            if not _is_input(each) and type(each) not in LITERALS:
                raise Untraceable(f"it is given a {type(each).__name__}")
            leaves.append(new_input(isinstance(each, Tensor)) if _is_input(each) else each)
        return pytree.tree_unflatten(leaves, self._structure)


def _is_input(value: object) -> bool:
    return isinstance(value, Tensor | _Dynamic | torch.SymInt)
