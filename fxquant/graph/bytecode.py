"""The little that fxquant reads from Python's bytecode: where a frame stands, and which names a method uses."""

import bisect
import dis
import functools
import inspect
from pathlib import Path
from types import CodeType, FrameType

import torch

TORCH = str(Path(torch.__file__).parent / "_")[:-1]
_FXQUANT = str(Path(__file__).parent.parent / "_")[:-1]
_PYTHON = str(Path(inspect.__file__).parent / "_")[:-1]


@functools.cache
def is_user_file(filename: str) -> bool:
    """Whether code in this file is part of a model, rather than of torch, fxquant or Python's plumbing."""
    standard_library = filename.startswith(_PYTHON) and "-packages" not in filename
    return not standard_library and not filename.startswith((TORCH, _FXQUANT, "<frozen", "<eval_with_key>"))


@functools.lru_cache(maxsize=4096)
def instructions(code: CodeType) -> tuple[list[dis.Instruction], list[int]]:
    """The instructions that do something, and their offsets."""
    listed = [each for each in dis.get_instructions(code) if each.opname not in ("EXTENDED_ARG", "NOP", "NOT_TAKEN")]
    return listed, [each.offset for each in listed]


def instruction_at(frame: FrameType, ahead: int = 0) -> dis.Instruction:
    """The instruction that ``frame`` is executing, or one further ahead."""
    listed, offsets = instructions(frame.f_code)
    return listed[min(bisect.bisect_right(offsets, frame.f_lasti) - 1 + ahead, len(listed) - 1)]


def reachable_instructions(cls: type, method: str) -> list[dis.Instruction]:
    """The instructions of a method, of the functions nested in it and of the methods that it names."""
    found: list[dis.Instruction] = []
    seen, pending = {method}, [_code_of(cls, method)]
    while pending:
        if code := pending.pop():
            found += instructions(code)[0]
            pending += [each for each in code.co_consts if isinstance(each, CodeType)]
            pending += [_code_of(cls, name) for name in code.co_names if name not in seen]
            seen.update(code.co_names)
    return found


def _code_of(cls: type, name: str) -> CodeType | None:
    member = inspect.getattr_static(cls, name, None)
    code = inspect.unwrap(member).__code__ if inspect.isfunction(member) else None
    return code if code and is_user_file(code.co_filename) else None
