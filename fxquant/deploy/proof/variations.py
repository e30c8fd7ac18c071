"""Runs that differ from the simulation only as a correct runtime may. Their spread is the proof's tolerance."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from fxquant.deploy.export.flat_model import Flat
from fxquant.fake_quantize import FakeQuantize
from fxquant.nn.interception import intercept
from fxquant.nn.ranges import quantizers
from fxquant.nn.recurrent import QuantizedRecurrent, Recurrence, Results
from fxquant.nn.weights import Operands, QuantizedWeights
from fxquant.runtime.proof.criterion import FLOAT_ERROR
from fxquant.utils.random_state import random_state_kept

_RUNS = 12


def simulated_variations(model: Flat, inputs: Mapping[str, Tensor]) -> list[list[Tensor]]:
    """Return the outputs of runs with float error in every quantized weight, and before every quantizer."""
    rounds_inputs = any(each.quantizing and not each.for_weight for each in quantizers(model.model).values())
    weight_error = FLOAT_ERROR if rounds_inputs else 4 * FLOAT_ERROR  # Else the products' long sums may be in FP16.

    def activation(
        name: str, quantizer: FakeQuantize, own: Callable[..., object], x: object, on_grid: bool = False
    ) -> object:
        return own(_disturbed(x) if isinstance(x, Tensor) else x, on_grid)

    def operands(
        name: str, layer: QuantizedWeights, own: Callable[..., Operands], *args: object, **kwargs: object
    ) -> Operands:
        exact = own(*args, **kwargs)
        return replace(exact, weight=_disturbed(exact.weight, weight_error))

    def recurrence(
        name: str, layer: QuantizedRecurrent, own: Recurrence, function: Recurrence, args: Sequence[Any]
    ) -> Results:
        return own(function, [_disturbed(args[0]), *args[1:]], threads=2 ** int(torch.randint(5, ())))

    with intercept(model.model, activation=activation, operands=operands, recurrence=recurrence):
        return [model.run(inputs) for _ in _seeds()]


def _seeds() -> Iterator[int]:
    """Seed the global generator for each run, so that a model that draws random numbers varies by them too."""
    with random_state_kept():
        for seed in range(_RUNS):
            torch.default_generator.manual_seed(seed)
            yield seed


def _disturbed(x: Tensor, error: float = FLOAT_ERROR) -> Tensor:
    if not x.is_floating_point():
        return x
    moved = x * torch.empty_like(x).normal_(1, error)
    return torch.where(moved.isfinite(), moved, x)  # A mask may be the lowest float.
