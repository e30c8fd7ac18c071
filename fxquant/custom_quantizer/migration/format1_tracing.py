"""Loads a state of format 1 in which a forward was traced that now stays Python.

That release traced a forward that asks for one of torch's modes, or draws from a private generator, and kept the
answer. Its ranges belong to that graph, with its folded BNs and rounded sums. So the model is traced in the same way
again. A buffer on the model carries the fact into the states that it saves.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from fxquant.custom_quantizer.plan import Plan, Untraced
from fxquant.graph.sync.mixins import rename_norm_keys
from fxquant.graph.tracing.soundness import format1_may_have_traced, tracing_as_in_format1
from fxquant.utils.logger import logger
from fxquant.utils.modules import copy_model, device_of

_MARK, _HOOK = "traced_as_in_format1", "_format1_tracing"


def expect_traced_states(model: nn.Module, plan: Plan, prepare_again: Callable[[nn.Module], None]) -> None:
    """Let ``model`` load such states, if its plan has a forward of that kind."""
    forwards = tuple(each for each in plan.untraced if format1_may_have_traced(each.reason))
    if forwards and _HOOK not in vars(model):
        hook = vars(model)[_HOOK] = _Hook(forwards, prepare_again)
        model.register_load_state_dict_pre_hook(hook)


def trace_as_saved(model: nn.Module, state: dict[str, Tensor]) -> None:
    """Trace ``model`` again now, if loading ``state`` would do so."""
    if (hook := vars(model).get(_HOOK)) is not None:
        hook(model, state, "")


@dataclass(frozen=True)
class _Hook:
    forwards: tuple[Untraced, ...]
    prepare_again: Callable[[nn.Module], None]

    def __call__(self, model: nn.Module, state: dict[str, Tensor], prefix: str, *details: object) -> None:
        keys = [key.removeprefix(prefix) for key in state if key.startswith(prefix)]
        if _MARK not in model._buffers and (_MARK in keys or self._fits_when_traced(model, keys)):
            logger.warning(
                "This state was saved from a graph that kept the first answer to something that can change: %s. The "
                "model now runs that graph, and gives the outputs that it gave then. Make an optimizer after loading. "
                "To have the answer change, quantize the float model again.",
                "; ".join(f"{repr(x.name) if x.name else 'the model'}, as {x.reason}" for x in self.forwards),
            )
            self._trace(model)
            model.register_buffer(_MARK, torch.ones(1, dtype=torch.uint8, device=device_of(model)))
            rename_norm_keys(model, state, prefix)
        if _MARK in model._buffers:
            state.setdefault(prefix + _MARK, model.get_buffer(_MARK))

    def _fits_when_traced(self, model: nn.Module, keys: list[str]) -> bool:
        if not (lacking := _lacking_modules(model, keys)):
            return False
        self._trace(trial := copy_model(model))
        return _lacking_modules(trial, keys) < lacking

    def _trace(self, model: nn.Module) -> None:
        with tracing_as_in_format1():
            self.prepare_again(model)


def _lacking_modules(model: nn.Module, keys: Iterable[str]) -> set[str]:
    """Return the modules that ``keys`` name and ``model`` lacks, other than call sites, which loading makes."""
    lacking = set()
    for path in {key.partition("@")[0].rpartition(".")[0] for key in keys}:
        try:
            model.get_submodule(path)
        except AttributeError:
            lacking.add(path)
    return lacking
