"""A bounded, random part of the calibration data, for the methods that go over it several times."""

import bisect
import itertools
import random
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from torch import nn

from fxquant.errors import CalibrationError
from fxquant.ptq.calibration import Forward, as_batches
from fxquant.ptq.chunks import Chunk, has_independent_rows
from fxquant.ptq.model_state import RandomState, StateTracker
from fxquant.ptq.probes import in_float
from fxquant.utils.autocast import needed_autocast
from fxquant.utils.batches import arguments, to_device
from fxquant.utils.modules import evaluating, unwrap
from fxquant.utils.snapshots import size_of, snapshot

__all__ = ["MOST_CHUNKS", "Chunk", "Recorder", "Sample"]

_CHUNK_BYTES = 5 << 20  # Eight photos: small enough to back-propagate through any usual network.
_CHUNK_ROWS, MOST_CHUNKS = 32, 256
_HELD_PART, _HELD_BYTES = 5, 20 << 20  # One chunk in five is held out, up to 32 photos.
_TRIAL_CALLS = 2  # A model that writes nothing in so many calls is taken to have no state.


@dataclass
class Sample:
    """Chunks of the calibration data in random order, which take ``most_bytes`` at most."""

    chunks: list[Chunk] = field(default_factory=list)
    most_bytes: float = 256 << 20

    @classmethod
    def of(
        cls, model: nn.Module, batches: "Iterable[Any] | Sample", forward: Forward | None = None, **limit: Any
    ) -> "Sample":
        """Read ``batches`` once, and return a sample of them for the prepared ``model``, which is not changed."""
        if isinstance(batches, Sample):
            return batches
        model = unwrap(model)
        with evaluating(model), in_float(model), Recorder(model, model, forward, cls(**limit)) as recorder:
            for batch in as_batches(batches):
                recorder.keep(batch)
        return recorder.sample.required()

    def required(self) -> "Sample":
        """Return the sample, or raise if it is empty."""
        if not self.chunks:
            raise CalibrationError("The calibration data is empty. Pass at least one batch.")
        return self

    def first(self, budget: float) -> list[Chunk]:
        """Return as many chunks as fit into ``budget`` bytes, and two at least."""
        return self.chunks[: max(2, self.count_within(budget))]

    def count_within(self, budget: float) -> int:
        return sum(total <= budget for total in itertools.accumulate(chunk.bytes for chunk in self.chunks))

    def hold_out(self) -> tuple["Sample", list[Chunk]]:
        """Return the part to fit to, and the chunks to measure on: none if the data is one indivisible call."""
        chunks = self.chunks
        if len(chunks) < _HELD_PART:
            count = max(1, sum(chunk.rows for chunk in chunks) // _HELD_PART)
            chunks = [part for chunk in chunks for part in chunk.split(count)]
        count = min(
            max(1, len(chunks) // _HELD_PART), max(1, Sample(chunks).count_within(_HELD_BYTES)), len(chunks) - 1
        )
        return replace(self, chunks=chunks[count:]), chunks[:count]


class Recorder:
    """Runs batches through ``model``, whole and in order, and keeps a uniform choice of them in ``sample``.

    The model gets copies, and on leaving the ``with`` block it is back in the state that it started in. Whether a
    batch may be cut up is tried on ``reference``, which computes in float.
    """

    def __init__(
        self, model: nn.Module, reference: nn.Module, forward: Forward | None = None, sample: Sample | None = None
    ) -> None:
        self.model, self.reference, self.forward, self.sample = model, reference, forward, sample or Sample()
        self._tracker, self._generator = StateTracker(model), random.Random(0)
        self._kept: list[tuple[float, Chunk]] = []
        self._independent: dict[object, bool] = {}
        self._calls, self._is_random = 0, False

    def __enter__(self) -> "Recorder":
        return self

    def __exit__(self, *details: object) -> None:
        self._tracker.restore()

    def __call__(self, model: nn.Module, batch: Any) -> Any:
        """Run one batch and return the outputs. This serves as the ``forward`` of ``calibrate``."""
        chunk = self._chunk(batch)
        if model is not self.model:  # A copy, on which calibration looks for the calls that only training makes.
            return chunk.run(model)
        state, generators = self._tracker.current(), RandomState.of(model)
        outputs = chunk.run(model)
        drew = not generators.equals(RandomState.of(model))
        self._calls, self._is_random = self._calls + 1, self._is_random or drew
        if self._calls <= _TRIAL_CALLS:
            self._tracker.current()  # So that a replay knows which slots to protect.
        self._add(replace(chunk, state=state, generators=generators if drew else None))
        return outputs

    def keep(self, batch: Any) -> None:
        """Take one batch in, and run it only if that is needed to learn the state that the next one meets."""
        if self._calls < _TRIAL_CALLS or self._tracker.initial or self._is_random:
            self(self.model, batch)
        else:
            self._add(self._chunk(batch))

    def _chunk(self, batch: Any) -> Chunk:
        data = batch if self.forward else to_device(arguments(self.model.forward, batch), None)
        return Chunk(snapshot(data), self.forward, autocast=needed_autocast(self.model, data))

    def _add(self, chunk: Chunk) -> None:
        count = max(1, min(_CHUNK_ROWS, chunk.length * _CHUNK_BYTES // max(1, size_of(chunk.data))))
        if chunk.length > 1:
            if (layout := chunk.layout()) not in self._independent:
                self._independent[layout] = has_independent_rows(self.reference, chunk, count)
            chunk = replace(chunk, rows=chunk.length * self._independent[layout])
        for part in chunk.split(count):
            bisect.insort(self._kept, (self._generator.random(), part), key=lambda entry: entry[0])
            while len(self._kept) > MOST_CHUNKS or (
                len(self._kept) > 3 and sum(each.bytes for _, each in self._kept) > self.sample.most_bytes
            ):
                self._kept.pop()
        self.sample.chunks = [each for _, each in self._kept]
