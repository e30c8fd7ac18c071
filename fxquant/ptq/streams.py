"""The streams of a prepared model (see ``graph/streams.py``), and the weights at their ends."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from fxquant.graph.streams import Stream, streams_in
from fxquant.graph.traced import regions_of
from fxquant.nn.layer import output_channels

__all__ = ["Stream", "find_streams", "weight_ranges"]


def find_streams(model: nn.Module) -> Iterator[Stream]:
    return streams_in(list(regions_of(model)))


@torch.no_grad()
def weight_ranges(stream: Stream) -> tuple[Tensor, Tensor]:
    """The largest weight that writes each channel, with BN folded, and the largest that reads it."""
    written, read = [], []
    for layer in stream.writers:
        weight = layer.weight * layer.by_output_channel(layer.affine(layer.weight, None, None)[0], layer.weight)
        written.append(_largest(weight, layer.by_output_channel, output_channels(layer)))
    for layer, source in stream.readers.items():
        read.append(_largest(layer.rescaled(layer.weight, source), layer.by_input_channel, len(written[0])))
    return torch.stack(written).amax(0), torch.stack(read).amax(0)


def _largest(weight: Tensor, spread: Any, channels: int) -> Tensor:
    index = spread(torch.arange(channels, device=weight.device), weight).expand_as(weight)
    return weight.new_zeros(channels).scatter_reduce(0, index.reshape(-1), weight.abs().reshape(-1), "amax").float()
