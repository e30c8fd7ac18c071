"""The stages of ``quantize``, and what they share: the float model, one reading of the data, and the ranks."""

import math
import statistics
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch import nn

from fxquant.analysis.fragile_operations import LEAST_IMPROVEMENT, find_fragile_operations
from fxquant.analysis.precision import LayerSettings, fewest_float_layers, with_layers
from fxquant.analysis.sensitivity import sensitivity
from fxquant.analysis.stored_weights import costly_modules, stored_errors
from fxquant.custom_quantizer import Backend, get_config, get_plan
from fxquant.custom_quantizer.planning.products import ATTENTION_EXCLUDED
from fxquant.custom_quantizer.preparation import preparation_of
from fxquant.custom_quantizer.rules import highest_precision
from fxquant.nn.ranges import quantizers
from fxquant.prepare_by_platform import prepare_by_platform
from fxquant.ptq.attention import adopt_fitted_state
from fxquant.ptq.calibration import Forward, calibrate
from fxquant.ptq.core.ranks import Ranks
from fxquant.ptq.core.sample import Recorder, float_reference
from fxquant.ptq.core.steps import UNMEASURABLE, Context, Outcome, Step, improves, mean_error, run_steps
from fxquant.ptq.heads import head_settings
from fxquant.utils.hugging_face import holds_experts
from fxquant.utils.logger import logger
from fxquant.utils.metrics import OutputErrors
from fxquant.utils.modules import copy_model, evaluating

_GOOD_DB = 30  # A model that reaches this needs no operation in float.
_ATTENTION_DB = 1  # What quantized attention may cost.
_USELESS_DB = 6  # Here the error is half as large as the output.
_MOST_DB = 200.0  # JSON has no infinity.
_NOTHING_HELD_OUT = (
    "The data is one call that cannot be split, so nothing could be held out. Ranges and weights were not "
    "fitted, and the figures are those of the calibration data. Pass two batches or more."
)


class PtqJob:
    """Calibrates on all of ``batches``, as ``calibrate`` alone would, and keeps a sample of them for the steps."""

    def __init__(
        self,
        model: nn.Module,
        backend: Backend,
        config: Mapping[str, Any],
        steps: Sequence[Step],
        batches: Iterable[object],
        forward: Forward | None,
        progress: bool,
        sync: bool | None,
        quantizes_attention: bool | None = False,
    ) -> None:
        """``quantizes_attention`` is for `add_attention`, which with None decides by the error."""
        self.model, self.backend, self.config, self.steps = model, backend, config, steps
        self.quantizes_attention = quantizes_attention
        prepared, reference = self._prepare({}), float_reference(model)
        self.ranks = Ranks.meet(model, f"{backend.name} {get_config(prepared)}", sync)
        with Recorder(prepared, reference, forward) as recorder:
            calibrate(prepared, batches, recorder, progress=progress, sync=self.ranks.together)
        self.context = Context(reference, self.ranks.pool(recorder.sample, prepared, forward), progress)
        self.plain = self.ranks.first(self.context.measure(prepared))  # The errors of plain calibration.
        self.calibrated = Outcome(prepared, self.plain)

    def spare_head(self, start: Outcome) -> Outcome:
        """Return ``start``, or a better one whose head is wider, or keeps its logits. Later models follow it."""
        context = self.context
        if not (settings := self.ranks.first(head_settings(start.model, context.sample.batches[0]))):
            return start
        self._calibrate_like(model := self._prepare(settings), start.model)
        errors = self.ranks.first(context.measure(model))
        if self.plain.by_output and not improves(errors, self.plain, self.plain):
            return start
        self.config = with_layers(self.config, settings)
        self.calibrated = Outcome(model, errors)  # This frees the first model.
        return self.calibrated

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
        found = find_fragile_operations(outcome.unfitted_model(), self.context)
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

    def spare_stored_weights(self, outcome: Outcome, free: Container[str]) -> Outcome:
        """Return ``outcome``, or a better one that rounds less in an embedding or a recurrent layer."""
        if not (found := self.ranks.first(costly_modules(outcome, self.context, free))):
            return outcome
        quantized = {op.name for op in get_plan(outcome.model).ops if not op.reason}
        if all("exclude" in found.get(name, ()) for name in quantized):
            return outcome
        better = self._rebuild({**outcome.settings, **found})
        if not improves(better.errors, outcome.errors, self.plain):
            return outcome
        names = ", ".join(map(repr, found))
        note = f"Most of the error came from {names}, now less rounded. The model had {outcome.errors.snr:.1f} dB."
        return replace(better, notes=(*outcome.notes, note))

    def add_attention(self, outcome: Outcome) -> Outcome:
        """Return ``outcome`` with attention quantized too, if that is asked for, or if it fuses and costs little."""
        if self.quantizes_attention is False:
            return outcome
        if not any(op.reason == ATTENTION_EXCLUDED for op in get_plan(outcome.model).float_ops):
            return outcome
        flags = self.config["extra_quantizer_dict"] | {"exclude_attention": False}
        config, context = with_layers({**self.config, "extra_quantizer_dict": flags}, outcome.settings), self.context
        model = prepare_by_platform(self.model, self.backend, config).eval()
        fault = adopt_fitted_state(model, outcome.model, context.sample, context.progress, self.ranks.together)
        self.ranks.adopt_first(model)
        errors, fault = self.ranks.first((context.measure(model), fault))
        if self.quantizes_attention or (not fault and _loses_little(errors, outcome.errors)):
            return replace(outcome, model=model, errors=errors)
        note = f"Attention stays in FP16. If it were quantized, {fault or f'the model would have {errors}'}."
        return replace(outcome, notes=(*outcome.notes, note))

    def rank_layers(self, outcome: Outcome) -> list[str]:
        """Return the names of the layers, from the one that causes the most error down."""
        model = outcome.unfitted_model()
        costs = sensitivity(model, self.context.fitting or self.context.sample, progress=self.context.progress)
        errors = stored_errors(model, self.context) | {name: cost.errors[None] for name, cost in costs.items()}
        return self.ranks.first(sorted(errors, key=lambda name: -errors[name]))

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
        goal = score(self.model) - max_drop
        if self.quantizes_attention:
            return fewest_float_layers(ranking, lambda x: self.add_attention(build(x)), lambda x: score(x.model), goal)
        best = fewest_float_layers(ranking, build, lambda each: score(each.model), goal)
        faster = self.add_attention(best)
        return faster if faster.model is best.model or score(faster.model) >= goal else best

    def record_accuracy(self, outcome: Outcome) -> None:
        """Keep the figures with the model, and log them if progress is shown. Warnings are logged in any case."""
        errors, warnings = outcome.errors, list(outcome.warnings)
        if not self.plain.by_output:
            warnings.insert(0, f"No step could be measured, so the model is only calibrated. {UNMEASURABLE}")
        elif self.context.fitting is None:
            warnings.insert(0, _NOTHING_HELD_OUT)
        elif errors.snr < _USELESS_DB and not warnings:
            warnings.append(
                f"The quantized model is far from the float one: {errors}. Check that the calibration data is "
                "preprocessed as the model expects, and see fxquant.layer_errors for the layers to leave in float."
            )
        if any(map(holds_experts, outcome.model.modules())):
            warnings.append("The experts of this mixture stay in float, since their weights are stacked in one tensor.")
        accuracy = {
            "snr_db": _plain_values(errors),
            "plain_snr_db": _plain_values(self.plain),
            "steps": dict(outcome.steps),
            "uncompared": dict(errors.uncompared),
            "notes": [*outcome.notes, *warnings],
        }
        replace(preparation_of(outcome.model), accuracy=accuracy).attach_to(outcome.model)
        if self.context.progress:
            undone = ", ".join(name for name, kept in outcome.steps.items() if not kept)
            undone = undone and f" Undone for losing accuracy: {undone}."
            logger.info("Signal to noise against float: %s. Plain calibration: %s.%s", errors, self.plain, undone)
            for note in outcome.notes:
                logger.info("%s", note)
        for warning in warnings:
            logger.warning("%s", warning)

    def _calibrate_like(self, model: nn.Module, other: nn.Module) -> None:
        """Calibrate ``model`` on the sample. For blocks, one batch does if it reaches all that ``other`` has."""
        sample, wanted = self.context.sample, {name: x for name, x in quantizers(other).items() if x.calibrated}
        if all(x.for_weight or (x.scheme.dynamic and x.scheme.block_size) for x in wanted.values()):
            replace(sample, batches=sample.batches[:1]).calibrate(model, False, self.ranks.together)
            if self.ranks.first(wanted.keys() <= {name for name, x in quantizers(model).items() if x.calibrated}):
                return
        sample.calibrate(model, self.context.progress, self.ranks.together)

    def _rebuild(self, settings: LayerSettings) -> Outcome:
        """Quantize afresh from the sample, with ``settings`` on top of the config."""
        self.context.sample.calibrate(model := self._prepare(settings), self.context.progress, self.ranks.together)
        outcome = self.improve(Outcome(model, self.context.measure(model), settings=settings))
        return replace(outcome, unfitted_state=None)  # Only the first model is analysed.

    def _prepare(self, settings: LayerSettings) -> nn.Module:
        return prepare_by_platform(self.model, self.backend, with_layers(self.config, settings)).eval()


def _loses_little(after: OutputErrors, before: OutputErrors) -> bool:
    """Return whether no output has lost more than attention may cost."""
    kept = (after.by_output.get(name, -math.inf) >= level - _ATTENTION_DB for name, level in before.by_output.items())
    return bool(before.by_output) and all(kept)


def _plain_values(errors: OutputErrors) -> dict[str, float]:
    return {name: round(max(-_MOST_DB, min(level, _MOST_DB)), 2) for name, level in errors.by_output.items()}
