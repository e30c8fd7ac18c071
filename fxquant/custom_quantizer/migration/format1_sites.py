"""Reads the names that checkpoints of format 1, and the state dicts of that time, gave to calls in untraced code.

Such a name, like "forward3_helper0", lists the functions on the way to the call, each with the number of the call in
its bytecode. It becomes a place whose code is unknown, so the call is found as it is after an edit to the source.
"""

import re
from collections import Counter

from torch import Tensor

from fxquant.graph.cpython import call_number
from fxquant.graph.untraced.places import DEPTH, Place, Step, digest, function_digest, to_tensor
from fxquant.graph.untraced.products import Call, is_checkpoint, running_frames
from fxquant.graph.user_code import is_user_file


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
        state[f"{name}._extra_state"] = to_tensor(_place(location))
        counts[group] += 1
    for key, found in keys.items():
        state[names[found[1], found[2], found[3]] + found[4]] = state.pop(key)


def _steps(location: str) -> list[tuple[str, int]]:
    return [(name, int(number)) for name, number in re.findall(r"(.*?)(\d+)(?:_|$)", location)] or [(location, 0)]


def _place(location: str) -> Place:
    steps = [Step(function_digest(name), 0, 0, number) for name, number in reversed(_steps(location))]
    return (steps[0]._replace(text=digest(location)), *steps[1:DEPTH])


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
