"""The quantized LSTM, GRU or RNN. Each row of each weight matrix has a scale, and the biases stay in float.

ONNX Runtime's integer LSTM also rounds what it multiplies, with ``r`` to uint8 over the tensor's own range:

    gates[t] = r(x)[t] W^T + r(h[t - 1]) R^T + bias

The input has one range for all steps, and the hidden state one for each step.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fxquant.fake_quantize.rounding import fake_quantize
from fxquant.nn.stored import StoredWeights
from fxquant.scheme import QuantizeScheme
from fxquant.utils.modules import uncompiled, user_class

type Results = tuple[Tensor, ...]  # The output of all steps, and the final states.
type Recurrence = Callable[..., Results]

DYNAMIC_INPUT = QuantizeScheme(symmetry=False, dynamic=True)
_FUNCTIONS = (torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu)


def is_packed(args: Sequence[object]) -> bool:
    """Return whether these arguments of ``torch.lstm`` and its like are those for a packed sequence."""
    return not isinstance(args[3], bool)


def with_matrices(args: Sequence[Any], change: Callable[[Tensor], Tensor]) -> list[Any]:
    """Return such arguments with ``change`` applied to each weight matrix."""
    place = 2 + is_packed(args)
    return [*args[:place], [change(x) if x.dim() == 2 else x for x in args[place]], *args[place + 1 :]]


class QuantizedRecurrent(StoredWeights):
    """Mixed into one of torch's recurrent layers, whose own code still checks and arranges the arguments."""

    rounds_inputs = False  # Whether the runtime multiplies integers. Otherwise it expands the weights when it loads.

    def forward(self, *args: object, **kwargs: object) -> object:
        return uncompiled(_run_redirected)(self, args, kwargs)

    def takes(self, function: Callable[..., object], args: Sequence[object]) -> bool:
        return function in _FUNCTIONS

    def call(self, function: Recurrence, *args: Any) -> Results:
        self.note_call()
        return self.recur(function, args) if self.rounds() else function(*args)

    def recur(self, function: Recurrence, args: Sequence[Any], threads: int = 1) -> Results:
        """Return the quantized result. Each of the runtime's ``threads`` rounds its own part of the batch's states."""
        args = self.rounded_arguments(args)
        return _integer_lstm(args, threads) if self.rounds_inputs else function(*args)

    def rounded_arguments(self, args: Sequence[Any]) -> list[Any]:
        return with_matrices(args, lambda weight: self.rounded_rows(weight).weight)


def _run_redirected(layer: QuantizedRecurrent, args: Sequence[object], kwargs: Mapping[str, object]) -> object:
    with _Redirection(layer):
        return user_class(layer).forward(layer, *args, **kwargs)


class _Redirection(TorchFunctionMode):
    """Hands the call that does a layer's work to the quantized layer."""

    def __init__(self, layer: QuantizedRecurrent) -> None:
        super().__init__()
        self.layer = layer

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Any = (), kwargs: Mapping[str, object] | None = None
    ) -> object:
        return self.layer.call(func, *args) if self.layer.takes(func, args) else func(*args, **(kwargs or {}))


def _integer_lstm(args: Sequence[Any], threads: int) -> Results:
    """Return what ``torch.lstm`` does for these arguments, but with the operands of each product rounded."""
    if is_packed(args):
        x, batch_sizes, states, parameters, _, layers, dropout, training, both_ways = args
        return _stack(x, batch_sizes.tolist(), states, parameters, layers, 1 + both_ways, dropout * training, threads)
    x, states, parameters, _, layers, dropout, training, both_ways, batch_first = args
    length, batch = (x := x.transpose(0, 1) if batch_first else x).shape[:2]
    sizes, ways = [batch] * length, 1 + both_ways
    y, *finals = _stack(x.flatten(0, 1), sizes, states, parameters, layers, ways, dropout * training, threads)
    y = y.unflatten(0, (length, batch))
    return y.transpose(0, 1) if batch_first else y, *finals


def _stack(
    x: Tensor,
    sizes: list[int],
    states: Sequence[Tensor],
    parameters: Sequence[Tensor],
    layers: int,
    ways: int,
    dropout: float,
    threads: int,
) -> Results:
    """Run all layers. ``x`` has the rows of one step after another, and ``sizes`` says how many each step has."""
    count, finals = len(parameters) // (layers * ways), []
    for layer in range(layers):
        x, outputs = _rounded(F.dropout(x, dropout) if layer and dropout else x), []
        for index in range(layer * ways, (layer + 1) * ways):
            weight, recurrent, *biases = parameters[index * count : (index + 1) * count]
            steps = F.linear(x, weight, biases[0] + biases[1] if biases else None).split(sizes)
            order = -1 if index % ways else 1
            ys, *final = _direction(steps[::order], states[0][index], states[1][index], recurrent, threads)
            outputs.append(torch.cat(ys[::order]))
            finals.append(final)
        x = torch.cat(outputs, 1)
    return x, *map(torch.stack, zip(*finals, strict=True))


def _direction(
    steps: Sequence[Tensor], h: Tensor, c: Tensor, recurrent: Tensor, threads: int
) -> tuple[list[Tensor], Tensor, Tensor]:
    """Return each step's output, and the final states. The sequences that a step lacks keep their states."""
    outputs = []
    for gates in steps:
        rows = len(gates)
        earlier = torch.cat([_rounded(part) for part in h[:rows].split(math.ceil(rows / threads))])
        entry, forget, cell, output = (gates + F.linear(earlier, recurrent)).chunk(4, 1)
        new_c = forget.sigmoid() * c[:rows] + entry.sigmoid() * cell.tanh()
        outputs.append(output.sigmoid() * new_c.tanh())
        h, c = torch.cat([outputs[-1], h[rows:]]), torch.cat([new_c, c[rows:]])
    return outputs, h, c


def _rounded(x: Tensor) -> Tensor:
    return fake_quantize(x, DYNAMIC_INPUT.grid(x.new_ones(1), x.new_zeros(1), None)) if x.numel() else x
