"""What all observers share: a range per tensor or channel, kept on the device with no host synchronization."""

from collections.abc import Callable, Mapping, Sequence
from typing import ClassVar

import torch
from torch import Tensor

from fxquant.errors import ConfigError
from fxquant.scheme import QuantizeScheme
from fxquant.utils.lowering import lowerable
from fxquant.utils.replicas import Replicable

Statistics = Mapping[str, Tensor]
# The names of buffers in checkpoints of format 1 and the state dicts of that time.
FORMAT_1_BUFFERS = {"gain": "smoothing_scale", "inverse": "inverse_smoothing_scale"}


class KeepsPrecision(Replicable):
    """A module whose tensors follow ``.to(device)`` but not ``.half()``: 16 bits are too few for a scale."""

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "KeepsPrecision":
        def move(tensor: Tensor) -> Tensor:
            moved = fn(tensor)
            return moved if moved.dtype == tensor.dtype else tensor.to(moved.device)

        return super()._apply(move, recurse)

    def match_optional(self, state_dict: dict[str, Tensor], prefix: str, *names: str) -> None:
        """Create or drop each of the buffers ``names``, to match the state that is about to be loaded."""
        for old, new in FORMAT_1_BUFFERS.items():
            if prefix + old in state_dict:
                state_dict[prefix + new] = state_dict.pop(prefix + old)
        own = next(self.buffers())
        for name in names if any(prefix + each in state_dict for each in self._buffers) else ():
            saved = state_dict.get(prefix + name)
            if saved is None or getattr(self, name) is None:
                setattr(self, name, None if saved is None else torch.empty_like(saved, device=own.device))


@lowerable
def all_values(x: Tensor) -> Tensor:
    """Return the elements of ``x`` as a vector, in no particular order."""
    return x.reshape(-1)


def check_option(name: str, value: object, low: float, high: float) -> float:
    """Return a numeric option, or reject it if it lies outside ``low..high``."""
    if not isinstance(value, int | float) or not low <= value <= high:
        raise ConfigError(f"{name!r} must be a number from {low} to {high}, not {value!r}.")
    return value


class Observer(KeepsPrecision):
    """Collects statistics of tensors and proposes the range to quantize.

    A subclass overrides ``measure`` (one batch's range), ``update`` (how batches combine) or ``bounds`` (the
    answer). The defaults give the running minimum and maximum. Options are keyword-only constructor arguments.

    A batch that would make the range NaN or infinite leaves the statistics as they were, and counts as ``rejected``.
    """

    supports_per_channel: ClassVar[bool] = True
    summed: ClassVar[tuple[str, ...]] = ()  # The buffers that ``merge`` adds up, besides ``count``.
    min_val: Tensor
    max_val: Tensor
    count: Tensor
    rejected: Tensor

    def __init__(self, scheme: QuantizeScheme | None = None, axis: int | None = None, channels: int = 1) -> None:
        super().__init__()
        self.scheme = scheme or QuantizeScheme()
        self.axis = axis
        self.calls = 1  # How many tensors of one forward pass share this observer.
        # Zeros rather than infinities, which an EMA of the state dict would turn into NaN.
        self.register_buffer("min_val", torch.zeros(channels))
        self.register_buffer("max_val", torch.zeros(channels))
        self.register_buffer("count", torch.zeros(1))
        self.register_buffer("rejected", torch.zeros(1), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        if x.numel():
            values, before = x.detach().float(), self._snapshot()
            if self.axis is None:
                self.update(all_values(values)[None])
            else:
                self.update(values.movedim(self.axis, 0).reshape(values.shape[self.axis], -1))
            self.count.add_(1)
            self.reject_unless((self.max_val * 0 + self.min_val * 0).sum() == 0, before)
        return x

    def restart_with(self, x: Tensor) -> None:
        """Replace the statistics by those of ``x``, unless it is rejected."""
        before = self._snapshot()
        self.reset()
        self(x)
        self.reject_unless(self.rejected[0] == 0, before)

    def _snapshot(self) -> dict[str, Tensor]:
        return {name: buffer.clone() for name, buffer in self._buffers.items() if buffer is not None}

    @lowerable
    def reject_unless(self, finite: Tensor, before: dict[str, Tensor]) -> None:
        """Put the buffers ``before`` back and count a rejected batch, unless ``finite`` is true."""
        for name, earlier in before.items():
            buffer = getattr(self, name)
            if buffer.shape == earlier.shape:
                buffer.copy_(torch.where(finite, buffer, earlier))
            elif not finite:  # A subclass may keep a buffer that grows.
                setattr(self, name, earlier)
        self.rejected.add_(~finite)

    def measure(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Return the range of one batch, given as [channels, values]."""
        return rows.amin(1), rows.amax(1)

    def update(self, rows: Tensor) -> None:
        """Take one batch into the statistics."""
        low, high = self.measure(rows)
        first = self.count == 0
        self.min_val.copy_(torch.where(first, low, torch.minimum(self.min_val, low)))
        self.max_val.copy_(torch.where(first, high, torch.maximum(self.max_val, high)))

    def merge(self, parts: Sequence[Statistics]) -> None:
        """Replace the statistics by the union of ``parts``: state dicts of observers that each saw some data."""
        self.min_val.copy_(torch.stack([part["min_val"] for part in parts]).amin(0))
        self.max_val.copy_(torch.stack([part["max_val"] for part in parts]).amax(0))
        for name in ("count", *self.summed):
            self.get_buffer(name).copy_(torch.stack([part[name] for part in parts]).sum(0))

    def bounds(self) -> tuple[Tensor, Tensor]:
        """Return the two ends of the range to quantize, each of shape [channels]."""
        return self.min_val, self.max_val

    def calculate_qparams(self) -> tuple[Tensor, Tensor]:
        """Return the scale and zero point for ``bounds``."""
        return self.scheme.fit(*self.bounds())

    def reset(self) -> None:
        """Forget all that was seen."""
        for buffer in self.buffers():
            buffer.zero_()
