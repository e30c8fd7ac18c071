"""The stages of ``quantize``, and what they share: the float model, one reading of the data, and the ranks."""

import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace

from torch import nn

from fxquant.analysis.float_layers import fewest_float_layers
from fxquant.analysis.fragile_operations import LEAST_IMPROVEMENT, find_fragile_operations
from fxquant.analysis.layer_settings import LayerSettings, with_layers
from fxquant.analysis.sensitivity import sensitivity
from fxquant.custom_quantizer import Backend, get_config
from fxquant.custom_quantizer.rules import highest_precision
from fxquant.prepare_by_platform import prepare_by_platform
from fxquant.ptq.calibration import Forward, calibrate
from fxquant.ptq.data.sample import Recorder, float_reference
from fxquant.ptq.pipeline.ranks import Ranks
from fxquant.ptq.pipeline.steps import Context, Outcome, Step, run_steps
from fxquant.ptq.pipeline.validation import UNMEASURABLE, Validation, improves, mean_error
from fxquant.utils.modules import copy_model, evaluating

_GOOD_DB = 30  # A model that reaches this needs no operation in float.


class Job:
    """Calibrates on all of ``batches``, as ``calibrate`` alone would, and keeps a sample of them for the steps."""

    def __init__(
        self,
        model: nn.Module,
        backend: Backend,
        config: Mapping[str, object],
        steps: Sequence[Step],
        batches: Iterable[object],
        forward: Forward | None,
        progress: bool,
        sync: bool | None,
    ) -> None:
        self.model, self.backend, self.config, self.steps = model, backend, config, steps
        prepared, reference = self._prepare({}), float_reference(model)
        self.ranks = Ranks.meet(model, f"{backend.name} {get_config(prepared)}", sync)
        with Recorder(prepared, reference, forward) as recorder:
            calibrate(prepared, batches, recorder, progress=progress, sync=self.ranks.together)
        sample = self.ranks.pool(recorder.sample, prepared, forward)
        self.fitting, held_out = sample.hold_out()
        validation = Validation(reference, held_out or sample.batches)
        self.context = Context(sample, self.fitting if held_out else None, validation, progress)
        self.plain = self.ranks.first(validation.measure(prepared))  # The errors of plain calibration.
        self.calibrated = Outcome(prepared, self.plain)

    def improve(self, start: Outcome) -> Outcome:
        """Run the steps on the model of ``start``, in place. All ranks end with the result of the first."""
        outcome = run_steps(start, self.steps, self.context, self.plain)
        self.ranks.adopt_first(outcome.model)
        errors, steps = self.ranks.first((outcome.errors, outcome.steps))
        return replace(outcome, errors=errors, steps=steps)

    def protect_fragile_operations(self, outcome: Outcome) -> Outcome:
        """Return ``outcome``, or a far better one with the fragile operations as exact as the backend allows."""
        if not outcome.errors.snr < _GOOD_DB:
            return outcome
        found = find_fragile_operations(outcome.unfitted_model(), self.fitting, self.context.validation)
        if not (fragile := self.ranks.first(found)):
            return outcome
        names, backend = ", ".join(map(repr, fragile)), self.backend.name
        settings = {name: highest_precision(self.backend, reason) or {} for name, reason in fragile.items()}
        in_float = all("exclude" in each for each in settings.values())
        if all(settings.values()):
            better, goal = self._rebuild(settings), mean_error(outcome.errors) / LEAST_IMPROVEMENT
            if improves(better.errors, self.plain, self.plain) and mean_error(better.errors) <= goal:
                place = "in float" if in_float else f"in the widest type of {backend}, which has no float"
                note = f"Most of the error came from {names}, now {place}. Without that the model has "
                return replace(better, notes=(f"{note}{outcome.errors.snr:.1f} dB.",))
        warning = (
            f"Most of the error comes from {names}, and {backend} has neither float nor a type that is wide enough. "
            "If you can, compute that part outside the quantized model."
        )
        return outcome if in_float else replace(outcome, warnings=(warning,))

    def rank_layers(self, outcome: Outcome) -> list[str]:
        """Return the names of the layers, from the one that causes the most error down."""
        costs = sensitivity(outcome.unfitted_model(), self.fitting, progress=self.context.progress)
        return self.ranks.first(sorted(costs, key=lambda name: -costs[name].errors[None]))

    def limit_drop(
        self, outcome: Outcome, ranking: Sequence[str], evaluate: Callable[[nn.Module], float], max_drop: float
    ) -> Outcome:
        """Return the outcome with the fewest further layers in float whose metric is within ``max_drop`` of float."""

        def score(model: nn.Module) -> float:
            with evaluating(own := copy_model(model)):  # The metric's calls may leave state behind.
                return statistics.fmean(self.ranks.gather(float(evaluate(own))))

        def build(names: Sequence[str]) -> Outcome:
            excluded = {name: {"exclude": "the metric falls by more than max_drop otherwise"} for name in names}
            return replace(self._rebuild({**outcome.settings, **excluded}), notes=outcome.notes) if names else outcome

        ranking = [name for name in ranking if "exclude" not in outcome.settings.get(name, ())]
        return fewest_float_layers(ranking, build, lambda each: score(each.model), score(self.model) - max_drop)

    def with_data_warnings(self, outcome: Outcome) -> Outcome:
        """Return ``outcome`` with a warning about what the data did not allow, if anything."""
        if not self.plain.by_output:
            warning = f"No step could be measured, so the model is only calibrated. {UNMEASURABLE}"
        elif self.context.fitting is None:
            warning = (
                "The data is one call that cannot be split, so nothing could be held out. Ranges and weights were not "
                "fitted, and the figures are those of the calibration data. Pass two batches or more."
            )
        else:
            return outcome
        return replace(outcome, warnings=(warning, *outcome.warnings))

    def _rebuild(self, settings: LayerSettings) -> Outcome:
        """Quantize afresh from the sample, with ``settings`` on top of the config."""
        self.context.sample.calibrate(model := self._prepare(settings), self.context.progress, self.ranks.together)
        outcome = self.improve(Outcome(model, self.context.validation.measure(model), settings=settings))
        return replace(outcome, unfitted_state=None)  # Only the first model is analysed.

    def _prepare(self, settings: LayerSettings) -> nn.Module:
        return prepare_by_platform(self.model, self.backend, with_layers(self.config, settings)).eval()
