"""Measures each step of PTQ on examples that it was not fitted to, and undoes the ones that lose."""

import statistics
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from torch import Tensor, nn

from fxquant.ptq.calibration import Forward
from fxquant.ptq.chunks import is_same_result
from fxquant.ptq.probes import in_float
from fxquant.ptq.sample import Chunk, Sample
from fxquant.utils.logger import logger
from fxquant.utils.metrics import OutputErrors
from fxquant.utils.modules import evaluating
from fxquant.utils.snapshots import size_of, snapshot
from fxquant.utils.trees import named_outputs

Candidates = Iterable[tuple[str, Callable[[], object]]]  # Named changes to a model. Each stands in for the one before.
UNMEASURABLE = "Pass forward=, a function that runs one batch and returns float tensors of a fixed shape."
_OUTPUT_BYTES = 256 << 20  # The most to keep of the float model's outputs.
_EXACT_DB = 80  # Differences above this are those of float arithmetic.
_GROUP_SLACK_DB = 0.5  # What a group of channels may lose, as long as it is not its output's worst.


class _InexactError(Exception):
    """A step that must leave the float result alone has changed it."""


class Validation:
    """Holds the outputs of the float ``reference`` on the held-out ``chunks``, and compares models with them."""

    def __init__(self, reference: nn.Module, chunks: Sequence[Chunk]) -> None:
        self.exact: list[tuple[Chunk, dict[str, Tensor]]] = []
        with evaluating(reference):
            for chunk in chunks:
                self.exact.append((chunk, snapshot(_judged(chunk(reference)))))
                if size_of([outputs for _, outputs in self.exact]) > _OUTPUT_BYTES:
                    break

    def measure(self, model: nn.Module, most_chunks: int | None = None) -> OutputErrors:
        """Return the errors of the outputs of ``model``."""
        errors = OutputErrors()
        with evaluating(model):
            for chunk, exact in self.exact[:most_chunks]:
                errors.add(exact, _judged(chunk(model)))
        return errors

    def require_float_result(self, model: nn.Module) -> None:
        """End the step that is being attempted, unless ``model`` without rounding gives what the reference does."""
        chunk, exact = self.exact[0]
        with evaluating(model), in_float(model):
            if not is_same_result([(exact, _judged(chunk(model)))]):
                raise _InexactError

    def attempt(
        self, model: nn.Module, step: Callable[[], object], before: OutputErrors, floor: OutputErrors
    ) -> OutputErrors | None:
        """Run ``step``, which changes ``model``, and return the new errors. If it fails ``improves``, undo it."""
        saved, after = snapshot(model.state_dict()), None
        try:
            step()
            if improves(errors := self.measure(model), before, floor):
                after = errors
        except _InexactError:
            pass
        finally:
            if after is None:
                model.load_state_dict(saved)
        return after


def _judged(result: object) -> dict[str, Tensor]:
    """Return the outputs by name. A loss beside other outputs is left out: the error of one number is mostly chance."""
    outputs = named_outputs(result)
    has_arrays = any(each.dim() and each.is_floating_point() for each in outputs.values())
    return {name: each for name, each in outputs.items() if each.dim() or not has_arrays}


def improves(after: OutputErrors, before: OutputErrors, floor: OutputErrors) -> bool:
    """Return whether the mean error has fallen, and no output has sunk below what it reaches in ``floor``.

    An output that was below that already only has to hold its level.
    """
    levels, earlier = after.by_group, before.by_group
    if not levels or levels.keys() != earlier.keys() or not after.uncompared.keys() <= before.uncompared.keys():
        return False
    for name, lowest in floor.by_group.items():
        if name in levels and len(levels[name]) == len(earlier[name]) == len(lowest):
            groups = zip(levels[name], earlier[name], lowest, strict=True)
            if min(levels[name]) < min(_EXACT_DB, *lowest, *earlier[name]):
                return False
            if any(now < min(_EXACT_DB, then, least - _GROUP_SLACK_DB) for now, then, least in groups):
                return False
    return mean_error(after) <= mean_error(before)


def mean_error(errors: OutputErrors) -> float:
    """Return the relative squared error, averaged over each output's groups and then over the outputs."""
    groups = errors.by_group.values()
    return statistics.fmean(statistics.fmean(10 ** (-level / 10) for level in levels) for levels in groups)


def apply_if_better(
    model: nn.Module, batches: Iterable[Any] | Sample, forward: Forward | None, step: Callable[[Sample], Candidates]
) -> bool:
    """Keep the first candidate that brings a prepared model nearer to its float result. Return whether one did."""
    sample, held = Sample.of(model, batches, forward).hold_out()
    if not held:
        logger.warning("The data is one call that cannot be split, so the step is measured on what it was fitted to.")
    with in_float(model):
        validation = Validation(model, held or sample.chunks)
    before = validation.measure(model)
    if not before.by_output:
        logger.warning("The model is left as it was: %s. %s", before, UNMEASURABLE)
        return False
    if any(validation.attempt(model, change, before, before) for _, change in step(sample)):
        return True
    logger.info("The step lost on held-out examples and was undone. The model stays at %s.", before)
    return False
