"""A bit width for each layer, under budgets: a multiple-choice knapsack, solved exactly as an integer programme."""

from collections.abc import Mapping

import numpy as np
import scipy.optimize
import scipy.sparse

from fxquant.errors import ConfigError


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
