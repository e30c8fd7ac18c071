"""Runs a file beside the simulation: cut open, to compare each layer, and whole, as its users will.

It does so on the example, on other values of the same shapes, and at other sizes on each dynamic axis.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import onnx_ir as ir
import torch
from torch import Tensor

from fxquant.deploy.export.dynamic_axes import Size, with_lengths
from fxquant.deploy.export.flat_model import ModelFails
from fxquant.deploy.export.size_conditions import Condition
from fxquant.deploy.verification.activations import CutGraph, Outcome, TensorFunction
from fxquant.deploy.verification.choices import Choices
from fxquant.deploy.verification.simulation import Simulation, Simulator
from fxquant.errors import EngineError, ExportError, VerificationError
from fxquant.runtime.operators import suppresses_boxes
from fxquant.utils.metrics import Agreement

_SAME_DB = 80  # Beyond this, two results differ by float error alone.
_MOST_OF_TORCH = 4  # How many of the bounds that torch's own operators have assumed are tried.
_Changes = list[tuple[Size, int]]  # Other lengths for one dynamic size each.


def differs(path: Path, where: str) -> VerificationError:
    return VerificationError(
        f"{path.name} differs from the simulation: {where}. If the files were changed or belong to another "
        "model, export again. If convert_deploy has just made them, exclude that layer and report the fault."
    )


class Runs:
    """Checks the Q/DQ ``graph`` and ``whole``, which runs the file at ``path``, on ``first`` and on other inputs."""

    def __init__(
        self, graph: ir.Model, path: Path, whole: TensorFunction, simulator: Simulator, first: Simulation
    ) -> None:
        self.path, self.simulator, self.inputs = path, simulator, first.inputs
        self.cut, self.whole = CutGraph(graph, first), whole
        self._chosen = {value.name for value in Choices(graph.graph).followers}
        self.is_detector = suppresses_boxes(graph.graph)
        self.unchecked: dict[str, None] = {}

    def check(self, simulation: Simulation, where: str = "") -> tuple[int, dict[str, Tensor]]:
        """Return the number of tensors that match, and the whole file's outputs. Raise at the first difference."""
        outcomes, outputs = self.cut.outcomes(simulation), self.whole(simulation.inputs)
        if fault := self.fault(simulation, outcomes, outputs):
            raise differs(self.path, where + fault)
        return sum(not each.fault for each in outcomes), outputs

    def fault(self, simulation: Simulation, outcomes: list[Outcome], outputs: Mapping[str, Tensor]) -> str | None:
        """Return the first difference that nothing excuses, in the cut graph or in the whole file's ``outputs``."""
        if wrong := [each for each in outcomes if each.fault and not each.excused]:
            return wrong[0].step.describe(wrong[0].fault)
        for each in (each for each in outcomes if each.excused):
            self.unchecked[f"{each.step.name!r}, which depends on chance or on a choice among near-equal floats"] = None
        # A code that flips changes later ones, but by no more than rounding itself does.
        for index, (name, found) in enumerate(outputs.items()):
            expected = simulation.outputs[index]
            if name not in self._chosen and expected.numel() >= 16 and (level := _snr(expected, found)) < 25:
                rounding = _snr(self.simulator.unquantized.run(simulation.inputs)[index], expected)
                if level < rounding - 10:
                    return f"its layers match, but run whole it gives {name!r} at only {level:.1f} dB"
        return None

    def try_values(self) -> None:
        """Raise if the file gives a wrong result on other values of the same shapes."""
        for integers in (True, False):
            inputs = _other_values(self.inputs, integers)
            try:
                simulation = self.simulator.run(inputs)
            except ModelFails:
                continue
            try:
                self.check(simulation, "on other values than the example's, ")
            except EngineError as error:
                raise differs(self.path, f"it fails on other values: {first_line(error)}") from error
            if same := [name for name, x in inputs.items() if x is self.inputs[name] and x.numel()]:
                self.unchecked[f"other values of {', '.join(map(repr, same))}, which the model did not take"] = None
            return
        self.unchecked["other values, since the model did not take them"] = None


class SizeRuns:
    """Checks a file at other lengths of its dynamic ``sizes``, of which the trace assumed the ``conditions``."""

    def __init__(self, runs: Runs, sizes: Sequence[Size], conditions: Sequence[Condition]) -> None:
        self.runs, self.inputs, self.sizes, self.conditions = runs, runs.inputs, sizes, conditions

    def try_sizes(self) -> dict[str, list[int]]:
        """Return the lengths that passed, by label. Raise at a wrong result, or if an axis takes no other length."""
        tried: set[tuple[Size, int]] = set()
        passed: dict[str, list[int]] = defaultdict(list)
        failed: dict[Size, dict[int, str]] = defaultdict(dict)
        unchecked = self.runs.unchecked
        for changes, aim in self._trials():
            if tried.intersection(changes):
                continue
            if (accepted := self._first_accepted(changes)) is None:
                unchecked |= {f"{aim}, which the model did not take": None} if aim else {}
                continue
            size, simulation = accepted
            tried.add((size, length := size.of(simulation.inputs)))
            try:
                self.check(simulation)
                passed[size.label].append(length)
            except EngineError as error:
                failed[size][length] = first_line(error)
        for size in self.sizes:
            if size.label not in passed and failed[size]:
                length, cause = max(failed[size].items())
                raise ExportError(
                    f"{self.runs.path.name} fails at {size.label}={length}, and at all other sizes tried: {cause}\n"
                    "Leave that axis out of dynamic_axes."
                )
            if failed[size]:
                lengths = ", ".join(map(str, sorted(failed[size])))
                unchecked[f"{size.label} = {lengths}, where the file raises an error"] = None
            elif size.label not in passed:
                unchecked[f"other sizes of {size.label}, since the model took none that was tried"] = None
        return {label: sorted(lengths) for label, lengths in passed.items()}

    def _trials(self) -> Iterator[tuple[_Changes, str | None]]:
        """Yield lists of changes, of which the first that the model takes is tried, and what stays unchecked if none.

        They are the other side of each condition, near and far, and then a larger size, a smaller one, 1 and 0.
        """
        for condition in (each for each in self.conditions if each.source):
            changes = list(condition.violations(self.sizes, self.inputs))
            yield changes[:6], f"sizes that break {condition}"
            # Just beyond a limit, both sides may still give the same.
            yield sorted(changes, key=lambda change: -abs(change[1] - change[0].of(self.inputs)))[:3], None
        for size in self.sizes:
            n = size.of(self.inputs)
            larger = [n + size.step, *(size.at_least(n + each) for each in (2, 4, 8)), size.at_least(2 * n)]
            smaller = [each for each in (n - size.step, size.at_least(n // 2)) if each > 1]
            # A detector resizes and pads its image, so that its network sees no small change.
            far = [size.at_least(n // 2)] * self.runs.is_detector
            for lengths in (larger, smaller, far, [1], [0]):
                yield [(size, each) for each in dict.fromkeys(lengths) if each != n and size.allows(each)], None
        firsts = (next(each.violations(self.sizes, self.inputs), None) for each in self.conditions if not each.source)
        for change in list(dict.fromkeys(filter(None, firsts)))[:_MOST_OF_TORCH]:
            yield [change], None

    def _first_accepted(self, changes: _Changes) -> tuple[Size, Simulation] | None:
        """Return the size of the first change with which the model runs, and that run."""
        for size, length in changes:
            for inputs in with_lengths(self.inputs, self.sizes, {size: length}):
                try:
                    simulation = self.runs.simulator.run(_other_values(inputs, integers=False))
                except ModelFails:
                    continue
                except ExportError as error:  # The other branch has a quantizer that calibration never reached.
                    raise self._refusal(inputs, str(error).split(". ")[0]) from error
                if length or simulation.outputs[0].numel():  # An empty cache means something; an empty batch does not.
                    return size, simulation
        return None

    def check(self, simulation: Simulation) -> dict[str, Tensor]:
        """Return the file's outputs at another size than the traced one. Raise if they are not the simulation's."""
        outputs = self.runs.whole(simulation.inputs)
        pairs = zip(simulation.outputs, outputs.values(), strict=True)
        if all(_snr(expected, found) > _SAME_DB for expected, found in pairs):
            return outputs  # By whatever path the model came to them.
        if fault := self.runs.fault(simulation, self.runs.cut.outcomes(simulation), outputs):
            raise self._refusal(simulation.inputs, fault)
        return outputs

    def _refusal(self, inputs: Mapping[str, Tensor], fault: str) -> ExportError:
        lengths = {size: size.of(inputs) for size in self.sizes}
        changed = [size for size in self.sizes if lengths[size] != size.of(self.inputs)]
        broken = [each for each in self.conditions if not each.holds(lengths)]
        valid = [str(each) for each in broken if each.source]
        valid = valid or [f"{size.label} >= {lengths[size] + 1}" for size in changed if lengths[size] < 2]
        valid = valid or [str(each) for each in broken[:1]] or [_describe(self.inputs, changed)]
        return ExportError(
            f"The model takes another path at {_describe(inputs, changed)}, and the file would be wrong there: "
            f"{fault}. The file would be valid for {' and '.join(valid)}. Declare those sizes in dynamic_axes, as with "
            "torch.export.Dim('length', min=2, max=64) or 4 * Dim('quarter') in place of a name. Or leave the axis "
            "out, or write the code without the branch."
        )


def _describe(inputs: Mapping[str, Tensor], sizes: Sequence[Size]) -> str:
    return ", ".join(f"{size.label}={size.of(inputs)}" for size in sizes)


def _snr(expected: Tensor, found: Tensor) -> float:
    """Return the dB of ``found``. Infinities and masks must be the same in both, and count for nothing."""
    if expected.squeeze().shape != found.squeeze().shape:
        return -math.inf
    expected, found = expected.flatten().float(), found.flatten().float()
    same = (expected == found) | (expected.isnan() & found.isnan())
    if same.all():
        return math.inf
    counted, agreement = ~(same & ~(expected.abs() < 9e3)), Agreement()
    agreement.add(expected[counted], found[counted])
    return agreement.snr if math.isfinite(agreement.noise) and agreement.signal else -math.inf


def first_line(error: Exception) -> str:
    return str(error).split("\n")[0]


def _other_values(inputs: Mapping[str, Tensor], integers: bool) -> dict[str, Tensor]:
    """Return inputs of the same shapes and kinds as the given ones, with other values."""
    generator = torch.Generator().manual_seed(0)
    varied = {name for name, x in inputs.items() if x.numel() and (integers or x.is_floating_point())}
    return {name: _varied(x, generator) if name in varied else x for name, x in inputs.items()}


def _varied(x: Tensor, generator: torch.Generator) -> Tensor:
    if x.is_complex():
        return x * 0.5j
    flat = x.flatten()
    low, high = flat.min(), flat.max()
    if x.is_floating_point() and low == high:
        return (0.5 + torch.rand(x.shape, generator=generator) / 2) * (low if low else 1)
    if low == high and not 0 <= low.item() <= 1:
        return x - 1  # A position or a length, which must not grow beyond its limit.
    if bool(((flat == low) | (flat == high)).all()):  # A mask. Flipping its last column hides no whole row.
        low, high = (torch.zeros_like(low), torch.ones_like(high)) if low == high else (low, high)
        result = torch.atleast_1d(x).clone()
        result[..., -1] = torch.where(result[..., -1] == low, high, low)
        return result.reshape(x.shape)
    shuffled = flat[torch.randperm(len(flat), generator=generator)].reshape(x.shape)
    if not x.is_floating_point():
        return shuffled
    is_mask = ~(torch.maximum(x.abs(), shuffled.abs()) < 9e3) & (torch.minimum(x, shuffled) < -9e3)
    return torch.where(is_mask, x, x.lerp(shuffled, 0.25))
