# ruff: noqa: F401, I001 (Aliases.)
from fxquant.graph.user_code import is_user_file
import dis
from types import CodeType

from fxquant.graph.user_code import reachable_code


def instructions(code: CodeType) -> tuple[list[dis.Instruction], list[int]]:
    listed = [each for each in dis.get_instructions(code) if each.opname not in ("EXTENDED_ARG", "NOP", "NOT_TAKEN")]
    return listed, [each.offset for each in listed]


def reachable_instructions(cls: type, method: str) -> list[dis.Instruction]:
    return [each for code in reachable_code(cls, method) for each in instructions(code)[0]]
