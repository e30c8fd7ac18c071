"""Runs a Q/DQ graph cut open at every activation quantizer, so that each layer gets the simulation's own input.

Rounding is monotonic. So a value x that is known to within a float error e may round to anything from round(x - e)
to round(x + e), and to nothing else.

Where the rounded values never exist in the file, the cut is before the rounding, which counts as part of the layer.
"""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace

import onnx_ir as ir
import torch
from torch import Tensor

from fxquant.deploy.passes.dynamic import UNROUNDED
from fxquant.deploy.verification.choices import Choices
from fxquant.deploy.verification.simulation import Record, Simulation
from fxquant.errors import EngineError
from fxquant.runtime.half import WidenPass
from fxquant.runtime.onnx_files import ModelSource
from fxquant.runtime.operators import activations
from fxquant.runtime.probing import ArrayFunction, cut_at, probe
from fxquant.runtime.runners import create_runner

TensorFunction = Callable[[Mapping[str, Tensor]], dict[str, Tensor]]
_ERROR, _HALF_ERROR = 3e-5, 4e-3  # The float error of FP32 and of FP16, relative to a tensor's largest value.


@dataclass(frozen=True)
class Outcome:
    """What is wrong with one tensor, if anything. It is ``excused`` if a choice among near-equal floats explains it."""

    step: Record
    fault: str | None
    excused: bool = False


class CutGraph:
    """The graph, with an input and an output at each quantizer that ``simulation`` has met."""

    def __init__(self, model: ir.Model, simulation: Simulation) -> None:
        self.half = any(each.dtype == ir.DataType.FLOAT16 for each in activations(model.graph))
        self._whole = WidenPass()(model.clone()).model
        model = self._whole.clone()
        graph = model.graph
        values = {value.name: value for node in graph for value in node.outputs}
        self.results = list(graph.outputs)
        self.cuts: dict[str, ir.Value] = {}
        self._unrounded = {x.call for x in simulation.steps if x.round and x.call + UNROUNDED in values}
        for step in simulation.steps:
            # As an output of the graph, the tensor has taken that name.
            codes = values.get(f"{step.call}_quantized")
            value = values.get(step.call + UNROUNDED) or values.get(f"{step.call}_dequantized")
            value = value or (codes and codes.consumers()[0].outputs[0])
            if step.round is not None and value:
                self.cuts[step.call] = value
                cut_at(value, f"{step.call}_fed")
        self.choices = Choices(graph)
        self._run = open_probe(model, [*self.cuts.values(), *self.choices.operands])

    def outcomes(self, simulation: Simulation) -> list[Outcome]:
        """Return the outcome for each tensor that can be compared. The outputs come last."""
        steps = {step.call: step for step in simulation.steps if step.call in self.cuts and step.round}
        if missing := [call for call in self.cuts if call not in steps]:
            return [
                Outcome(Record(missing[0], simulation.layer, torch.empty(0), None), "the model does not compute it")
            ]
        with suppress(EngineError):  # If the whole graph fails too, that is raised below.
            outcomes = list(self._outcomes(simulation, steps))
            if not any(each.fault and each.fault.startswith("its shape") for each in outcomes):
                return outcomes
        # Code may lay a tensor out otherwise under export, as transformers does by repeating grouped keys.
        found = self._run_uncut(simulation.inputs)
        shapes = {call: found[str(value.name)].shape for call, value in self.cuts.items()}
        steps = {call: replace(step, value=_reshaped(step.value, shapes[call])) for call, step in steps.items()}
        for call, step in steps.items():
            if step.value.shape != shapes[call]:
                return [Outcome(step, f"its shape is {list(shapes[call])}, not {list(step.value.shape)}")]
        return list(self._outcomes(simulation, steps))

    @functools.cached_property
    def _run_uncut(self) -> TensorFunction:
        model, names = self._whole.clone(), {value.name for value in self.cuts.values()}
        return open_probe(model, [value for node in model.graph for value in node.outputs if value.name in names])

    def _outcomes(self, simulation: Simulation, steps: Mapping[str, Record]) -> Iterator[Outcome]:
        feed = dict(simulation.inputs)
        feed |= {f"{call}_fed": _fed(step, call in self._unrounded) for call, step in steps.items()}
        found = self._run(feed)
        error = _HALF_ERROR if self.half else _ERROR
        perturbed = functools.cache(lambda: self._run(_perturbed(feed, _HALF_ERROR / 4 if self.half else 2e-6)))
        uncertain = functools.cache(lambda: self.choices.uncertain_shares(feed | found, error))
        seen = (replace(step, round=None) if call in self._unrounded else step for call, step in steps.items())
        pairs = [(step, self.cuts[step.call]) for step in seen]
        for value, expected in zip(self.results, simulation.outputs, strict=True):
            if not any(value is cut for cut in self.cuts.values()):
                expected = shaped_like(expected, found[str(value.name)])
                pairs.append((Record(str(value.name), simulation.layer, expected, None), value))
        for step, value in pairs:
            name = str(value.name)
            share, fault = _compare(step, found[name], error)
            if fault and step.value.is_floating_point() and perturbed()[name].shape == found[name].shape:
                # Cancellation, or dividing by a small variance, makes float error larger. This shows how much.
                moved = (perturbed()[name] - found[name]).nan_to_num(0, 0, 0).abs()
                # Of a rounded tensor only a few values move, each by a step. Their mean is the move before rounding.
                more = 0 if not moved.numel() else 32 * moved.mean() if step.round else 8 * moved.max()
                if value in self.choices.followers:  # A choice that flips says nothing of float error.
                    more = min(more, 0.01 * step.value.nan_to_num(0, 0, 0).abs().max()) if more else 0
                share, fault = _compare(step, found[name], error, float(more))
            yield Outcome(step, fault, bool(fault) and share <= uncertain().get(value, 0))


def _fed(step: Record, unrounded: bool) -> Tensor:
    """Return the rounded tensor, or else one that rounds to the same, has the same range, and lies near no tie."""
    assert step.round is not None
    x, rounded = step.value, step.round(step.value)
    if not unrounded or not x.numel():
        return rounded
    low, high = x.aminmax()
    return torch.where((x == low) | (x == high), x, x.lerp(rounded, 0.1).clamp(low, high))


def open_runner(model: ModelSource, optimize: bool = False) -> TensorFunction:
    """Return a function that runs a model on ONNX Runtime, and that takes and returns tensors by name."""
    return _on_tensors(create_runner(model, optimize=optimize, threads=torch.get_num_threads()).run)


def open_probe(model: ir.Model, extra_outputs: Iterable[ir.Value] = ()) -> TensorFunction:
    """Return such a function that also returns ``extra_outputs``. The model is changed."""
    return _on_tensors(probe(model, [str(each.name) for each in extra_outputs], torch.get_num_threads()))


def _on_tensors(function: ArrayFunction) -> TensorFunction:
    def run(inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        outputs = function({name: x.contiguous().numpy() for name, x in inputs.items()})
        return {name: torch.from_numpy(array) for name, array in outputs.items()}

    return run


def shaped_like(x: Tensor, y: Tensor) -> Tensor:
    """Return ``x`` in the shape of ``y`` if they differ only in axes of size 1, which the model's code may squeeze."""
    return x.reshape(y.shape) if x.squeeze().shape == y.squeeze().shape else x


def _reshaped(x: Tensor, shape: torch.Size) -> Tensor:
    """Return ``x`` reshaped or repeated to ``shape``, if it can be."""
    if x.numel() == shape.numel():
        return x.reshape(shape)
    for axis, (have, want) in enumerate(zip(x.shape, shape, strict=False)):
        x = x.repeat_interleave(want // have, axis) if have and want > have and want % have == 0 else x
    return x


def _perturbed(feed: Mapping[str, Tensor], amount: float) -> dict[str, Tensor]:
    generator = torch.Generator().manual_seed(0)
    return {
        name: x * (1 + amount * torch.randn(x.shape, generator=generator)) if x.is_floating_point() else x
        for name, x in feed.items()
    }


def _compare(step: Record, found: Tensor, relative_error: float, more: float = 0) -> tuple[float, str | None]:
    """Return the share of the values that are wrong, and what is wrong."""
    x = step.value
    if found.shape != x.shape:
        return 1, f"its shape is {list(found.shape)}, not {list(x.shape)}"
    if not x.is_floating_point() or not x.numel():
        wrong = found.to(x.dtype) != x
        return (wrong.double().mean().item(), "its values differ") if wrong.any() else (0, None)
    rounded = step.round or (lambda each: each)
    error = x.nan_to_num(0, 0, 0).abs().max() * relative_error + more
    slack = (5e-4 if relative_error == _HALF_ERROR else 1e-6) * found.nan_to_num(0, 0, 0).abs()  # The scale's error.
    low, high = step.bounds(error)
    inside = (low - slack <= found) & (found <= high + slack)
    wrong = ~(inside | (found.isnan() & x.isnan()) | (x.isnan() & (step.round is not None)))
    if not wrong.any():
        return 0, None
    worst = (found - rounded(x))[wrong].abs().max().item()
    unit = (
        f"{worst / step.grid.scale.max().item():.3g} steps"
        if step.round and step.grid and not step.grid.is_dynamic
        else f"{worst:.3g}"
    )
    return wrong.double().mean().item(), f"{int(wrong.sum())} of its {x.numel()} values differ, by up to {unit}"
