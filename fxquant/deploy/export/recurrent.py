"""Writes torch's recurrent layers as ONNX's, which take any length. Under ``torch.export`` they would be unrolled."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fxquant.nn.recurrent import Results, is_packed

# Each function's operator, and where its gates stand in ONNX's order.
_KINDS: dict[Callable[..., object], tuple[str, list[int]]] = {
    torch.lstm: ("LSTM", [0, 3, 1, 2]),
    torch.gru: ("GRU", [1, 0, 2]),
    torch.rnn_tanh: ("RNN", [0]),
    torch.rnn_relu: ("RNN", [0]),
}
_noting = ContextVar("noting", default=True)


@contextmanager
def not_noted() -> Iterator[None]:
    """Keep `RecurrentLayers` from noting the calls of a quantized layer, whose markers write its nodes."""
    token = _noting.set(False)
    try:
        yield
    finally:
        _noting.reset(token)


class RecurrentLayers(TorchFunctionMode):
    """Notes the weights of each call while the model runs on real tensors, and writes the nodes while it is traced."""

    def __init__(self) -> None:
        super().__init__()
        self.weights: list[list[list[Tensor]]] = []  # For each call and layer, in ONNX's layout.
        self.position = 0  # Of the next call to trace.

    def __torch_function__(
        self, func: Callable[..., object], types: object, args: Any = (), kwargs: Mapping[str, object] | None = None
    ) -> object:
        if func not in _KINDS or kwargs or is_packed(args) or not _noting.get():
            return func(*args, **(kwargs or {}))
        if func is torch.lstm and args[1][0].shape[-1] != args[1][1].shape[-1]:  # ONNX has no LSTM with a projection.
            return func(*args)
        if not torch.compiler.is_exporting():
            self.weights.append(onnx_weights(func, args))
            return func(*args)
        self.position += 1
        return write_layers(func, args, self.weights[self.position - 1])


def onnx_weights(function: Callable[..., object], args: Sequence[Any]) -> list[list[Tensor]]:
    """Return each layer's input weights, recurrent weights and biases, with the directions stacked."""
    parameters, has_bias, layers, _, _, both_ways = args[2:8]
    count = len(parameters) // layers
    parts = (parameters[layer * count : (layer + 1) * count] for layer in range(layers))
    return [_packed(each, 1 + both_ways, has_bias, _KINDS[function][1]) for each in parts]


def write_layers(function: Callable[..., object], args: Sequence[Any], weights: Sequence[Sequence[Tensor]]) -> Results:
    """Leave a node for each layer of a call. ``weights`` stand for its `onnx_weights`."""
    x, hidden, *_, both_ways, batch_first = args
    states = list(hidden) if function is torch.lstm else [hidden]
    ways, width = 1 + both_ways, states[0].shape[-1]
    attributes: dict[str, Any] = {"hidden_size": width, "direction": "bidirectional" if both_ways else "forward"}
    attributes |= {"linear_before_reset": 1} if function is torch.gru else {}
    attributes |= {"activations": ["Relu"] * ways} if function is torch.rnn_relu else {}
    x, finals = x.transpose(0, 1) if batch_first else x, []
    for layer, own in enumerate(weights):
        initial = [each[layer * ways : (layer + 1) * ways] for each in states]
        shapes = [(x.shape[0], ways, x.shape[1], width), *(each.shape for each in initial)]
        y, *final = torch.onnx.ops.symbolic_multi_out(
            _KINDS[function][0], [x, *own, None, *initial], attributes, dtypes=[x.dtype] * len(shapes), shapes=shapes
        )
        x = torch.cat(y.unbind(1), -1)
        finals.append(final)
    return x.transpose(0, 1) if batch_first else x, *map(torch.cat, zip(*finals, strict=True))


def _packed(parameters: Sequence[Tensor], ways: int, has_bias: bool, order: list[int]) -> list[Tensor]:
    """Return one layer's input weights, recurrent weights and biases, each with the directions stacked."""
    ordered = [each.detach().unflatten(0, (len(order), -1))[order].flatten(0, 1) for each in parameters]
    count = len(ordered) // ways
    weights, recurrent, *biases = (torch.stack(ordered[index::count]) for index in range(count))
    return [weights, recurrent, torch.cat(biases, 1) if has_bias else weights.new_zeros(ways, 2 * weights.shape[1])]
