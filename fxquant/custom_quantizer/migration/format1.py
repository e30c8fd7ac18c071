"""Loads the checkpoints of format 1, and the state dicts of that time. They differ from today's in two ways.

A call in untraced code had a name like "forward3_helper0", which lists the functions on the way to it, each with the
number of the call in its bytecode. That becomes a place whose code is unknown, as after an edit to the source.

A forward that asks for one of torch's modes, or draws from a private generator, was traced, and kept the answer. Its
ranges belong to that graph, with its folded BNs and rounded sums, so the model is traced in the same way again. On
Python 3.13 and later, so was a forward that tests an argument for None. A buffer on the model carries the rules of
that trace into the states that it saves.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from fxquant.custom_quantizer.plan import Plan, Untraced
from fxquant.graph.cpython import call_number
from fxquant.graph.sync.mixins import rename_norm_keys
from fxquant.graph.tracing.soundness import TracingRules, format1_may_have_traced, tracing_as_in_format1
from fxquant.graph.untraced.places import DEPTH, Caller, Place, digest, function_digest, to_tensor
from fxquant.graph.untraced.products import Call, is_checkpoint, running_frames
from fxquant.graph.user_code import is_user_file
from fxquant.nn import QuantizedLayer
from fxquant.utils.logger import logger
from fxquant.utils.modules import copy_model, device_of, join

TRACED_AS_IN_FORMAT_1, _HOOK = "traced_as_in_format1", "_format1_tracing"


def restore_norm_modes(model: nn.Module, training: set[str]) -> None:
    """Set the mode of each folded BN. Format 1 lists it under its layer, and a stand-in under the BN's own path."""
    for name, layer in model.named_modules():
        if isinstance(layer, QuantizedLayer) and layer.bn is not None:
            layer.bn.training = join(name, "bn") in training


def rename_sites(state: dict[str, Tensor], prefix: str) -> None:
    """Give the sites under ``prefix`` that have names of format 1 their present names, and a place."""
    pattern = re.compile(rf"{re.escape(prefix)}(\w+)@(\w*[^\W\d]\w*)((?:@[^.]*)?)(\..+)")
    keys = {key: found for key in state if (found := pattern.fullmatch(key))}
    sites = {(found[1], found[2], found[3]) for found in keys.values()}
    names: dict[tuple[str, ...], str] = {}
    counts: Counter[tuple[str, str]] = Counter()
    for kind, location, weight in sorted(sites, key=lambda site: (_steps(site[1]), site)):
        group = kind, "".join(weight.split("@")[:2])
        name = names[kind, location, weight] = f"{prefix}{kind}@{counts[group]}{weight.removesuffix('@')}"
        steps = [Caller(function_digest(function), 0, 0, number) for function, number in reversed(_steps(location))]
        state[f"{name}._extra_state"] = to_tensor((steps[0]._replace(text=digest(location)), *steps[1:DEPTH]))
        counts[group] += 1
    for key, found in keys.items():
        state[names[found[1], found[2], found[3]] + found[4]] = state.pop(key)


def _steps(location: str) -> list[tuple[str, int]]:
    return [(name, int(number)) for name, number in re.findall(r"(.*?)(\d+)(?:_|$)", location)] or [(location, 0)]


def is_old(place: Place) -> bool:
    """Return whether a place was made from a name of format 1."""
    return bool(place) and not place[0].code


def name_match(place: Place, call: Call, past_methods: bool = False) -> int:
    """Return how many of the innermost functions of the running ``call`` spell the old name of ``place``, or zero."""
    if call.inner_call is not None:
        return int(place[0].text == digest(f"attention{call.inner_call}"))
    steps: list[str] = []
    for frame in running_frames(past_methods):
        if is_checkpoint(frame):
            break
        if is_user_file(frame.f_code.co_filename):
            number = call_number(frame)
            steps.insert(0, f"{frame.f_code.co_name.strip('<>_')}{number}")
            if place[0].text == digest("_".join(steps)):
                return len(steps)
    return int(not steps and place[0].text == digest("call"))


def accept_format1_states(model: nn.Module, plan: Plan, prepare_again: Callable[[nn.Module], None]) -> None:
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
        if TRACED_AS_IN_FORMAT_1 not in model._buffers and (
            rules := int(state.get(prefix + TRACED_AS_IN_FORMAT_1, 0)) or self._old_rules(model, keys)
        ):
            logger.warning(
                "This state was saved from a graph that kept the first answer to something that can change: %s. The "
                "model now runs that graph, and gives the outputs that it gave then. Make an optimizer after loading. "
                "To have the answer change, quantize the float model again.",
                "; ".join(f"{repr(x.name) if x.name else 'the model'}, as {x.reason}" for x in self.forwards),
            )
            self._trace(model, rules)
            model.register_buffer(
                TRACED_AS_IN_FORMAT_1, torch.full([1], rules, dtype=torch.uint8, device=device_of(model))
            )
            rename_norm_keys(model, state, prefix)
        if TRACED_AS_IN_FORMAT_1 in model._buffers:
            state.setdefault(prefix + TRACED_AS_IN_FORMAT_1, model.get_buffer(TRACED_AS_IN_FORMAT_1))

    def _old_rules(self, model: nn.Module, keys: list[str]) -> int:
        """Return the first rules of tracing under which the model lacks fewest of the modules that ``keys`` name."""
        best, lacking = TracingRules.PRESENT, lacking_modules(model, keys)
        for rules in (TracingRules.FORMAT_1, TracingRules.FORMAT_1_WITHOUT_TESTS):
            if lacking:
                self._trace(trial := copy_model(model), rules)
                if (fewer := lacking_modules(trial, keys)) < lacking:
                    best, lacking = rules, fewer
        return best

    def _trace(self, model: nn.Module, rules: int) -> None:
        with tracing_as_in_format1(TracingRules(rules)):
            self.prepare_again(model)


def lacking_modules(model: nn.Module, keys: Iterable[str]) -> set[str]:
    """Return the modules that ``keys`` name and ``model`` lacks, other than call sites, which loading makes."""
    lacking = set()
    for path in {key.partition("@")[0].rpartition(".")[0] for key in keys}:
        try:
            model.get_submodule(path)
        except AttributeError:
            lacking.add(path)
    return lacking
