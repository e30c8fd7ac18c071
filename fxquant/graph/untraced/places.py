"""Describes the place of a call in untraced code: the user's functions that led to it, and the position in each.

A place is never part of a name. It tells the calls of a running model apart, and is saved beside their ranges, so that
a loaded model finds them again. A call in a loop has one place, and so gets one set of quantizers.
"""

import functools
import linecache
import zlib
from types import CodeType, FrameType
from typing import NamedTuple

import torch
from torch import Tensor

from fxquant.graph import cpython

DEPTH = 8  # Functions further out than this do not tell calls apart.


class Caller(NamedTuple):
    """One function on the way to a call. All but the last two fields are digests, and zero if unknown."""

    function: int  # Its name.
    code: int  # Its compiled code, which comments and formatting do not change.
    text: int  # The line of source that makes the call.
    position: int  # Grows in the order in which the function makes its calls.
    checkpoints: int = 0  # 1 if the call is of torch.utils.checkpoint.

    @property
    def call(self) -> tuple[int, int]:
        return self.code, self.position


Place = tuple[Caller, ...]  # The innermost function comes first.


def digest(content: str | bytes) -> int:
    """Return a positive number that float32 holds exactly, so that it survives the averaging of state dicts."""
    return zlib.crc32(content.encode() if isinstance(content, str) else content) % 0xFFFFFF + 1


def function_digest(name: str) -> int:
    return digest(name.strip("<>_"))


def step_of(frame: FrameType) -> Caller:
    """Return the step for the call that ``frame`` is making."""
    return _step(frame.f_code, frame.f_lasti, frame.f_code.co_filename, frame.f_lineno)


@functools.lru_cache(maxsize=16384)
def _step(code: CodeType, offset: int, filename: str, line: int) -> Caller:
    text = "".join(linecache.getline(filename, line or 0).partition("#")[0].split())
    compiled, position = digest(cpython.compiled_form(code)), cpython.call_position(code, offset)
    return Caller(function_digest(code.co_name), compiled, digest(text) if text else 0, position)


def is_same(first: Place, second: Place) -> bool:
    """Return whether both places are the same calls in the same compiled code."""
    return [step.call for step in first] == [step.call for step in second]


def are_different_calls(first: Place, second: Place) -> bool:
    """Return whether both places pass through one function, at different calls of it.

    A function may call something directly in one branch and through a checkpoint in another, which proves nothing.
    """

    def positions(place: Place, through: Caller) -> set[int]:
        return {step.position for step in place if (step.code, step.checkpoints) == (through.code, through.checkpoints)}

    return any((theirs := positions(second, step)) and theirs != positions(first, step) for step in first if step.code)


def share_a_call(first: Place, second: Place) -> bool:
    """Return whether one place is the other, entered by another method, a wrapper or a checkpoint."""
    return any(
        step.call == inner.call or (step.code == inner.code and step.checkpoints != inner.checkpoints)
        for one, other in ((first, second), (second, first))
        for inner in one[:1]
        for step in other
    )


def was_edited(saved: Place, now: Place) -> bool:
    """Return whether ``now`` passes through a function of ``saved`` that has been compiled to other code since."""
    functions, codes = {step.function for step in now}, {step.code for step in now}
    return any(step.function in functions and step.code not in codes for step in saved)


def comes_before(first: Place, second: Place) -> bool:
    """Return whether both places start in one function, and ``first`` stands earlier in it."""
    if not first or not second or first[-1].code != second[-1].code:
        return False
    return [step.position for step in reversed(first)] < [step.position for step in reversed(second)]


def to_tensor(place: Place) -> Tensor:
    """Return the place as a tensor whose shape is always the same."""
    return torch.tensor([*place, *[Caller(0, 0, 0, 0)] * (DEPTH - len(place))], dtype=torch.int32)


def from_tensor(tensor: Tensor) -> Place:
    return tuple(Caller(*map(round, row)) for row in tensor.tolist() if row[0])
