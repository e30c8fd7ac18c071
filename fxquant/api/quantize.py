"""Post-training quantization in one call: a list of steps, each kept only if it wins on held-out examples."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn

from fxquant.analysis.baseline import remember_float_model
from fxquant.api.accuracy import announce
from fxquant.api.float_layers import rank_layers, within_drop
from fxquant.api.fragile import find_fragile_operations, protect
from fxquant.api.ptq_job import Job
from fxquant.config import Config
from fxquant.custom_quantizer import Backend, BackendType, get_plan
from fxquant.custom_quantizer.rules import function_name
from fxquant.errors import ConfigError
from fxquant.ptq.calibration import Forward
from fxquant.ptq.equalization import equalize
from fxquant.ptq.ranges import range_candidates
from fxquant.ptq.rounding import fit_biases, fit_weights
from fxquant.ptq.streams import find_streams
from fxquant.ptq.validation import Candidates
from fxquant.utils.autocast import outside_autocast


def _equalization(job: Job, model: nn.Module) -> Candidates:
    def run() -> None:
        equalize(model)
        job.validation.require_float_result(model)
        job.calibrate(model)

    per_tensor = any(op.weight and not op.weight.scheme.per_channel for op in get_plan(model).ops)
    if per_tensor and any(not stream.heads for stream in find_streams(model)):
        yield "equalization", run


def _ranges(job: Job, model: nn.Module) -> Candidates:
    if job.has_held_out:
        yield from range_candidates(model, job.fitting, progress=job.progress)


def _weights(job: Job, model: nn.Module) -> Candidates:
    if job.has_held_out:
        yield "weights", partial(fit_weights, model, job.fitting, job.progress)
        yield "biases", partial(fit_biases, model, job.fitting, job.progress)


RANGE_STEPS, WEIGHT_STEPS = (_equalization, _ranges), (_weights,)
STEPS = RANGE_STEPS + WEIGHT_STEPS


@torch.inference_mode(False)
@outside_autocast
def quantize(
    model: nn.Module,
    batches: Iterable[Any],
    backend: BackendType | Backend | str = BackendType.Tensorrt,
    config: Mapping[str, Any] | None = None,
    *,
    forward: Forward | None = None,
    evaluate: Callable[[nn.Module], float] | None = None,
    max_drop: float | None = None,
    progress: bool = True,
    sync: bool | None = None,
) -> nn.Module:
    """Return a prepared, calibrated and fitted copy of the float ``model``, in eval mode, ready to export or to train.

    ``batches`` are as for ``calibrate``, need no labels and are read once. Each step after calibration is measured
    against ``model`` on examples held out from it, and undone if it loses; ``get_accuracy`` returns the figures.
    Products between two activations, as in attention, stay in float unless ``config`` sets ``exclude_attention`` to
    False. So does an operation that does almost none of the work and causes most of the error.

    ``evaluate(model)`` returns a metric, higher being better. With it, as few layers as can be found are left in float
    so that the metric falls by ``max_drop`` at most; ``get_config`` of the result then says which.

    Under torch.distributed, ranks that all call this pool their data and get the same model. With ``sync`` None, a
    rank waits 15 seconds for the others and then works alone. True waits for them, and False works alone at once.
    """
    if (evaluate is None) != (max_drop is None):
        raise ConfigError("evaluate= and max_drop= go together: a metric, and by how much it may fall.")
    job = Job(model, backend, with_ptq_defaults(config), progress, sync)
    ranged = job.improve(job.read(batches, forward), RANGE_STEPS)
    fragile, ranking = find_fragile_operations(job, ranged), [] if evaluate is None else rank_layers(job, ranged)
    outcome = protect(job, job.improve(ranged, WEIGHT_STEPS), fragile, STEPS)
    if evaluate is not None and max_drop is not None:
        outcome = within_drop(job, outcome, ranking, STEPS, evaluate, max_drop)
    announce(replace(outcome, warnings=(*job.caveats(), *outcome.warnings)), job.plain, progress)
    remember_float_model(outcome.model, model)
    return outcome.model


def with_ptq_defaults(config: Mapping[str, Any] | None) -> dict[str, Any]:
    """Return ``config``, checked, with its classes by name and attention in float unless it says otherwise."""
    parsed = Config.parse(config, function_name)
    quantizer = {"exclude_attention": True, **parsed.quantizer}
    return parsed.as_dict() | {"extra_quantizer_dict": quantizer, "extra_passes": parsed.passes}
