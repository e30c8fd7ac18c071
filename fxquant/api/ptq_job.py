"""One run of ``quantize``: its data, its ranks, and the loop that tries each step."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch import nn

from fxquant.api.accuracy import Outcome
from fxquant.api.mixed_precision import with_layers
from fxquant.custom_quantizer import Backend, BackendType, get_backend, get_config
from fxquant.prepare_by_platform import prepare_by_platform
from fxquant.ptq.calibration import Forward, calibrate
from fxquant.ptq.ranks import Ranks
from fxquant.ptq.sample import Recorder, Sample
from fxquant.ptq.validation import UNMEASURABLE, Candidates, Validation
from fxquant.utils.metrics import OutputErrors
from fxquant.utils.modules import copy_model, unwrap

Settings = Mapping[str, Mapping[str, Any]]  # Entries for the config's ``layers``, by the names of operations.
Step = Callable[["Job", nn.Module], Candidates]  # The changes to try on a calibrated model, until one wins.


class Job:
    """Builds quantized models from one float model and one reading of the data."""

    sample: Sample
    fitting: Sample  # The sample without the held-out examples.
    validation: Validation
    plain: OutputErrors  # Of plain calibration.

    def __init__(
        self,
        model: nn.Module,
        backend: BackendType | Backend | str,
        config: Mapping[str, Any],
        progress: bool,
        sync: bool | None,
    ) -> None:
        self.model, self.backend, self.config = model, get_backend(backend), config
        self.progress, self.sync, self.ranks = progress, sync, Ranks()
        self.has_held_out = False

    def read(self, batches: Iterable[Any], forward: Forward | None) -> Outcome:
        """Calibrate on all of ``batches``, as ``calibrate`` alone would, and keep a sample of them for the steps."""
        prepared = self._prepare({})
        self.ranks = Ranks.meet(self.model, f"{self.backend.name} {get_config(prepared)}", self.sync)
        reference = copy_model(unwrap(self.model), share_parameters=True).eval()
        with Recorder(prepared, reference, forward) as recorder:
            calibrate(prepared, batches, recorder, progress=self.progress, sync=self.ranks.together)
        self.sample = self.ranks.pool(recorder.sample, prepared, forward)
        self.fitting, held = self.sample.hold_out()
        self.has_held_out, self.validation = bool(held), Validation(reference, held or self.sample.chunks)
        self.plain = self.ranks.first(self.validation.measure(prepared))
        return Outcome(prepared, self.plain)

    def improve(self, start: Outcome, steps: Sequence[Step]) -> Outcome:
        """Try each step on the model of ``start``, in place, and keep those that win."""
        model, errors, kept = start.model, start.errors, dict(start.steps)
        for step in steps if errors.by_output else ():
            for name, change in step(self, model):
                after = self.validation.attempt(model, change, errors, self.plain)
                errors, kept[name] = after or errors, after is not None
                if kept[name]:
                    break
        self.ranks.adopt_first(model)
        errors, kept = self.ranks.first((errors, kept))
        return replace(start, errors=errors, steps=kept)

    def build(self, settings: Settings, steps: Sequence[Step]) -> Outcome:
        """Quantize afresh from the sample, with ``settings`` on top of the config."""
        self.calibrate(model := self._prepare(settings), self.ranks.together)
        return self.improve(Outcome(model, self.validation.measure(model), settings=settings), steps)

    def calibrate(self, model: nn.Module, sync: bool = False) -> None:
        calibrate(model, self.sample.chunks, lambda each, chunk: chunk(each), progress=self.progress, sync=sync)

    def _prepare(self, settings: Settings) -> nn.Module:
        return prepare_by_platform(self.model, self.backend, with_layers(self.config, settings)).eval()

    def caveats(self) -> tuple[str, ...]:
        """Return warnings about what the data did not allow."""
        if not self.plain.by_output:
            return (f"No step could be measured, so the model is only calibrated. {UNMEASURABLE}",)
        if not self.has_held_out:
            return (
                "The data is one call that cannot be split, so nothing could be held out. Ranges and weights were not "
                "fitted, and the figures are those of the calibration data. Pass two batches or more.",
            )
        return ()
