"""Signal to noise: of one tensor, and of a model's outputs, each judged by its worst group of channels."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from fxquant.utils.trees import named_outputs

_GAP = 8  # Channels are on different scales if none lies between them and their RMS differs by this factor.
_FEWEST_VALUES = 4  # With fewer values for each channel, such a gap can be chance.
_MASK = -9e3  # The mildest value that code uses for minus infinity is -1e4.


@dataclass
class Agreement:
    """Sums over pairs of an exact tensor and its approximation."""

    signal: float = 0.0
    noise: float = 0.0
    energy: float = 0.0  # Of the approximation.

    def add(self, exact: Tensor, approximation: Tensor) -> None:
        """Take in one pair. Tensors of different shapes, as detectors may give, are left out."""
        if exact.shape == approximation.shape:
            exact, approximation = exact.detach().float(), approximation.detach().float().to(exact.device)
            self.signal += exact.square().sum().item()
            self.noise += (exact - approximation).square().sum().item()
            self.energy += approximation.square().sum().item()

    @property
    def snr(self) -> float:
        """10 log10(sum exact^2 / sum error^2), in dB."""
        return decibels(self.noise / self.signal) if self.signal else math.nan

    @property
    def cosine(self) -> float:
        norms = 2 * math.sqrt(self.signal * self.energy)
        return (self.signal + self.energy - self.noise) / norms if norms else math.nan


def decibels(relative_error: float) -> float:
    """Return the signal to noise that a relative squared error stands for."""
    return -10 * math.log10(relative_error) if relative_error else math.inf


@dataclass
class OutputErrors:
    """The error of a model's outputs against the exact ones, summed over batches.

    Each output is judged alone, and so is each group of its channels that lives on a scale of its own, as a detector's
    boxes and scores do. Masked values are left out. ``uncompared`` names the outputs that were left out, with why.
    """

    uncompared: dict[str, str] = field(default_factory=dict)
    _outputs: dict[str, "_Output"] = field(default_factory=dict, repr=False)

    def add(self, exact: object, approximate: object) -> None:
        """Take in the results of one call: tensors, or tuples, lists, dicts and dataclasses of them."""
        wanted, given = named_outputs(exact), named_outputs(approximate)
        if wanted.keys() != given.keys() and len(wanted) == len(given):  # Other containers hold the same tensors.
            given = dict(zip(wanted, given.values(), strict=True))
        for name, tensor in wanted.items():
            if name not in given:
                self.uncompared[name] = "it is missing"
            elif tensor.shape != given[name].shape:
                self.uncompared[name] = "its shape differs"
            elif not (tensor.is_floating_point() or tensor.is_complex()):
                self.uncompared[name] = "it is not floating point"
            elif tensor.numel():
                self._outputs.setdefault(name, _Output()).add(tensor, given[name])

    @property
    def by_group(self) -> dict[str, list[float]]:
        """The dB of each output's groups of channels, from the largest scale down. The exact values alone set them."""
        return {name: [decibels(each) for each in output.errors()] for name, output in self._outputs.items()}

    @property
    def by_output(self) -> dict[str, float]:
        """The dB of each output, which is that of its worst group."""
        return {name: min(groups) for name, groups in self.by_group.items()}

    @property
    def snr(self) -> float:
        """The dB of the worst output, or NaN if none could be compared."""
        return min(self.by_output.values(), default=math.nan)

    def __str__(self) -> str:
        parts = [describe_levels(self.by_output)] * bool(self._outputs)
        parts += [f"{name} not compared, as {why}" for name, why in self.uncompared.items()]
        return ", ".join(parts) or "no output to compare"


def describe_levels(by_output: Mapping[str, float]) -> str:
    """Return the dB of the worst few outputs, in words."""
    worst = sorted(by_output.items(), key=lambda item: item[1])
    parts = [f"{level:.1f} dB" if len(worst) == 1 else f"{name} {level:.1f} dB" for name, level in worst[:4]]
    return ", ".join(parts + [f"{len(worst) - 4} more outputs above that"] * (len(worst) > 4))


def error_weights(exact: Tensor) -> Tensor:
    """Return w, such that the sum of (w * error)^2 is the mean relative squared error of the tensor's groups."""
    output = _Output()
    output.add(exact, exact)
    axis, groups = output.groups()
    signal = torch.bincount(groups, output.channels[axis].squares)
    weights = torch.where(signal > 0, (signal * len(signal)).rsqrt(), 0)[groups].to(exact.device, torch.float32)
    shape = [-1 if each == axis else 1 for each in range(exact.dim())]
    return weights.reshape(shape) * ~_masked(exact.detach().float())


@dataclass(frozen=True)
class _Channels:
    """Sums for each index of one axis."""

    table: Tensor

    count = property(lambda self: self.table[0])
    nonzero = property(lambda self: self.table[1])
    outside = property(lambda self: self.table[2])  # How many values are not in 0..1.
    total = property(lambda self: self.table[3])
    squares = property(lambda self: self.table[4])
    noise = property(lambda self: self.table[5])

    def groups(self) -> tuple[Tensor, float]:
        """Return each channel's group, numbered from the largest scale down, and the widest gap between two."""
        count = self.count.clamp(min=1)
        power = self.squares / count
        varies = power - (self.total / count).square() > 1e-4 * power
        live = varies & (2 * self.nonzero > count) & (count >= _FEWEST_VALUES)
        if not live.any():
            return torch.zeros_like(power, dtype=torch.long), 0.0
        # Probabilities share one scale, however rare a class is. A dead or constant channel starts no small one.
        if (shares := live & (self.outside == 0)).any():
            power = torch.where(self.outside == 0, power[shares].max(), power)
        power = torch.where(live, power, power.clamp(min=power[live].max()))
        ordered, order = power.sqrt().sort(descending=True)
        gaps = ordered / torch.cat([ordered[1:], ordered[-1:]])
        starts = (gaps > _GAP).roll(1)
        return starts.cumsum(0)[order.argsort()], float(gaps.max()) if starts.any() else 0.0


@dataclass
class _Output:
    """Sums over one output: as a whole, under None, and along each later axis whose length has stayed the same."""

    channels: dict[int | None, _Channels] = field(default_factory=dict)

    def add(self, exact: Tensor, approximate: Tensor) -> None:
        exact, approximate = _real(exact), _real(approximate).to(exact.device)
        masked, exact, error = _unmasked_error(exact, approximate)
        terms = (~masked, exact != 0, (exact < 0) | (exact > 1), exact, exact.square(), error.square_())
        found: dict[int | None, Tensor] = {}
        for axis in range(1, exact.dim()):
            others = [each for each in range(exact.dim()) if each != axis]
            found[axis] = torch.stack([term.sum(others, dtype=torch.float32) for term in terms]).cpu().double()
        whole = found[1] if found else torch.stack([term.float().reshape(-1) for term in terms]).cpu().double()
        found[None] = whole.sum(1, keepdim=True)
        if self.channels:
            known = {axis: each.table for axis, each in self.channels.items() if axis in found}
            found = {axis: table + found[axis] for axis, table in known.items() if table.shape == found[axis].shape}
        self.channels = {axis: _Channels(table) for axis, table in found.items()}

    def groups(self) -> tuple[int | None, Tensor]:
        """Return the axis along which the scales differ most, and the group of each of its channels."""
        options = {axis: self.channels[axis].groups() for axis in sorted(self.channels, key=lambda axis: axis or 0)}
        axis = max(options, key=lambda each: options[each][1])
        return axis, options[axis][0]

    def errors(self) -> list[float]:
        """Return the relative squared error of each group. Where all is zero, the error is the absolute one."""
        axis, groups = self.groups()
        signal, noise = (torch.bincount(groups, x) for x in (self.channels[axis].squares, self.channels[axis].noise))
        return (noise / torch.where(signal > 0, signal, 1)).tolist()


def _unmasked_error(exact: Tensor, approximate: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return where ``exact`` is masked, and then that tensor and its error, with zeros in those places."""
    if _is_ordinary(exact) and _is_ordinary(approximate):
        return _masked(exact), exact, exact - approximate
    masked, lost = _masked(exact), _masked(approximate) & ~approximate.isnan()
    exact = exact.masked_fill(masked, 0)
    # A value that only one of the two masks is off by the whole range.
    error = torch.where(masked | lost, exact.abs().max() * (masked != lost), exact - approximate)
    return masked, exact, error.nan_to_num_(nan=math.inf, posinf=math.inf).masked_fill_(masked & approximate.isnan(), 0)


def _is_ordinary(values: Tensor) -> bool:
    """Return whether nothing can be masked. One pass shows that, and saves many over a decoder's logits."""
    low, high = values.aminmax()
    return bool((low >= _MASK) & (high < math.inf))


def _real(tensor: Tensor) -> Tensor:
    tensor = tensor.detach().to_dense()
    return (torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor).float()


def _masked(values: Tensor) -> Tensor:
    """Return where a tensor is not finite, or holds a stand-in for minus infinity, far below all its other values."""
    if _is_ordinary(values):
        return torch.zeros_like(values, dtype=torch.bool)
    broken = ~values.isfinite()
    rest = values.masked_fill(broken | (values < _MASK), 0).abs().max()
    return broken | ((values < _MASK) & (rest > 0) & (rest < -_MASK / 20))
