"""Writes torch's recurrent layers as ONNX's, which take any length. Under ``torch.export`` they would be unrolled."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

# Each function's operator, and where its gates stand in ONNX's order.
_KINDS: dict[Callable[..., object], tuple[str, list[int]]] = {
    torch.lstm: ("LSTM", [0, 3, 1, 2]),
    torch.gru: ("GRU", [1, 0, 2]),
    torch.rnn_tanh: ("RNN", [0]),
    torch.rnn_relu: ("RNN", [0]),
}


class RecurrentLayers(TorchFunctionMode):
    """Notes the weights of each call while the model runs on real tensors, and writes the nodes while it is traced."""

    def __init__(self) -> None:
        super().__init__()
        self.weights: list[list[Tensor]] = []  # For each call, layer and direction, in ONNX's layout.
        self.position = 0  # Of the next weights to trace.

    def __torch_function__(
        self, func: Callable[..., object], types: object, args: Any = (), kwargs: Mapping[str, object] | None = None
    ) -> object:
        if func not in _KINDS or kwargs or not isinstance(args[3], bool):  # The last is a packed sequence.
            return func(*args, **(kwargs or {}))
        x, hidden, parameters, has_bias, layers, _, _, both_ways, batch_first = args
        states = list(hidden) if func is torch.lstm else [hidden]
        if states[0].shape[-1] != states[-1].shape[-1]:  # ONNX has no LSTM with a projection.
            return func(*args)
        kind, order = _KINDS[func]
        ways = 1 + both_ways
        if not torch.compiler.is_exporting():
            count = len(parameters) // layers
            for layer in range(layers):
                self.weights.append(_packed(parameters[layer * count : (layer + 1) * count], ways, has_bias, order))
            return func(*args)
        width = states[0].shape[-1]
        attributes: dict[str, Any] = {"hidden_size": width, "direction": "bidirectional" if both_ways else "forward"}
        attributes |= {"linear_before_reset": 1} if func is torch.gru else {}
        attributes |= {"activations": ["Relu"] * ways} if func is torch.rnn_relu else {}
        x, finals = x.transpose(0, 1) if batch_first else x, []
        for layer in range(layers):
            initial = [each[layer * ways : (layer + 1) * ways] for each in states]
            shapes = [(x.shape[0], ways, x.shape[1], width), *(each.shape for each in initial)]
            operands = [x, *self.weights[self.position], None, *initial]
            y, *final = torch.onnx.ops.symbolic_multi_out(
                kind, operands, attributes, dtypes=[x.dtype] * len(shapes), shapes=shapes
            )
            self.position += 1
            x = torch.cat(y.unbind(1), -1)
            finals.append(final)
        return x.transpose(0, 1) if batch_first else x, *map(torch.cat, zip(*finals, strict=True))


def _packed(parameters: Sequence[Tensor], ways: int, has_bias: bool, order: list[int]) -> list[Tensor]:
    """Return one layer's input weights, recurrent weights and biases, each with the directions stacked."""
    ordered = [each.detach().unflatten(0, (len(order), -1))[order].flatten(0, 1) for each in parameters]
    count = len(ordered) // ways
    weights, recurrent, *biases = (torch.stack(ordered[index::count]) for index in range(count))
    return [weights, recurrent, torch.cat(biases, 1) if has_bias else weights.new_zeros(ways, 2 * weights.shape[1])]
