"""The search for the fewest layers to leave in float that meet a goal for a metric."""

import statistics
from collections.abc import Callable, Sequence
from dataclasses import replace

from torch import nn

from fxquant.analysis.sensitivity import sensitivity
from fxquant.api.accuracy import Outcome
from fxquant.api.ptq_job import Job, Step
from fxquant.errors import CalibrationError
from fxquant.utils.logger import logger
from fxquant.utils.modules import copy_model, evaluating

_MOST_TO_PRUNE = 8  # Trying each layer back in integers takes one more build.


def rank_layers(job: Job, ranged: Outcome) -> list[str]:
    """Return the layers, most harmful first. Fitted weights would seem to cost nothing, so ``ranged`` has none yet."""
    costs = sensitivity(ranged.model, job.fitting, progress=job.progress)
    return job.ranks.first(sorted(costs, key=lambda name: -costs[name].errors[None]))


def within_drop(
    job: Job,
    outcome: Outcome,
    ranking: Sequence[str],
    steps: Sequence[Step],
    evaluate: Callable[[nn.Module], float],
    max_drop: float,
) -> Outcome:
    """Return the outcome with the fewest further layers in float whose metric is within ``max_drop`` of float."""

    def score(model: nn.Module) -> float:
        with evaluating(own := copy_model(model)):  # The metric's calls may leave state behind.
            return statistics.fmean(job.ranks.gather(float(evaluate(own))))

    def build(names: Sequence[str]) -> Outcome:
        excluded = {name: {"exclude": "the metric falls by more than max_drop otherwise"} for name in names}
        return replace(job.build({**outcome.settings, **excluded}, steps), notes=outcome.notes) if names else outcome

    ranking = [name for name in ranking if "exclude" not in outcome.settings.get(name, ())]
    return fewest_float_layers(ranking, build, lambda each: score(each.model), score(job.model) - max_drop)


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
