"""A bounded, random part of the calibration data, for the methods that go over it several times."""

import bisect
import itertools
import random
from collections.abc import Iterable
from dataclasses import dataclass, replace

from torch import nn

from fxquant.errors import CalibrationError
from fxquant.ptq.calibration import Forward, as_batches, calibrate
from fxquant.ptq.core.inspection import in_float
from fxquant.ptq.core.recorded_batch import RecordedBatch, StateTracker, has_independent_rows
from fxquant.utils.autocast import needed_autocast
from fxquant.utils.batches import arguments, to_device
from fxquant.utils.modules import copy_model, evaluating, unwrap
from fxquant.utils.random_state import RandomState
from fxquant.utils.snapshots import size_of, snapshot

MOST_BATCHES, _SAMPLE_BYTES = 256, 256 << 20
_BATCH_ROWS, _BATCH_BYTES = 32, 5 << 20  # Eight photos: small enough to back-propagate through any usual network.
_HELD_PART, _HELD_BYTES = 5, 20 << 20  # One batch in five is held out, up to 32 photos.
_TRIAL_CALLS = 2  # A model that writes nothing in so many calls is taken to have no state.


@dataclass(frozen=True)
class Sample:
    """Small batches of the calibration data in random order, which take ``most_bytes`` at most."""

    batches: list[RecordedBatch]
    most_bytes: float = _SAMPLE_BYTES

    @staticmethod
    def of(
        model: nn.Module,
        batches: "Iterable[object] | Sample",
        forward: Forward | None = None,
        most_bytes: float = _SAMPLE_BYTES,
    ) -> "Sample":
        """Read ``batches`` once, and return a sample of them for the prepared ``model``, which is not changed."""
        if isinstance(batches, Sample):
            return batches
        model = unwrap(model)
        with evaluating(model), in_float(model), Recorder(model, model, forward, most_bytes) as recorder:
            for batch in as_batches(batches):
                recorder.keep(batch)
        return recorder.sample.required()

    def required(self) -> "Sample":
        """Return the sample, or raise if it is empty."""
        if not self.batches:
            raise CalibrationError("The calibration data is empty. Pass at least one batch.")
        return self

    def first(self, budget: float) -> list[RecordedBatch]:
        """Return as many batches as fit into ``budget`` bytes, and two at least."""
        return self.batches[: max(2, count_within(self.batches, budget))]

    def hold_out(self) -> tuple["Sample", list[RecordedBatch]]:
        """Return the part to fit to, and the batches to measure on: none if the data is one indivisible call."""
        batches = self.batches
        if len(batches) < _HELD_PART:
            rows = max(1, sum(batch.rows for batch in batches) // _HELD_PART)
            batches = [part for batch in batches for part in batch.split(rows)]
        count = min(len(batches) // _HELD_PART, count_within(batches, _HELD_BYTES))
        count = min(max(1, count), len(batches) - 1)
        return replace(self, batches=batches[count:]), batches[:count]

    def calibrate(self, model: nn.Module, progress: bool, sync: bool = False) -> None:
        """Set all ranges of ``model`` afresh from the sample."""
        calibrate(model, self.batches, lambda each, batch: batch.run(each), progress=progress, sync=sync)


def count_within(batches: Iterable[RecordedBatch], budget: float) -> int:
    """Return how many of the first ``batches`` fit into ``budget`` bytes."""
    return sum(total <= budget for total in itertools.accumulate(batch.bytes for batch in batches))


def float_reference(model: nn.Module) -> nn.Module:
    """Return a copy of the user's model in eval mode, whose calls may write to its buffers. It shares parameters."""
    return copy_model(unwrap(model), share_parameters=True).eval()


class Recorder:
    """Runs batches through ``model``, whole and in order, and keeps a uniform choice of them in ``sample``.

    The model gets copies, and on leaving the ``with`` block it is back in the state that it started in. Whether a
    batch may be cut up is tried on ``reference``, which computes in float.
    """

    def __init__(
        self, model: nn.Module, reference: nn.Module, forward: Forward | None, most_bytes: float = _SAMPLE_BYTES
    ) -> None:
        self._model, self._reference, self._forward, self._most_bytes = model, reference, forward, most_bytes
        self._tracker, self._generator = StateTracker(model), random.Random(0)
        self._kept: list[tuple[float, RecordedBatch]] = []  # In the order of a random key.
        self._independent: dict[object, bool] = {}  # By the layout of a batch.
        self._calls, self._is_random = 0, False

    def __enter__(self) -> "Recorder":
        return self

    def __exit__(self, *details: object) -> None:
        self._tracker.restore()

    @property
    def sample(self) -> Sample:
        return Sample([batch for _, batch in self._kept], self._most_bytes)

    def __call__(self, model: nn.Module, batch: object) -> object:
        """Run one batch and return the outputs. This serves as the ``forward`` of ``calibrate``."""
        recorded = self._copy(batch)
        if model is not self._model:  # A copy, on which calibration looks for the calls that only training makes.
            return recorded.run_in_present_state(model)
        state, generators = self._tracker.current(), RandomState.of(model)
        outputs = recorded.run_in_present_state(model)
        drew = not generators.equals(RandomState.of(model))
        self._calls, self._is_random = self._calls + 1, self._is_random or drew
        if self._calls <= _TRIAL_CALLS:
            self._tracker.current()  # So that a replay knows which slots to protect.
        self._add(replace(recorded, state=state, generators=generators if drew else None))
        return outputs

    def keep(self, batch: object) -> None:
        """Take one batch in, and run it only if that is needed to learn the state that the next one meets."""
        if self._calls < _TRIAL_CALLS or self._tracker.initial or self._is_random:
            self(self._model, batch)
        else:
            self._add(self._copy(batch))

    def _copy(self, batch: object) -> RecordedBatch:
        data = batch if self._forward else to_device(arguments(self._model.forward, batch), None)
        return RecordedBatch(snapshot(data), self._forward, autocast=needed_autocast(self._model, data))

    def _add(self, batch: RecordedBatch) -> None:
        rows = max(1, min(_BATCH_ROWS, batch.length * _BATCH_BYTES // max(1, size_of(batch.data))))
        if batch.length > 1:
            if (layout := batch.layout()) not in self._independent:
                self._independent[layout] = has_independent_rows(self._reference, batch, rows)
            batch = replace(batch, rows=batch.length * self._independent[layout])
        for part in batch.split(rows):
            bisect.insort(self._kept, (self._generator.random(), part), key=lambda entry: entry[0])
            fitting = count_within((each for _, each in self._kept), self._most_bytes)
            del self._kept[min(MOST_BATCHES, max(3, fitting)) :]
