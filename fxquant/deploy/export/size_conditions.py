"""The conditions on dynamic sizes that a trace has assumed, as when the model's code branches on a length.

A graph holds one side of such a branch. Verification tries the other side, if that is within reach of the example.
The graph is made to fail on the other side of the rest, and outside the ranges that the user has declared.
"""

import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx_ir as ir
import sympy
import torch
from torch import Tensor

from fxquant.deploy.export.dynamic_axes import Size
from fxquant.errors import ExportError
from fxquant.runtime.editor import Editor

_LIBRARIES = (Path(torch.__file__).parent, Path(__file__).parents[2])
_FEW_VALUES = 1 << 18  # Inputs may grow to this many values, if twice the example has fewer.
_OPERATORS = {
    **{name: name for name in ("Add", "Mul", "Max", "Min", "Mod", "Not", "And", "Or")},
    **{"PythonMod": "Mod", "Equality": "Equal", "LessThan": "LessOrEqual", "GreaterThan": "GreaterOrEqual"},
    **{"StrictLessThan": "Less", "StrictGreaterThan": "Greater"},
}


@dataclass(frozen=True)
class Condition:
    """An expression in the labels of sizes. ``source`` is the line of the model's code that asked, if one did."""

    expression: sympy.Basic
    source: str | None = None

    def __str__(self) -> str:
        sign = {"Equality": "==", "Unequality": "!="}.get(type(self.expression).__name__)
        text = f" {sign} ".join(map(str, self.expression.args)) if sign else str(self.expression)
        return text.replace("PythonMod", "Mod") + (f" ({self.source})" if self.source else "")

    def holds(self, lengths: Mapping[Size, int]) -> bool:
        values = {_symbol(size): sympy.Integer(length) for size, length in lengths.items()}
        try:
            return bool(self.expression.xreplace(values))
        except (ZeroDivisionError, TypeError, AssertionError):  # torch's functions check their operands.
            return False

    def follows_from(self, sizes: Sequence[Size]) -> bool:
        """Return whether the condition is on one size, and holds for all that the user has allowed of it."""
        size = next((each for each in sizes if {_symbol(each)} == self.expression.free_symbols), None)
        if size is None or (size.high is None and size.step == 1):
            return False
        lengths = [*range(size.at_least(2), size.at_least(2) + 64 * size.step, size.step), size.at_least(1 << 40)]
        return all(self.holds({size: each}) for each in lengths if size.allows(each))

    def violations(self, sizes: Sequence[Size], inputs: Mapping[str, Tensor]) -> Iterator[tuple[Size, int]]:
        """Yield changes of one size that break the condition, and that are small enough to run."""
        now = {size: size.of(inputs) for size in sizes}
        growth = _FEW_VALUES // max(1, sum(x.numel() for x in inputs.values()))
        for size in (each for each in sizes if _symbol(each) in self.expression.free_symbols):
            n = now[size]
            reach = max(2 * n, min(n + 128, n * growth))
            near = [n + sign * size.step * steps for steps in range(1, 33 if self.source else 4) for sign in (1, -1)]
            far = [size.at_least(each) for each in (n // 2, 2 * n, reach, 2)]
            for length in dict.fromkeys([*near[:6], *far, *near[6:]]):
                if 2 <= length < reach + size.step and size.allows(length) and not self.holds(now | {size: length}):
                    yield size, length


def _symbol(size: Size) -> sympy.Symbol:
    return sympy.Symbol(size.label, integer=True)


def traced_conditions(
    program: torch.export.ExportedProgram, names: list[str], sizes: Sequence[Size]
) -> list[Condition]:
    """Return what the trace assumed of ``sizes``. Raise if it assumed that one has the example's length."""
    traced = [node.meta["val"] for node in program.graph.nodes if node.op == "placeholder"][-len(names) :]
    lengths = {place: traced[names.index(place[0])].shape[place[1]] for size in sizes for place in size.places}
    for (name, axis), length in lengths.items():
        if not isinstance(length, torch.SymInt) or length.node.expr.is_number:
            raise ExportError(
                f"The model's code fixes axis {axis} of {name!r} at {length}: it may loop over that axis, or combine "
                "it with one that is not dynamic. Leave it out of dynamic_axes, or list the other axis too."
            )
    if not lengths:
        return []
    # torch has no public way to these guards. ``_expr`` is the symbol from before equal sizes were merged.
    symbols = {lengths[place].node._expr: _symbol(size) for size in sizes for place in size.places}
    found: dict[sympy.Basic, Condition] = {}
    for guard in next(iter(lengths.values())).node.shape_env.guards:
        frame = guard.sloc.framework_loc
        file = Path(getattr(frame, "filename", torch.__file__))
        source = None if any(map(file.is_relative_to, _LIBRARIES)) else f"{file.name}:{frame.lineno}"
        # torch's own equations are about strides and broadcasting. Its bounds can hide the same bound in the model.
        if guard.expr.free_symbols <= symbols.keys() and (source or not isinstance(guard.expr, sympy.Eq | sympy.Ne)):
            expression = guard.expr.xreplace(symbols)
            if expression.free_symbols and (source or expression not in found):
                found[expression] = Condition(expression, source)
    return list(found.values())


def declared_conditions(sizes: Sequence[Size]) -> list[Condition]:
    """Return the ranges that the user gave."""
    found = []
    for size in sizes:
        n = _symbol(size)
        found += [n >= size.low] if size.low else []
        found += [n <= size.high] if size.high is not None else []
        found += [sympy.Eq(n % size.step, size.low % size.step)] if size.step > 1 else []
    return [Condition(each) for each in found]


def enforce(model: ir.Model, conditions: Sequence[Condition], sizes: Sequence[Size]) -> None:
    """Make the graph fail unless all ``conditions`` hold, by then reshaping a result to more values than it has."""
    if not conditions:
        return
    editor, graph = Editor(model), model.graph
    inputs, places = {each.name: each for each in graph.inputs}, {_symbol(size): size.places[0] for size in sizes}
    result = next((each for each in graph.outputs if each.shape is not None and len(each.shape)), graph.outputs[0])
    graph.append(end := ir.node("Identity", [result]))
    name, result.name = result.name, editor.fresh(f"{result.name}_unchecked")
    end.outputs[0].name, end.outputs[0].type, end.outputs[0].shape = name, result.type, result.shape
    graph.outputs[graph.outputs.index(result)] = end.outputs[0]

    def op(kind: str, *operands: ir.Value, **attributes: int) -> ir.Value:
        value = editor.add(end, f"size_check_{kind.lower()}", kind, *operands, **attributes)
        is_truth = kind in ("Not", "And", "Or") or kind.startswith(("Equal", "Less", "Greater"))
        value.type = ir.TensorType(ir.DataType.BOOL if is_truth else ir.DataType.INT64)
        return value

    def number(value: int | list[int]) -> ir.Value:
        return editor.constant(f"size_check.{value}", np.array(value, np.int64))

    @functools.cache
    def spell(expression: sympy.Basic) -> ir.Value:
        kind = type(expression).__name__
        if expression in places:
            return op("Gather", op("Shape", inputs[places[expression][0]]), number(places[expression][1]))
        if expression.is_Integer:
            return number(int(expression))
        operands = [spell(each) for each in expression.args]
        if kind == "FloorDiv":  # ONNX's Div rounds towards zero.
            return op("Div", op("Sub", operands[0], op("Mod", *operands)), operands[1])
        if kind in ("Unequality", "Not"):
            return op("Not", op("Equal", *operands) if operands[1:] else operands[0])
        return functools.reduce(functools.partial(op, _OPERATORS[kind]), operands)

    truths = []
    for condition in conditions:
        try:
            truths.append(spell(condition.expression))
        except KeyError:
            raise ExportError(
                f"The model's code takes this path only while {condition}, and the file can neither check that nor be "
                "tried beyond it. Leave that axis out of dynamic_axes, or give an example nearer to the limit."
            ) from None
    excess = op("Cast", op("Not", functools.reduce(functools.partial(op, "And"), truths)), to=ir.DataType.INT64)
    is_scalar = result.shape is not None and not len(result.shape)
    checked = op("Reshape", result, op("Add", number([1]) if is_scalar else op("Shape", result), excess))
    checked.type = result.type
    editor.replace(end, op("Squeeze", checked) if is_scalar else checked).type = result.type
