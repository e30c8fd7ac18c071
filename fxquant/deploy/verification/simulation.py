"""One run of the simulation, with every weight and every rounding written down in order."""

import functools
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from fxquant.deploy.export import Flat, export_copy
from fxquant.deploy.inputs import ExampleCall
from fxquant.deploy.markers import call_name, marker_name
from fxquant.fake_quantize import FakeQuantize
from fxquant.graph.watch import random_state_kept
from fxquant.nn.weights import Operands, QuantizedWeights
from fxquant.scheme import Grid
from fxquant.utils.modules import join
from fxquant.utils.state import Switch


@dataclass(frozen=True)
class Step:
    """A weight or bias on its grid, or an activation before ``round`` is applied. ``layer`` ran last."""

    name: str
    layer: str
    value: Tensor
    grid: Grid | None
    call: str = ""
    round: Callable[[Tensor], Tensor] | None = None


@dataclass
class Simulation:
    steps: list[Step] = field(default_factory=list)
    gains: list[Tensor] = field(default_factory=list)
    outputs: list[Tensor] = field(default_factory=list)
    unrounded: Callable[[], list[Tensor]] = list  # Gives the outputs with quantization off.
    layer: str = "the input"


def simulate(model: nn.Module, call: ExampleCall) -> Simulation:
    model, found, calls = export_copy(model), Simulation(), Counter[str]()

    def activation(name: str, quantizer: FakeQuantize, x: Any, on_grid: bool = False) -> Any:
        if isinstance(x, Tensor) and x.is_floating_point() and quantizer.quantizing:
            name = marker_name(name, quantizer, on_grid)
            value = x.clone() if on_grid or quantizer.gain is None else quantizer.amplified(x)
            own = call_name(name, calls[name])
            found.steps.append(Step(name, found.layer, value, quantizer.grid(), own, quantizer.quantize))
            calls[name] += 1
        return type(quantizer).forward(quantizer, x, on_grid)

    def operands(name: str, holder: QuantizedWeights, *args: Any, **kwargs: Any) -> Operands:
        made, found.layer = type(holder).operands(holder, *args, **kwargs), holder.owner or name
        for part, value, grid in (("weight", made.weight, made.weight_grid), ("bias", made.bias, made.bias_grid)):
            if value is not None and grid is not None:
                found.steps.append(Step(join(name, part), found.layer, value, grid))
        return made

    for name, module in model.named_modules():
        if isinstance(module, FakeQuantize):
            module.observing = False
            if not module.for_weight:
                vars(module)["forward"] = functools.partial(activation, name, module)
                found.gains += [] if module.gain is None else [module.gain.reshape(-1)]
        elif isinstance(module, QuantizedWeights):
            vars(module)["operands"] = functools.partial(operands, name, module)

    def run() -> list[Tensor]:
        with torch.inference_mode(False), torch.no_grad(), torch.autocast("cpu", enabled=False), random_state_kept():
            return list(Flat(model, call)(*(tensor.clone() for tensor in call.inputs.values())))

    def unrounded() -> list[Tensor]:
        Switch().apply(model)
        return run()

    found.outputs, found.unrounded = run(), unrounded
    return found
