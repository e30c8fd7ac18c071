"""A bit width for each layer, under a budget for size or for work."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from torch import nn

from fxquant.analysis.precision import cheapest, with_layers
from fxquant.analysis.sensitivity import sensitivity
from fxquant.custom_quantizer import Backend, BackendType, get_config
from fxquant.errors import ConfigError
from fxquant.prepare_by_platform import get_qconfig_by_platform, prepare_by_platform
from fxquant.ptq.calibration import Forward, calibrate
from fxquant.ptq.core.sample import Recorder, float_reference
from fxquant.utils.autocast import outside_autocast


@outside_autocast
def choose_bits(
    model: nn.Module,
    batches: Iterable[object],
    backend: BackendType | Backend | str = BackendType.Academic,
    config: Mapping[str, object] | None = None,
    *,
    bits: Sequence[int] = (4, 8),
    size_mib: float | None = None,
    bit_operations: float | None = None,
    method: str = "output",
    forward: Forward | None = None,
    progress: bool = True,
) -> dict[str, Any]:
    """Return ``config`` with the widths from ``bits`` that give the float ``model`` the least error within the budgets.

    ``size_mib`` limits the quantized weights. ``bit_operations`` limits the sum of multiply-adds * weight bits *
    input bits, as a share of that at 8 bits; with it, a layer's input gets the width of its weights.
    """
    if not bits or (size_mib is None and bit_operations is None):
        raise ConfigError("Give the widths to choose from as bits=, and a budget: size_mib=, bit_operations= or both.")
    roles = "w" if bit_operations is None else "wa"
    for bit in bits:  # Raises if the backend cannot run a width.
        get_qconfig_by_platform(backend, {f"{role}_qscheme": {"bit": bit} for role in roles})
    prepared = prepare_by_platform(model, backend, config)
    with Recorder(prepared, float_reference(model), forward) as recorder:
        calibrate(prepared, batches, recorder, progress=progress)
    sample = recorder.sample.required()
    costs = sensitivity(prepared, sample, bits=bits, activations="a" in roles, method=method, progress=progress)
    budgets = {}
    if size_mib is not None:
        budgets["size_mib"] = np.outer([cost.weights for cost in costs.values()], bits) / 2**23, size_mib
    if bit_operations is not None:
        work = np.array([cost.work for cost in costs.values()], float)
        budgets["bit_operations"] = np.outer(work / work.sum(), np.square(bits) / 64), bit_operations
    chosen = cheapest(np.array([[cost.errors[bit] for bit in bits] for cost in costs.values()]), budgets)
    settings = [{f"{role}_qscheme": {"bit": bits[index]} for role in roles} for index in chosen]
    passes = {"extra_passes": config["extra_passes"]} if config and config.get("extra_passes") else {}
    return with_layers(get_config(prepared) | passes, dict(zip(costs, settings, strict=True)))
