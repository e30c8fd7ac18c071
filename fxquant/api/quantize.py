"""Post-training quantization in one call: a list of steps, each kept only if it wins on held-out examples."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import nn

from fxquant.analysis.baseline import remember_float_model
from fxquant.api.presets import named_config
from fxquant.api.ptq_job import PtqJob
from fxquant.api.stored_weights import with_stored_weights
from fxquant.config import STORED_KEYS, Config
from fxquant.custom_quantizer import Backend, BackendType, get_backend
from fxquant.custom_quantizer.rules import function_name
from fxquant.errors import ConfigError
from fxquant.ptq.bias_correction import bias_correction_step
from fxquant.ptq.calibration import Forward
from fxquant.ptq.column_scales import column_scale_step
from fxquant.ptq.core.steps import Step, first_of
from fxquant.ptq.equalization import equalization_step
from fxquant.ptq.range_search import range_search_step
from fxquant.ptq.weight_rounding import weight_rounding_step
from fxquant.utils.autocast import outside_autocast

STEPS: list[Step] = [
    equalization_step,
    range_search_step,
    column_scale_step,
    first_of(weight_rounding_step, bias_correction_step),
]


@torch.inference_mode(False)
@outside_autocast
def quantize(
    model: nn.Module,
    batches: Iterable[object],
    backend: BackendType | Backend | str = BackendType.Tensorrt,
    config: Mapping[str, object] | str | None = None,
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
    Unless ``config`` sets ``exclude_attention``, products between two activations, as in attention, are quantized only
    for TensorRT, and only if that costs 1 dB at most. An operation that does almost none of the work and causes most
    of the error stays in float. The config ``"int4"`` is that of ``int4_config``.

    ``evaluate(model)`` returns a metric, higher being better. With it, as few layers as can be found are left in float
    so that the metric falls by ``max_drop`` at most; ``get_config`` of the result then says which.

    Under torch.distributed, ranks that all call this pool their data and get the same model. With ``sync`` None, a
    rank waits 15 seconds for the others and then works alone. True waits for them, and False works alone at once.
    """
    if (evaluate is None) != (max_drop is None):
        raise ConfigError("evaluate= and max_drop= go together: a metric, and by how much it may fall.")
    config = named_config(config, target := get_backend(backend))
    settings = with_ptq_defaults(config)
    unset = set(STORED_KEYS) - settings["extra_qconfig_dict"].keys()
    settings = with_stored_weights(settings, model, target)
    quantizes_attention: bool | None = False
    if "attention" in target.rewrites:  # It is added to the fitted model, in the form that the runtime fuses.
        excluded = Config.parse(config, function_name).quantizer.get("exclude_attention")
        quantizes_attention = None if excluded is None else not excluded
        settings["extra_quantizer_dict"]["exclude_attention"] = True
    job = PtqJob(model, target, settings, STEPS, batches, forward, progress, sync, quantizes_attention)
    first = job.improve(job.spare_head(job.calibrated))
    outcome = job.spare_stored_weights(job.protect_fragile_operations(first), unset)
    if evaluate is not None and max_drop is not None:
        outcome = job.limit_drop(outcome, job.rank_layers(first), evaluate, max_drop)
    else:
        outcome = job.add_attention(outcome)
    job.record_accuracy(outcome)
    remember_float_model(outcome.model, model)
    return outcome.model


def with_ptq_defaults(config: Mapping[str, object] | None) -> dict[str, Any]:
    """Return ``config``, checked, with its classes by name and attention in float unless it says otherwise."""
    parsed = Config.parse(config, function_name)
    quantizer = {"exclude_attention": True, **parsed.quantizer}
    return parsed.as_dict() | {"extra_quantizer_dict": quantizer, "extra_passes": parsed.passes}
