"""Measures a model against the float model on held-out examples, and decides whether a change has improved it."""

import statistics
from collections.abc import Sequence

from torch import Tensor, nn

from fxquant.ptq.data.batch import RecordedBatch, is_same_result
from fxquant.ptq.inspection.layers import in_float
from fxquant.utils.metrics import OutputErrors
from fxquant.utils.modules import evaluating
from fxquant.utils.snapshots import size_of, snapshot
from fxquant.utils.trees import named_outputs

UNMEASURABLE = "Pass forward=, a function that runs one batch and returns float tensors of a fixed shape."
_OUTPUT_BYTES = 256 << 20  # The most to keep of the float model's outputs.
_EXACT_DB = 80  # Above this, the differences are those of float arithmetic.
_GROUP_SLACK_DB = 0.5  # What a group of channels may lose, as long as it is not its output's worst.


class Validation:
    """Holds the outputs of the float ``reference`` on the held-out ``batches``, and compares models with them."""

    def __init__(self, reference: nn.Module, batches: Sequence[RecordedBatch]) -> None:
        self.exact: list[tuple[RecordedBatch, dict[str, Tensor]]] = []
        with evaluating(reference):
            for batch in batches:
                self.exact.append((batch, snapshot(_compared_outputs(reference, batch))))
                if size_of([outputs for _, outputs in self.exact]) > _OUTPUT_BYTES:
                    break

    def measure(self, model: nn.Module, most_batches: int | None = None) -> OutputErrors:
        """Return the errors of the outputs of ``model``."""
        errors = OutputErrors()
        with evaluating(model):
            for batch, exact in self.exact[:most_batches]:
                errors.add(exact, _compared_outputs(model, batch))
        return errors

    def is_exact_in_float(self, model: nn.Module) -> bool:
        """Return whether ``model``, with rounding off, gives what the reference does."""
        batch, exact = self.exact[0]
        with evaluating(model), in_float(model):
            return is_same_result([(exact, _compared_outputs(model, batch))])


def _compared_outputs(model: nn.Module, batch: RecordedBatch) -> dict[str, Tensor]:
    """Return the outputs by name. A loss beside other outputs is left out: the error of one number is mostly chance."""
    outputs = named_outputs(batch.replay(model))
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
