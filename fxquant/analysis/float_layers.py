"""The search for the fewest layers to leave in float that meet a goal for a metric."""

from collections.abc import Callable, Sequence

from fxquant.errors import CalibrationError
from fxquant.ptq.pipeline.steps import Outcome
from fxquant.utils.logger import logger

_MOST_TO_PRUNE = 8  # Trying each layer back in integers takes one more build.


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
