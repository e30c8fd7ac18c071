"""How much an error in each activation matters to the model's output.

To first order, errors e in a tensor change the output y by J e. For random signs r, and g = J^T r from one backward
pass, sum(g^2 e^2) estimates |J e|^2 if the errors are independent. So a histogram of a tensor's values weighted by
g^2 prices every grid for it at once, with all that follows the tensor taken into account.
"""

import math
from collections import defaultdict
from collections.abc import Container
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from fxquant.fake_quantize import FakeQuantize
from fxquant.nn.weights import Operands
from fxquant.ptq.channels import Layouts
from fxquant.ptq.probes import LayerCall, intercepting_activations, intercepting_layers
from fxquant.ptq.products import FastProducts
from fxquant.ptq.projection import back_propagate
from fxquant.ptq.sample import Chunk, Sample
from fxquant.utils.modules import evaluating
from fxquant.utils.progress import with_progress

_GRADIENT_BYTES = 40 << 20  # Of inputs to back-propagate: 64 photos.


@dataclass
class Influence:
    """One quantizer's tensor. It has one row per channel if it can be rescaled, else a single row."""

    trailing: int | None = None  # How many axes follow the channel axis.
    scheme: Any = None  # The quantizer's, or an asymmetric one if an offset will stand in for the zero point.
    low: Any = None
    high: Any = None
    weighted: Any = 0.0  # [rows, bins] over low..high: the sum of g^2, without the exact zeros, which stay exact.
    total: Any = 0.0  # [rows]: the sum of g^2 with the zeros.
    moments: Any = 0.0  # [3, rows]: the count, the sum and the sum of squares.
    extremes: list[Tensor] = field(default_factory=list)  # [2, rows] for each chunk.
    readers: dict[str, LayerCall] = field(default_factory=dict)
    regular: bool = True  # Whether all calls had the same channels. If not, it keeps the range that it has.

    def rows(self, x: Tensor) -> Tensor:
        """``x`` as [values, rows]."""
        x = x.detach().float()
        if self.trailing is None:
            return x.reshape(-1, 1)
        return x.movedim(-1 - self.trailing, -1).reshape(-1, x.shape[-1 - self.trailing])

    def fits(self, x: Tensor) -> bool:
        """Return whether ``x`` has the channels that the tensors before it had."""
        if self.trailing is None or self.low is None:
            return self.regular
        return self.regular and x.dim() > self.trailing and x.shape[-1 - self.trailing] == len(self.low)

    def cover(self, x: Tensor) -> None:
        if not self.fits(x):
            self.regular = False
            return
        rows = self.rows(x)
        low, high = rows.amin(0), rows.amax(0)
        self.extremes.append(torch.stack([low, high]))
        self.low = low if self.low is None else torch.minimum(self.low, low)
        self.high = high if self.high is None else torch.maximum(self.high, high)

    def weigh(self, x: Tensor, gradient: Tensor) -> None:
        if self.low is None or not self.fits(x):
            return
        rows, weights = self.rows(x), self.rows(gradient).square()
        count = rows.shape[1]
        bins = max(64, 4096 // count)
        self.total = self.total + weights.sum(0)
        self.moments = self.moments + torch.stack(
            [rows.new_full((count,), len(rows)), rows.sum(0), rows.square().sum(0)]
        )
        # Where an activation saturates the gradient is zero, and yet clipping can pull a value out of there.
        weights += 0.01 * weights.mean(0)
        index = (rows - self.low).mul_(bins / (self.high - self.low).clamp(min=1e-20)).clamp_(0, bins - 1).int()
        index += torch.arange(count, device=x.device, dtype=torch.int32) * bins
        added = torch.bincount(index.reshape(-1), weights.mul_(rows != 0).reshape(-1), count * bins)
        self.weighted = self.weighted + added.reshape(count, bins)

    def points(self) -> tuple[Tensor, Tensor]:
        """Values and their weights, each [rows, n]: the histogram, and a forecast of what other data has beyond it.

        A channel's extreme in a small sample is soon exceeded. Its tail is taken to fall off exponentially, at the
        rate that the spread of the chunks' extremes shows, and to end where the whole tensor's does.
        """
        bins, device = self.weighted.shape[1], self.low.device
        centres = torch.lerp(self.low[:, None], self.high[:, None], (torch.arange(bins, device=device) + 0.5) / bins)
        values, weights = [centres], [self.weighted]
        distances = torch.arange(0.5, 6, device=device)
        for end, spread in zip((self.low, self.high), self.spreads(), strict=True):
            near = (centres - end[:, None]).abs() <= spread.abs()[:, None]
            mass = torch.maximum((self.weighted * near).sum(1) / math.e, self.total / self.moments[0])
            values.append((end[:, None] + spread[:, None] * distances).clamp(*self.limits()))
            weights.append(mass[:, None] * torch.exp(-distances) * (spread != 0)[:, None])
        return torch.cat(values, 1), torch.cat(weights, 1)

    def spreads(self) -> Tensor:
        """[2, rows]: the scale of each channel's lower (negative) and upper tail."""
        extremes = torch.stack(self.extremes)
        spread = extremes.std(0) if len(extremes) > 3 else extremes.abs().amax(0) / 4
        # A channel that has hardly fired yet may do so as strongly as a usual one varies.
        silent = (extremes == 0).float().mean(0) > 0.25
        spread = torch.where(silent, torch.maximum(spread, spread.median(1, keepdim=True).values), spread)
        return spread * spread.new_tensor([[-1], [1]])

    def limits(self) -> tuple[Tensor, Tensor]:
        """The farthest that the whole tensor is expected to reach. One that is bounded gets no farther than it has."""
        extremes = torch.stack(self.extremes)
        lows, highs = extremes[:, 0].amin(1), extremes[:, 1].amax(1)
        spreads = [each.std() if len(each) > 3 else each.abs().max() / 16 for each in (lows, highs)]
        return lows.min() - 6 * spreads[0], highs.max() + 6 * spreads[1]

    def reach(self, spreads: float) -> tuple[Tensor, Tensor]:
        """Each channel's range, widened by so many times the scale of its tails."""
        widened = torch.stack([self.low, self.high]) + spreads * self.spreads()
        low, high = widened.clamp(*self.limits())
        return low, high

    def rescale(self, gain: Tensor) -> None:
        """Make this the influence of the tensor times ``gain``."""
        self.low, self.high, self.extremes = self.low * gain, self.high * gain, [each * gain for each in self.extremes]
        self.weighted, self.total = self.weighted / gain[:, None].square(), self.total / gain.square()
        self.moments = self.moments * torch.stack([torch.ones_like(gain), gain, gain.square()])

    @property
    def variance(self) -> Tensor:
        count, first, second = self.moments
        return (second / count - (first / count).square()).clamp(min=0)


def measure_influence(
    model: nn.Module, sample: Sample, in_streams: Container[FakeQuantize] = (), progress: bool = True
) -> dict[FakeQuantize, Influence]:
    """The influence of each per-tensor activation that the sample reaches, in the float model, gains applied."""
    found: dict[FakeQuantize, Influence] = defaultdict(Influence)
    shapes: dict[FakeQuantize, set[tuple[int, ...]]] = defaultdict(set)

    def note_reader(call: LayerCall) -> Operands:
        if call.source is not None:
            found[call.source].readers[call.name] = call
        return call.detached_operands()

    def note_shape(quantizer: FakeQuantize, x: Tensor) -> Tensor:
        shapes[quantizer].add(tuple(x.shape))
        return x

    def cover(quantizer: FakeQuantize, x: Tensor) -> Tensor:
        found[quantizer].cover(quantizer.unsaturated(x))
        return x

    with evaluating(model), intercepting_activations(model, note_shape):
        layouts = Layouts(model, sample.chunks[0])
    for name, call in layouts.calls.items():
        if call.source is not None:
            found[call.source].readers[name] = call
    with evaluating(model), intercepting_layers(model, note_reader), FastProducts():
        for quantizer, seen in shapes.items():
            each = found[quantizer]
            each.trailing = _trailing_axes(quantizer, each, seen, quantizer in in_streams, layouts)
        with intercepting_activations(model, cover):
            for chunk in with_progress(sample.chunks, "Finding channel ranges", progress):
                chunk(model)
        generator = torch.Generator().manual_seed(0)
        chunks = sample.first(_GRADIENT_BYTES)
        for chunk in with_progress(chunks, "Weighing activations", progress):
            _back_propagate(model, chunk, found, generator, len(chunks))
    usable = {
        q: each for q, each in found.items() if isinstance(each.weighted, Tensor) and each.weighted.isfinite().all()
    }
    return {quantizer: each for quantizer, each in usable.items() if quantizer.axis is None}


def _trailing_axes(
    quantizer: FakeQuantize, influence: Influence, shapes: set[tuple[int, ...]], in_stream: bool, layouts: Layouts
) -> int | None:
    """Return how many axes follow the channels of a tensor that can be rescaled, if the layers around it agree."""
    if quantizer.rescaling == "weights":
        options = {call.weight.dim() - 2 for call in influence.readers.values()}
    elif in_stream or (quantizer.rescaling and all(map(layouts.is_feature_map, shapes))):
        options = {len(shape) - 2 for shape in shapes}
    else:
        return None
    if len(options) != 1 or not 0 <= (trailing := options.pop()) < min(map(len, shapes)):
        return None
    widths = {shape[-1 - trailing] for shape in shapes} | {layouts.input_channels.get(x) for x in influence.readers}
    return trailing if len(widths) == 1 else None


def _back_propagate(
    model: nn.Module, chunk: Chunk, found: dict[FakeQuantize, Influence], generator: torch.Generator, count: int
) -> None:
    handle = torch.zeros((), requires_grad=True)  # Every tensor depends on it, so no weight needs a gradient.

    def watch(quantizer: FakeQuantize, x: Tensor) -> Tensor:
        values = quantizer.unsaturated(x.detach())
        x = x + handle.to(x)  # A new tensor too, since an activation may overwrite what it is given.
        if x.requires_grad:
            x.register_hook(lambda gradient: found[quantizer].weigh(values, gradient))
        return x

    with torch.inference_mode(False), torch.enable_grad(), intercepting_activations(model, watch):
        back_propagate(chunk(model), handle, generator, 1 / count)
