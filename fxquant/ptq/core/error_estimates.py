"""Estimates of the output error that an activation's range and smoothing scale would cause.

To first order, errors e in a tensor change the output y by J e. For random signs r, and g = J^T r from one backward
pass, sum(g^2 e^2) estimates |J e|^2 if the errors are independent. So a histogram of a tensor's values, weighted by
g^2, gives the output error of every possible grid at once. One pass finds its range, and a second fills it.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor, nn

from fxquant.fake_quantize import FakeQuantize
from fxquant.graph.passes.equalization_groups import EqualizationGroup
from fxquant.ptq.core.inspection import (
    LayerCall,
    RunningProduct,
    Survey,
    intercepting_activations,
    intercepting_products,
)
from fxquant.ptq.core.sample import Sample
from fxquant.scheme import QuantizeScheme
from fxquant.utils.cuda import deterministic_gradients
from fxquant.utils.lowering import uncompiled
from fxquant.utils.metrics import error_weights
from fxquant.utils.modules import evaluating
from fxquant.utils.progress import with_progress
from fxquant.utils.trees import float_tensors, named_outputs

_GRADIENT_BYTES = 40 << 20  # Of inputs to back-propagate: 64 photos.
_TOKENS, _TOKEN_BATCHES = 32, 8  # So many rows of so many batches show how large a tensor's tokens are.
_VOCABULARY = 4096  # Logits for each token of at least so many classes are those of a language model.
_ZERO = torch.zeros((), device="cpu")  # The module may be imported under any default device.
_WEIGHT_ERROR_SHARE = 0.5  # What error feedback leaves of the weights' rounding error.


class Projection:
    """Random projections of outputs. With the gradient g of one, E[(g . e)^2] is the relative error that e causes."""

    def __init__(self) -> None:
        self.generator = torch.Generator().manual_seed(0)
        self._zero = torch.zeros((), requires_grad=True)

    def track(self, x: Tensor) -> Tensor:
        """Return a copy of ``x`` that the backward pass reaches."""
        return x + self._zero.to(x)

    def of(self, outputs: object) -> Tensor:
        """Return the sum of the outputs times random signs. All outputs count alike, as do their channel groups."""
        sums = []
        for y in float_tensors(outputs):
            if y.requires_grad:
                signs = torch.randint(2, y.shape, generator=self.generator, device="cpu").to(y.device) * 2 - 1
                sums.append((y * (signs * error_weights(y))).sum())
        return torch.stack(sums).sum() / len(sums) ** 0.5 if sums else torch.zeros(())

    def backward(self, outputs: object, share: float = 1) -> None:
        """Run the backward pass to the tracked tensors. Squared gradients come out multiplied by ``share``."""
        if (projection := self.of(outputs)).requires_grad:
            with deterministic_gradients(), uncompiled():
                torch.autograd.grad(projection * share**0.5, self._zero, allow_unused=True)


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
    tokens: list[Tensor] = field(default_factory=list)  # Some rows: their magnitudes, and last their sum of g^2.
    ends: list[Tensor] = field(default_factory=list)  # Likewise the least and the greatest values of some calls.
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
        if self.trailing_axes == 0 and x.dim() > 2 and len(self.tokens) < _TOKEN_BATCHES:
            rows = slice(None, None, -(-len(values) // _TOKENS) | 1)  # An odd step meets all positions in turn.
            self.tokens.append(torch.cat([values[rows].abs(), weights[rows].sum(1, keepdim=True)], 1))
            self.ends.append(torch.cat([torch.stack(values.aminmax(dim=0)), weights.sum().expand(2, 1)], 1))
        # Where an activation saturates the gradient is zero, and yet clipping can pull a value out of there.
        weights += 0.01 * weights.mean(0)
        index = (values - self.low).mul_(bins / (self.high - self.low).clamp(min=1e-20)).clamp_(0, bins - 1).int()
        index += torch.arange(channels, device=x.device, dtype=torch.int32) * bins
        added = weights.new_zeros(channels * bins)  # CUDA's weighted bincount is not deterministic, and waits.
        added.index_add_(0, index.reshape(-1), weights.mul_(values != 0).reshape(-1))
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
        median = spread.sort(1).values[:, (spread.shape[1] - 1) // 2, None]  # CUDA's median is not deterministic.
        below, above = torch.where(silent, torch.maximum(spread, median), spread)
        return torch.stack([-below, above])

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
        factor = torch.cat([scale, scale.new_ones(1)])
        self.tokens, self.ends = ([each * factor for each in rows] for rows in (self.tokens, self.ends))
        self.histogram, self.total = self.histogram / scale[:, None].square(), self.total / scale.square()
        self.moments = self.moments * torch.stack([torch.ones_like(scale), scale, scale.square()])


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

    def note_reader(product: RunningProduct) -> Tensor:
        readers[product.call.source][product.call.name] = product.call
        return product.run()

    def note_range(quantizer: FakeQuantize, x: Tensor) -> Tensor:
        if quantizer not in found:
            found[quantizer] = Influence(quantizer.scheme, axes.get(quantizer), readers[quantizer])
        found[quantizer].add_to_range(quantizer.unsaturated(x))
        return x

    with evaluating(model), intercepting_products(model, note_reader), intercepting_activations(model, note_range):
        for batch in with_progress(sample.batches, "Finding channel ranges", progress):
            batch.run(model)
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
            with torch.enable_grad(), intercepting_products(model, RunningProduct.run):
                projection.backward(_as_used(batch.run(model)), 1 / len(batches))
    per_tensor = {quantizer: each for quantizer, each in influences.items() if quantizer.axis is None}
    return {q: each for q, each in per_tensor.items() if each.histogram.isfinite().all() and each.histogram.any()}


def _as_used(outputs: object) -> dict[str, Tensor]:
    """Return the outputs, with the roots of its probabilities in place of a language model's logits.

    Their squared error is the divergence that perplexity feels. That of the logits is mostly a harmless shift.
    """
    found = named_outputs(outputs)
    return found | {"logits": (found["logits"].float().log_softmax(2) / 2).exp()} if predicts_tokens(found) else found


def predicts_tokens(outputs: object) -> bool:
    """Return whether the outputs are those of a language model."""
    logits = named_outputs(outputs).get("logits")
    return logits is not None and logits.dim() == 3 and logits.shape[2] >= _VOCABULARY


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


class RangeEstimate(NamedTuple):
    error: float
    low: Tensor
    high: Tensor


def best_range(quantizer: FakeQuantize, influence: Influence, smoothing: Tensor | None = None) -> RangeEstimate:
    """Return the range with the least error for the tensor times ``smoothing``.

    Prefix sums over the sorted values give the error of each candidate without a pass over the bins.
    """
    factor = torch.ones_like(influence.low) if smoothing is None else smoothing
    if influence.scheme.dynamic:
        return _dynamic_range(influence, factor)
    values, weights = influence.points()
    values, order = (values * factor[:, None]).reshape(-1).sort()
    values = values.double()
    weights = (weights / factor[:, None].square()).reshape(-1).double()[order]
    sums = torch.stack([weights, weights * values, weights * values.square()]).cumsum(1)
    sums = torch.cat([sums.new_zeros(3, 1), sums], 1)

    def below(point: Tensor) -> Tensor:
        return sums[:, torch.searchsorted(values, point)]

    def squared_distance(moments: Tensor, point: Tensor) -> Tensor:
        return (moments[2] - 2 * point * moments[1] + point.square() * moments[0]).clamp(min=0)

    lowest, highest = influence.widened_range()
    scheme, low, high = influence.scheme, (lowest * factor).min(), (highest * factor).max()
    shares = torch.exp(-5 * torch.linspace(0, 1, 64, device=low.device) ** 1.5)
    lows, highs = (shares, shares) if scheme.symmetry or low >= 0 else torch.cartesian_prod(shares, shares).T
    lows, highs = low * lows, (high * highs).clamp(max=quantizer.ceiling or torch.inf)
    scale, zero_point = scheme.fit(lows, highs)
    step = scale.double()
    bottom, top = (scheme.quant_min - zero_point) * step, (scheme.quant_max - zero_point) * step
    clipping = squared_distance(below(bottom), bottom) + squared_distance(sums[:, -1:] - below(top), top)
    # A value far below one step is off by its own size, and any other by step / sqrt(12) on average.
    tiny = below(step / 12**0.5) - below(-step / 12**0.5)
    rounding = tiny[2] + (below(top) - below(bottom) - tiny)[0].clamp(min=0) * step.square() / 12
    errors = rounding + _clipping_weight(influence) * clipping
    index = errors.argmin()
    return RangeEstimate(errors[index].item() + _weight_error(influence, factor), lows[index], highs[index])


def _dynamic_range(influence: Influence, factor: Tensor) -> RangeEstimate:
    """Return the error of a tensor times ``factor`` whose scales follow its values, and its whole range."""
    scheme, low, high = influence.scheme, (influence.low * factor).min(), (influence.high * factor).max()
    steps, weights = scheme.fit(low, high)[0], torch.ones_like(low)
    if influence.tokens and scheme.per_token:
        rows = torch.cat(influence.tokens)
        steps, weights = (rows[:, :-1] * factor).amax(1) / scheme.quant_max, rows[:, -1]
    elif influence.ends:
        ends = torch.stack(influence.ends)
        steps = scheme.fit((ends[:, 0, :-1] * factor).amin(1), (ends[:, 1, :-1] * factor).amax(1))[0]
        weights = ends[:, 0, -1]
    squared_step = (steps.square() * weights).sum() / weights.sum().clamp(min=1e-30)
    error = squared_step / 12 * (influence.histogram.sum(1) / factor.square()).sum()
    return RangeEstimate(error.item() + _weight_error(influence, factor), low, high)


def _weight_error(influence: Influence, smoothing: Tensor) -> float:
    """Return the readers' weight rounding error, as output error at the rate that holds for their input."""
    if influence.trailing_axes is None or not influence.readers:
        return 0.0
    noise = signal = 0.0
    count, first, second = influence.moments
    variance = (second / count - (first / count).square()).clamp(min=0)
    for call in influence.readers.values():
        layer, weight = call.layer, call.float_operands().weight.float()
        signal += weight.square().sum().item()
        rows = (weight / layer.by_input_channel(smoothing, weight)).movedim(layer.output_axis, 0).flatten(1)
        scheme = call.quantizer.scheme
        low, high = (rows.amin(1), rows.amax(1)) if scheme.per_channel else (rows.min(), rows.max())
        power = layer.by_input_channel(variance * smoothing.square(), weight).expand_as(weight)
        power = power.movedim(layer.output_axis, 0).flatten(1).sum(1)
        noise += (scheme.fit(low, high)[0].square() / 12 * power).sum().item()
    return _WEIGHT_ERROR_SHARE * noise * influence.total.sum().item() / max(signal, 1e-30)


def channel_clips(influence: Influence) -> Tensor:
    """Return the magnitude at which each channel would best be clipped if it had a scale of its own."""
    values, weights = influence.points()
    largest = influence.widened_range().abs().amax(0)
    two_sided = not influence.scheme.symmetry and -influence.low.min() > influence.high.max() / 4
    levels = influence.scheme.quant_max / (1 + two_sided)
    clips = largest * torch.exp(-2.5 * torch.linspace(0, 1, 24, device=values.device))[:, None]
    beyond = (values.abs() - clips[..., None]).clamp_(min=0).square_().mul_(weights).sum(2)
    errors = _clipping_weight(influence) * beyond + weights.sum(1) * (clips / levels).square() / 12
    return clips.gather(0, errors.argmin(0, keepdim=True))[0]


def _clipping_weight(influence: Influence) -> float:
    """Return how much more clipping counts than rounding. In a feature map, the errors of neighbours add up."""
    return 1.0 if influence.trailing_axes == 0 else 4.0
