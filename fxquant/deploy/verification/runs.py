"""Runs a file beside the simulation: cut open, to compare each layer, and whole, as its users will."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

import onnx_ir as ir
import torch
from torch import Tensor

from fxquant.deploy.axes import Size, describe, with_lengths
from fxquant.deploy.conditions import Condition
from fxquant.deploy.flat import Flat, ModelFails
from fxquant.deploy.verification.activations import CutGraph, Outcome, run
from fxquant.deploy.verification.choices import Choices
from fxquant.deploy.verification.simulation import Simulation, Simulator
from fxquant.deploy.verification.trials import Trial, other_values, size_trials
from fxquant.errors import EngineError, ExportError, VerificationError
from fxquant.runtime import create_runner
from fxquant.utils.metrics import Agreement

_SAME_DB = 80  # Beyond this, two results differ by float error alone.


def differs(path: Path, where: str) -> VerificationError:
    return VerificationError(
        f"{path.name} differs from the simulation: {where}. If the files were changed or belong to another "
        "model, export again. If convert_deploy has just made them, exclude that layer and report the fault."
    )


def described(outcome: Outcome) -> str:
    return f"first at the layer {outcome.step.layer!r}, in {outcome.step.call or outcome.step.name!r}: {outcome.fault}"


class Runs:
    """Checks the Q/DQ ``graph`` and the file at ``path`` on one input after another, starting from ``first``."""

    def __init__(
        self, graph: ir.Model, path: Path, optimize: bool, simulator: Simulator, unquantized: Flat, first: Simulation
    ) -> None:
        self.path, self.simulator, self.unquantized, self.inputs = path, simulator, unquantized, first.inputs
        self.cut = CutGraph(graph, first)
        self.whole = create_runner(path, optimize=optimize, threads=torch.get_num_threads())
        self._chosen = {value.name for value in Choices(graph.graph).followers}
        self.unchecked: dict[str, None] = {}
        self.sizes: dict[str, list[int]] = defaultdict(list)  # Those that passed.

    def check(self, simulation: Simulation, where: str = "") -> tuple[int, dict[str, Tensor]]:
        """Return the number of tensors that match, and the whole file's outputs. Raise at the first difference."""
        outcomes, outputs = self.cut.outcomes(simulation), run(self.whole, simulation.inputs)
        if fault := self._fault(simulation, outcomes, outputs):
            raise differs(self.path, where + fault)
        return sum(not each.fault for each in outcomes), outputs

    def _fault(self, simulation: Simulation, outcomes: list[Outcome], outputs: Mapping[str, Tensor]) -> str | None:
        if wrong := [each for each in outcomes if each.fault and not each.excused]:
            return described(wrong[0])
        for each in (each for each in outcomes if each.excused):
            self.unchecked[f"{each.step.name!r}, which depends on chance or on a choice among near-equal floats"] = None
        # A code that flips changes later ones, but by no more than rounding itself does.
        for index, (name, found) in enumerate(outputs.items()):
            expected = simulation.outputs[index]
            if name not in self._chosen and expected.numel() >= 16 and (level := _snr(expected, found)) < 25:
                rounding = _snr(self.unquantized.run(simulation.inputs)[index], expected)
                if level < rounding - 10:
                    return f"its layers match, but run whole it gives {name!r} at only {level:.1f} dB"
        return None

    def try_values(self) -> None:
        """Raise if the file gives a wrong result on other values of the same shapes."""
        for integers in (True, False):
            inputs = other_values(self.inputs, integers)
            try:
                simulation = self.simulator.run(inputs)
            except ModelFails:
                continue
            try:
                self.check(simulation, "on other values than the example's, ")
            except EngineError as error:
                raise differs(self.path, f"it fails on other values: {_first_line(error)}") from error
            if same := [name for name, x in inputs.items() if x is self.inputs[name] and x.numel()]:
                self.unchecked[f"other values of {', '.join(map(repr, same))}, which the model did not take"] = None
            return
        self.unchecked["other values, since the model did not take them"] = None

    def try_sizes(self, sizes: Sequence[Size], conditions: Sequence[Condition]) -> None:
        """Raise if the file gives a wrong result at another size, or takes no other size on a dynamic axis."""
        tried: set[tuple[Size, int]] = set()
        failed: dict[Size, dict[int, str]] = defaultdict(dict)
        for trial in size_trials(self.inputs, sizes, conditions):
            if tried.intersection(trial.changes):
                continue
            if (accepted := self._first_accepted(trial, sizes, conditions)) is None:
                self.unchecked |= {f"{trial.aim}, which the model did not take": None} if trial.aim else {}
                continue
            size, simulation = accepted
            tried.add((size, length := size.of(simulation.inputs)))
            try:
                self.check_size(simulation, sizes, conditions)
                self.sizes[size.label] = sorted([*self.sizes[size.label], length])
            except EngineError as error:
                failed[size][length] = _first_line(error)
        for size in sizes:
            if size.label not in self.sizes and failed[size]:
                length, cause = max(failed[size].items())
                raise ExportError(
                    f"{self.path.name} fails at {size.label}={length}, and at all other sizes tried: {cause}\n"
                    "Leave that axis out of dynamic_axes."
                )
            if failed[size]:
                lengths = ", ".join(map(str, sorted(failed[size])))
                self.unchecked[f"{size.label} = {lengths}, where the file raises an error"] = None
            elif size.label not in self.sizes:
                self.unchecked[f"other sizes of {size.label}, since the model took none that was tried"] = None

    def _first_accepted(
        self, trial: Trial, sizes: Sequence[Size], conditions: Sequence[Condition]
    ) -> tuple[Size, Simulation] | None:
        """Return the first change of a trial with which the model runs, and that run."""
        for size, length in trial.changes:
            for inputs in with_lengths(self.inputs, sizes, {size: length}):
                try:
                    simulation = self.simulator.run(other_values(inputs, integers=False))
                except ModelFails:
                    continue
                except ExportError as error:  # The other branch has a quantizer that calibration never reached.
                    raise self._refusal(inputs, sizes, conditions, str(error).split(". ")[0]) from error
                if length or simulation.outputs[0].numel():  # An empty cache means something; an empty batch does not.
                    return size, simulation
        return None

    def check_size(
        self, simulation: Simulation, sizes: Sequence[Size], conditions: Sequence[Condition]
    ) -> dict[str, Tensor]:
        """Return the file's outputs at another size than the traced one. Raise if they are not the simulation's."""
        outputs = run(self.whole, simulation.inputs)
        pairs = zip(simulation.outputs, outputs.values(), strict=True)
        if all(_snr(expected, found) > _SAME_DB for expected, found in pairs):
            return outputs  # By whatever path the model came to them.
        if fault := self._fault(simulation, self.cut.outcomes(simulation), outputs):
            raise self._refusal(simulation.inputs, sizes, conditions, fault)
        return outputs

    def _refusal(
        self, inputs: Mapping[str, Tensor], sizes: Sequence[Size], conditions: Sequence[Condition], fault: str
    ) -> ExportError:
        lengths = {size: size.of(inputs) for size in sizes}
        changed = [size for size in sizes if lengths[size] != size.of(self.inputs)]
        broken = [each for each in conditions if not each.holds(lengths)]
        valid = [str(each) for each in broken if each.source]
        valid = valid or [f"{size.label} >= {lengths[size] + 1}" for size in changed if lengths[size] < 2]
        valid = valid or [str(each) for each in broken[:1]] or [describe(self.inputs, changed)]
        return ExportError(
            f"The model takes another path at {describe(inputs, changed)}, and the file would be wrong there: {fault}. "
            f"The file would be valid for {' and '.join(valid)}. Declare those sizes in dynamic_axes, as with "
            "torch.export.Dim('length', min=2, max=64) or 4 * Dim('quarter') in place of a name. Or leave the axis "
            "out, or write the code without the branch."
        )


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


def _first_line(error: Exception) -> str:
    return str(error).split("\n")[0]
