"""A bit width for each layer, under a budget: a multiple-choice knapsack, solved exactly as an integer programme."""

import glob
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import scipy.optimize
import scipy.sparse
from torch import nn

from fxquant.analysis.sensitivity import sensitivity
from fxquant.custom_quantizer import Backend, BackendType, get_config
from fxquant.errors import ConfigError
from fxquant.prepare_by_platform import get_qconfig_by_platform, prepare_by_platform
from fxquant.ptq.calibration import Forward, calibrate
from fxquant.ptq.sample import Recorder
from fxquant.utils.autocast import outside_autocast
from fxquant.utils.modules import copy_model, unwrap


@outside_autocast
def choose_bits(
    model: nn.Module,
    batches: Iterable[Any],
    backend: BackendType | Backend | str = BackendType.Academic,
    config: Mapping[str, Any] | None = None,
    *,
    bits: Sequence[int] = (4, 8),
    size_mib: float | None = None,
    bit_operations: float | None = None,
    method: str = "output",
    forward: Forward | None = None,
    progress: bool = True,
) -> dict[str, Any]:
    """``config`` with the widths from ``bits`` that give the float ``model`` the least error within the budgets.

    ``size_mib`` limits the quantized weights. ``bit_operations`` limits the sum of multiply-adds * weight bits *
    input bits, as a share of that at 8 bits; with it, a layer's input gets the width of its weights.
    """
    if not bits or (size_mib is None and bit_operations is None):
        raise ConfigError("Give the widths to choose from as bits=, and a budget: size_mib=, bit_operations= or both.")
    roles = "w" if bit_operations is None else "wa"
    for bit in bits:  # Raises if the backend cannot run a width.
        get_qconfig_by_platform(backend, {f"{role}_qscheme": {"bit": bit} for role in roles})
    prepared = prepare_by_platform(model, backend, config)
    with Recorder(prepared, copy_model(unwrap(model), share_parameters=True).eval(), forward) as recorder:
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
    return with_layers(get_config(prepared), dict(zip(costs, settings, strict=True)))


def cheapest(errors: np.ndarray, budgets: Mapping[str, tuple[np.ndarray, float]]) -> list[int]:
    """One column for each row of ``errors``, with the least sum such that each table of costs stays in its budget."""
    rows, columns = errors.shape
    constraints = [scipy.optimize.LinearConstraint(scipy.sparse.kron(scipy.sparse.eye(rows), np.ones(columns)), 1, 1)]
    for name, (costs, budget) in budgets.items():
        if not budget >= (least := costs.min(1).sum()) * (1 - 1e-9):
            raise ConfigError(f"{name}={budget} cannot be met: the narrowest widths take {least:.4g}. Raise it.")
        # In large units, so that the solver's tolerances are far below one layer's cost.
        constraints.append(scipy.optimize.LinearConstraint(costs.ravel() * 1e6 / budget, ub=1e6 + 1e-3))
    objective = errors.ravel() * 1e6 / (np.abs(errors).max() or 1)
    bounds = scipy.optimize.Bounds(0, 1)
    solution = scipy.optimize.milp(objective, constraints=constraints, integrality=np.ones(errors.size), bounds=bounds)
    if solution.x is None:
        raise ConfigError(f"No choice of widths was found ({solution.message}). Raise the budgets.")
    return solution.x.reshape(rows, columns).argmax(1).tolist()


def with_layers(config: Mapping[str, Any], settings: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
    """A config in which ``settings`` have the last word on the layers that they name."""
    layers = dict(config.get("layers", {}))
    for name in sorted(settings, key=lambda name: name.count(".") + bool(name)):  # A module covers its children.
        merged = dict(layers.pop(glob.escape(name), {}))
        for key, value in settings[name].items():
            merged[key] = {**merged.get(key, {}), **value} if isinstance(value, Mapping) else value
        layers[glob.escape(name)] = merged
    return {**config, "layers": layers} if layers else dict(config)
