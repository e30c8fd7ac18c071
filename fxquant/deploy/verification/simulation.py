"""Runs of the simulation, with every weight and every rounding written down in order."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from fxquant.deploy.export.example import ExampleCall
from fxquant.deploy.export.flat_model import Flat, export_copy, unquantized_copy
from fxquant.deploy.export.recurrent import onnx_weights
from fxquant.deploy.markers import call_name, marker_name, result_name, stored_matrices
from fxquant.fake_quantize import FakeQuantize
from fxquant.formats import BlockScaled
from fxquant.nn.interception import intercept
from fxquant.nn.ranges import quantizers
from fxquant.nn.recurrent import QuantizedRecurrent, Recurrence, Results
from fxquant.nn.stored import StoredMatrix
from fxquant.nn.weights import Operands, QuantizedWeights
from fxquant.scheme import Grid
from fxquant.utils.modules import join


@dataclass(frozen=True)
class Record:
    """A weight or bias on its grid, or an activation before ``round`` is applied. ``layer`` ran last."""

    name: str
    layer: str
    value: Tensor
    grid: Grid | None
    call: str = ""
    round: Callable[[Tensor], Tensor] | None = None
    leeway: float = 0  # How far a correct runtime may be from ``value``, beyond float error.

    def bounds(self, error: Tensor) -> tuple[Tensor, Tensor]:
        """Return the least and the greatest that the result can be, if ``value`` is known to within ``error``."""
        x, grid, error = self.value, self.grid, error + self.leeway
        if self.round is None:
            return x - error, x + error
        if grid is None or not isinstance(number := grid.format, BlockScaled):
            return self.round(x - error), self.round(x + error)
        # Rounding is monotonic only at one scale. Where the error leaves a block's scale open, each value may be off
        # by as much as rounding ever moves one.
        blocks = number.split(x)
        largest = blocks.abs().amax(-1, keepdim=True)
        fine, coarse = (number.block_scales((largest + each).clamp(min=0), grid.scale) for each in (-error, error))
        low, high = (number.round_blocks(blocks + each, fine, grid) for each in (-error, error))
        reach = error + coarse * number.largest_rounding_error
        low = torch.where(fine == coarse, low, torch.minimum(low, blocks - reach))
        high = torch.where(fine == coarse, high, torch.maximum(high, blocks + reach))
        return low.flatten(-2), high.flatten(-2)

    def describe(self, fault: str | None) -> str:
        return f"first at the layer {self.layer!r}, in {self.call or self.name!r}: {fault}"


@dataclass
class Simulation:
    """One run. Its methods are the handlers that write the run down."""

    inputs: Mapping[str, Tensor]
    steps: list[Record] = field(default_factory=list)
    outputs: list[Tensor] = field(default_factory=list)
    matrices: dict[str, tuple[StoredMatrix, ...]] = field(default_factory=dict)  # Those of recurrent layers.
    layer: str = "the input"
    _calls: Counter[str] = field(default_factory=Counter)

    def note_activation(
        self, name: str, quantizer: FakeQuantize, own: Callable[..., object], x: object, on_grid: bool = False
    ) -> object:
        if isinstance(x, Tensor) and x.is_floating_point() and quantizer.quantizing:
            name = marker_name(name, quantizer, on_grid)
            value = x.clone() if on_grid or quantizer.smoothing_scale is None else quantizer.smoothed(x)
            call = call_name(name, self._calls[name])
            self.steps.append(Record(name, self.layer, value, quantizer.grid(), call, quantizer.quantize))
            self._calls[name] += 1
        return own(x, on_grid)

    def note_operands(
        self, name: str, layer: QuantizedWeights, own: Callable[..., Operands], *args: object, **kwargs: object
    ) -> Operands:
        made, self.layer = own(*args, **kwargs), layer.owner or name
        for part, value, grid in (("weight", made.weight, made.weight_grid), ("bias", made.bias, made.bias_grid)):
            if value is not None and grid is not None:
                self.steps.append(Record(join(name, part), self.layer, value, grid))
        return made

    def note_recurrence(
        self, name: str, layer: QuantizedRecurrent, own: Recurrence, function: Recurrence, args: Sequence[Any]
    ) -> Results:
        """A code that flips in one step changes all later ones, by about as much as rounding the inputs does at all."""
        results, self.layer = own(function, args), layer.owner
        self.matrices |= stored_matrices(name, layer, onnx_weights(function, args))
        if layer.rounds_inputs:
            for index, (y, exact) in enumerate(zip(results, function(*layer.rounded_arguments(args)), strict=True)):
                label, leeway = result_name(name, index), 4 * (y - exact).abs().max().item() if y.numel() else 0
                call = call_name(label, self._calls[name])
                self.steps.append(Record(label, self.layer, y.clone(), None, call, torch.clone, leeway))
            self._calls[name] += 1
        return results


class Simulator:
    """Runs a copy of a prepared model, and records each run. ``unquantized`` is a copy with quantization off."""

    def __init__(self, model: nn.Module, call: ExampleCall) -> None:
        self._flat, self.unquantized = Flat(export_copy(model), call), Flat(unquantized_copy(model), call)
        self.model = self._flat.model
        scales = (each.smoothing_scale for each in quantizers(self._flat.model).values())
        self.smoothing_scales = [scale.reshape(-1) for scale in scales if scale is not None]

    def run(self, inputs: Mapping[str, Tensor]) -> Simulation:
        found = Simulation(inputs)
        with intercept(
            self._flat.model,
            activation=found.note_activation,
            operands=found.note_operands,
            recurrence=found.note_recurrence,
        ):
            found.outputs = self._flat.run(inputs)
        return found
