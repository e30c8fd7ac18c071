"""Cross-layer equalization (Nagel et al., "Data-Free Quantization", 2019).

A channel that is written by weights up to r1 and read by weights up to r2 is multiplied by sqrt(r2 / r1), which
makes both ranges equal. It needs no data, and matters where all channels of a weight share one scale.
"""

import torch
from torch import nn

from fxquant.custom_quantizer.record import record_of
from fxquant.ptq.streams import find_streams, weight_ranges
from fxquant.utils.modules import unwrap

_LARGEST_FACTOR = 16  # A nearly dead channel would otherwise have its bias blown up.


@torch.no_grad()
def equalize(model: nn.Module, rounds: int = 4) -> int:
    """Equalize the weights of a prepared model in place, before calibrating. Returns how many sets of layers changed.

    Parameters and the float result stay the same: the quantizers keep the factors.
    It goes through ReLU, pooling, residual sums and gates, but not through ReLU6.
    """
    record_of(model)
    streams = [stream for stream in find_streams(unwrap(model)) if not stream.heads]
    totals = [1.0] * len(streams)
    for _ in range(rounds):
        for index, stream in enumerate(streams):
            written, read = weight_ranges(stream)
            wanted = (read / written).sqrt().masked_fill((written < 1e-8) | (read < 1e-8), 1) * totals[index]
            total = wanted.clamp(1 / _LARGEST_FACTOR, _LARGEST_FACTOR)
            stream.rescale(total / totals[index])
            totals[index] = total  # type: ignore[call-overload]
    return len(streams)
