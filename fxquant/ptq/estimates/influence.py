"""How much an error in each activation matters to the model's output.

To first order, errors e in a tensor change the output y by J e. For random signs r, and g = J^T r from one backward
pass, sum(g^2 e^2) estimates |J e|^2 if the errors are independent. So a histogram of a tensor's values, weighted by
g^2, gives the output error of every possible grid at once. One pass finds its range, and a second fills it.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from fxquant.fake_quantize import FakeQuantize
from fxquant.graph.passes.equalization_groups import EqualizationGroup
from fxquant.ptq.data.sample import Sample
from fxquant.ptq.estimates.projection import Projection
from fxquant.ptq.inspection.layers import LayerCall, intercepting_activations
from fxquant.ptq.inspection.products import Product, intercepting_products
from fxquant.ptq.inspection.survey import Survey
from fxquant.scheme import QuantizeScheme
from fxquant.utils.modules import evaluating
from fxquant.utils.progress import with_progress

_GRADIENT_BYTES = 40 << 20  # Of inputs to back-propagate: 64 photos.
_ZERO = torch.zeros(())


@dataclass
class Influence:
    """The statistics of one quantizer's tensor: for each channel if it can be smoothed, and else as one channel."""

    scheme: QuantizeScheme  # The quantizer's, or an asymmetric one if an offset will stand in for the zero point.
    trailing_axes: int | None  # How many axes follow the channel axis, or None if the tensor cannot be smoothed.
    readers: dict[str, LayerCall]
    low: Tensor = _ZERO  # [channels]
    high: Tensor = _ZERO
    extremes: list[Tensor] = field(default_factory=list)  # [2, channels] for each batch.
    histogram: Tensor = _ZERO  # [channels, bins] over low..high: the sum of g^2, without the zeros, which stay exact.
    total: Tensor = _ZERO  # [channels]: the sum of g^2 with the zeros.
    moments: Tensor = _ZERO  # [3, channels]: the count, the sum and the sum of squares.
    regular: bool = True  # Whether all calls had the same channels. If not, the quantizer keeps its range.

    def _by_channel(self, x: Tensor) -> Tensor:
        """Return ``x`` as [values, channels]."""
        x = x.detach().float()
        if self.trailing_axes is None:
            return x.reshape(-1, 1)
        return x.movedim(-1 - self.trailing_axes, -1).reshape(-1, x.shape[-1 - self.trailing_axes])

    def _fits(self, x: Tensor) -> bool:
        """Return whether ``x`` has the channels that the tensors before it had."""
        if self.trailing_axes is None or not self.extremes:
            return self.regular
        return self.regular and x.dim() > self.trailing_axes and x.shape[-1 - self.trailing_axes] == len(self.low)

    def add_to_range(self, x: Tensor) -> None:
        self.regular = self._fits(x)
        if self.regular:
            values = self._by_channel(x)
            low, high = values.amin(0), values.amax(0)
            self.low = torch.minimum(self.low, low) if self.extremes else low
            self.high = torch.maximum(self.high, high) if self.extremes else high
            self.extremes.append(torch.stack([low, high]))

    def add_to_histogram(self, x: Tensor, gradient: Tensor) -> None:
        if not self.extremes or not self._fits(x):
            return
        values, weights = self._by_channel(x), self._by_channel(gradient).square()
        channels = values.shape[1]
        bins = max(64, 4096 // channels)
        count = values.new_full((channels,), len(values))
        self.total = self.total + weights.sum(0)
        self.moments = self.moments + torch.stack([count, values.sum(0), values.square().sum(0)])
        # Where an activation saturates the gradient is zero, and yet clipping can pull a value out of there.
        weights += 0.01 * weights.mean(0)
        index = (values - self.low).mul_(bins / (self.high - self.low).clamp(min=1e-20)).clamp_(0, bins - 1).int()
        index += torch.arange(channels, device=x.device, dtype=torch.int32) * bins
        added = torch.bincount(index.reshape(-1), weights.mul_(values != 0).reshape(-1), channels * bins)
        self.histogram = self.histogram + added.reshape(channels, bins)

    def points(self) -> tuple[Tensor, Tensor]:
        """Return values and their weights, each [channels, n]: the histogram, and the tails expected beyond it.

        A channel's extreme in a small sample is soon exceeded. Its tail is taken to fall off exponentially, at the
        rate that the spread of the batches' extremes shows, and to end where the whole tensor's does.
        """
        bins, device = self.histogram.shape[1], self.low.device
        centres = torch.lerp(self.low[:, None], self.high[:, None], (torch.arange(bins, device=device) + 0.5) / bins)
        values, weights = [centres], [self.histogram]
        distances = torch.arange(0.5, 6, device=device)
        for end, spread in zip((self.low, self.high), self._spreads(), strict=True):
            near = (centres - end[:, None]).abs() <= spread.abs()[:, None]
            mass = torch.maximum((self.histogram * near).sum(1) / math.e, self.total / self.moments[0])
            values.append((end[:, None] + spread[:, None] * distances).clamp(*self._limits()))
            weights.append(mass[:, None] * torch.exp(-distances) * (spread != 0)[:, None])
        return torch.cat(values, 1), torch.cat(weights, 1)

    def _spreads(self) -> Tensor:
        """Return the scale of each channel's lower (negative) and upper tail, as [2, channels]."""
        extremes = torch.stack(self.extremes)
        spread = extremes.std(0) if len(extremes) > 3 else extremes.abs().amax(0) / 4
        # A channel that has mostly been zero may, on other data, vary as much as a usual one.
        silent = (extremes == 0).float().mean(0) > 0.25
        spread = torch.where(silent, torch.maximum(spread, spread.median(1, keepdim=True).values), spread)
        return spread * spread.new_tensor([[-1], [1]])

    def _limits(self) -> tuple[Tensor, Tensor]:
        """Return the farthest that the whole tensor is expected to reach. A bounded one gets no farther than it has."""
        extremes = torch.stack(self.extremes)
        lows, highs = extremes[:, 0].amin(1), extremes[:, 1].amax(1)
        spreads = [each.std() if len(each) > 3 else each.abs().max() / 16 for each in (lows, highs)]
        return lows.min() - 6 * spreads[0], highs.max() + 6 * spreads[1]

    def widened_range(self) -> Tensor:
        """Return each channel's range with room for its tails, as [2, channels]."""
        return (torch.stack([self.low, self.high]) + 6 * self._spreads()).clamp(*self._limits())

    def rescale(self, scale: Tensor) -> None:
        """Make this the influence of the tensor times ``scale``, which has a value for each channel."""
        self.low, self.high, self.extremes = self.low * scale, self.high * scale, [x * scale for x in self.extremes]
        self.histogram, self.total = self.histogram / scale[:, None].square(), self.total / scale.square()
        self.moments = self.moments * torch.stack([torch.ones_like(scale), scale, scale.square()])

    @property
    def variance(self) -> Tensor:
        count, first, second = self.moments
        return (second / count - (first / count).square()).clamp(min=0)


Influences = dict[FakeQuantize, Influence]


def measure_ranges(
    model: nn.Module, sample: Sample, survey: Survey, groups: Sequence[EqualizationGroup], progress: bool
) -> Influences:
    """Return an influence with an empty histogram for each activation that the sample reaches in the float model."""
    found: Influences = {}
    readers: dict[FakeQuantize | None, dict[str, LayerCall]] = defaultdict(dict)
    for call in {call.name: call for call in survey.calls}.values():
        readers[call.source][call.name] = call
    grouped = {quantizer for group in groups for quantizer in group.quantizers}
    axes = {q: _trailing_axes(q, readers[q], q in grouped, survey) for q in survey.activation_shapes}

    def note_reader(product: Product) -> Tensor:
        readers[product.call.source][product.call.name] = product.call
        return product.run()

    def note_range(quantizer: FakeQuantize, x: Tensor) -> Tensor:
        if quantizer not in found:
            found[quantizer] = Influence(quantizer.scheme, axes.get(quantizer), readers[quantizer])
        found[quantizer].add_to_range(quantizer.unsaturated(x))
        return x

    with evaluating(model), intercepting_products(model, note_reader), intercepting_activations(model, note_range):
        for batch in with_progress(sample.batches, "Finding channel ranges", progress):
            batch.replay(model)
    return found


def fill_histograms(model: nn.Module, sample: Sample, influences: Influences, progress: bool) -> Influences:
    """Fill the histograms of ``influences``, and return those that are per tensor and matter to the output."""
    batches = sample.first(_GRADIENT_BYTES)

    def track(quantizer: FakeQuantize, x: Tensor) -> Tensor:
        values, x = quantizer.unsaturated(x.detach()), projection.track(x)
        if x.requires_grad and quantizer in influences:
            x.register_hook(lambda gradient: influences[quantizer].add_to_histogram(values, gradient))
        return x

    with evaluating(model), torch.inference_mode(False), intercepting_activations(model, track):
        projection = Projection()
        for batch in with_progress(batches, "Weighing activations", progress):
            with torch.enable_grad(), intercepting_products(model, Product.run):
                projection.backward(batch.replay(model), 1 / len(batches))
    per_tensor = {quantizer: each for quantizer, each in influences.items() if quantizer.axis is None}
    return {q: each for q, each in per_tensor.items() if each.histogram.isfinite().all() and each.histogram.any()}


def _trailing_axes(quantizer: FakeQuantize, readers: dict[str, LayerCall], grouped: bool, survey: Survey) -> int | None:
    """Return how many axes follow the channels of a tensor that can be smoothed, if the layers around it agree."""
    shapes = survey.activation_shapes[quantizer]
    if quantizer.rescaling == "weights":
        options = {call.weight.dim() - 2 for call in readers.values()}
    elif grouped or (quantizer.rescaling and all(map(survey.is_feature_map, shapes))):
        options = {len(shape) - 2 for shape in shapes}
    else:
        return None
    if len(options) != 1 or not 0 <= (trailing := options.pop()) < min(map(len, shapes)):
        return None
    widths = {shape[-1 - trailing] for shape in shapes} | {survey.input_channels.get(name) for name in readers}
    return trailing if len(widths) == 1 else None
