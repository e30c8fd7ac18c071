"""Choosing each layer's precision, and writing the choice into a config.

Widths under a budget are a multiple-choice knapsack, solved exactly. Float layers for a metric are found by bisection.
"""

import glob
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import scipy.optimize
import scipy.sparse

from fxquant.errors import CalibrationError, ConfigError
from fxquant.ptq.core.steps import Outcome
from fxquant.utils.logger import logger

_MOST_TO_PRUNE = 8  # Trying each layer back in integers takes one more build.
LayerSettings = Mapping[str, Mapping[str, object]]  # Entries for a config's ``layers``, by the names of operations.


def cheapest(errors: np.ndarray, budgets: Mapping[str, tuple[np.ndarray, float]]) -> list[int]:
    """Return a column for each row of ``errors``, with the least sum that keeps each table of costs in its budget."""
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


def fewest_float_layers(
    ranking: Sequence[str],
    build: Callable[[Sequence[str]], Outcome],
    score: Callable[[Outcome], float],
    goal: float,
) -> Outcome:
    """Return the outcome of ``build(float layers)`` that reaches ``goal`` with the fewest of them.

    It doubles and then bisects the number taken from the top of ``ranking``, and last drops any that is not needed.
    """
    kept: list[Outcome] = []  # The latest that passed, which is the best so far.
    scores = []

    def passes(names: Sequence[str]) -> bool:
        scores.append(score(outcome := build(names)))
        logger.info("With %d layers in float the metric is %.6g; the goal is %.6g.", len(names), scores[-1], goal)
        if scores[-1] >= goal:
            kept[:] = [outcome]
        return scores[-1] >= goal

    failing, passing = -1, 0
    while not passes(ranking[:passing]):
        if passing >= len(ranking) - 1:
            raise CalibrationError(
                f"No choice of float layers reaches {goal:.6g}; the best gave {max(scores):.6g}. "
                "Raise max_drop, and check that evaluate returns a metric for which higher is better."
            )
        failing, passing = passing, min(max(1, 2 * passing), len(ranking) - 1)
    while passing - failing > 1:
        middle = (failing + passing) // 2
        failing, passing = (failing, middle) if passes(ranking[:middle]) else (middle, passing)
    names = list(ranking[:passing])
    for name in reversed(names[:-1]) if passing <= _MOST_TO_PRUNE else ():
        if passes(fewer := [each for each in names if each != name]):
            names = fewer
    return kept[0]


def with_layers(config: Mapping[str, Any], settings: LayerSettings) -> dict[str, Any]:
    """Return a config in which ``settings`` have the last word on the layers that they name."""
    layers = dict(config.get("layers", {}))
    for name in sorted(settings, key=lambda name: name.count(".") + bool(name)):  # A module covers its children.
        merged = dict(layers.pop(glob.escape(name), {}))
        for key, value in settings[name].items():
            merged[key] = {**merged.get(key, {}), **value} if isinstance(value, Mapping) else value
        layers[glob.escape(name)] = merged
    return {**config, "layers": layers} if layers else dict(config)
