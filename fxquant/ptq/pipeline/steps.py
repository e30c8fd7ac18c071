"""The interface of a PTQ step, and the loop that keeps a step only if it wins on held-out examples.

A step is a function of a calibrated model and a ``Context``. It leaves the model alone, and yields the changes that it
proposes, best first. They are applied and measured one by one until one wins. A change is undone by loading the state
dict from before it, so it may alter only what a state dict holds.
"""

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from torch import Tensor, nn

from fxquant.ptq.calibration import Forward
from fxquant.ptq.data.sample import Sample
from fxquant.ptq.inspection.layers import in_float, require_quantizing
from fxquant.ptq.pipeline.validation import UNMEASURABLE, Validation, improves
from fxquant.utils.logger import logger
from fxquant.utils.metrics import OutputErrors
from fxquant.utils.modules import copy_model, unwrap
from fxquant.utils.snapshots import snapshot


@dataclass(frozen=True)
class Context:
    """The data that a step may use."""

    sample: Sample  # All examples, the held-out ones too. They are for calibrating again.
    fitting: Sample | None  # The examples to fit to, or None if that would leave none to measure on.
    validation: Validation
    progress: bool


@dataclass(frozen=True)
class Candidate:
    """A change that a step proposes. ``apply`` makes it in place, and may raise ``Rejected`` to have it undone."""

    name: str
    apply: Callable[[], object]
    fits_weights: bool = False  # Whether it overwrites float weights or biases.


class Rejected(Exception):
    """A candidate has found its own result unfit."""


Step = Callable[[nn.Module, Context], Iterable[Candidate]]


def first_of(*steps: Step) -> Step:
    """Return a step that tries each of ``steps`` only if those before it have lost."""
    return lambda model, context: itertools.chain.from_iterable(step(model, context) for step in steps)


@dataclass(frozen=True)
class Outcome:
    """A quantized model, its errors on the held-out examples, and how it came about."""

    model: nn.Module
    errors: OutputErrors
    steps: Mapping[str, bool] = field(default_factory=dict)  # Whether each candidate that was tried was kept.
    unfitted_state: Mapping[str, Tensor] | None = None  # The state dict from before any weights were fitted.
    settings: Mapping[str, Mapping[str, object]] = field(default_factory=dict)  # Additions to the config's ``layers``.
    warnings: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()

    def unfitted_model(self) -> nn.Module:
        """Return the model with its float weights. Fitted ones lie on their grids, and seem to cause no error."""
        if self.unfitted_state is None:
            return self.model
        model = copy_model(self.model)
        model.load_state_dict(self.unfitted_state)
        return model


def run_steps(start: Outcome, steps: Sequence[Step], context: Context, floor: OutputErrors) -> Outcome:
    """Run ``steps`` on the model of ``start``, in place. None may take an output below its level in ``floor``."""
    model, errors, unfitted = start.model, start.errors, None
    kept: dict[str, bool] = {}
    for step in steps if errors.by_output else ():
        for candidate in step(model, context):
            state, kept[candidate.name] = snapshot(model.state_dict()), False
            if candidate.fits_weights and unfitted is None:
                unfitted = state
            try:
                candidate.apply()
                after = context.validation.measure(model)
                if improves(after, errors, floor):
                    errors, kept[candidate.name] = after, True
                    break
            except Rejected:
                pass
            finally:
                if not kept[candidate.name]:
                    model.load_state_dict(state)
    return replace(start, errors=errors, steps=kept, unfitted_state=unfitted)


def run_alone(
    step: Step, model: nn.Module, batches: Iterable[object] | Sample, forward: Forward | None, progress: bool
) -> bool:
    """Run one step, measured against the model itself with rounding off, and return whether it was kept."""
    model = require_quantizing(unwrap(model))
    sample = Sample.of(model, batches, forward)
    fitting, held_out = sample.hold_out()
    if not held_out:
        logger.warning("The data is one call that cannot be split, so the step is measured on what it was fitted to.")
    with in_float(model):
        validation = Validation(model, held_out or fitting.batches)
    before = validation.measure(model)
    if not before.by_output:
        logger.warning("The model is left as it was: %s. %s", before, UNMEASURABLE)
        return False
    outcome = run_steps(Outcome(model, before), [step], Context(sample, fitting, validation, progress), before)
    if not any(outcome.steps.values()):
        logger.info("The step lost on held-out examples and was undone. The model stays at %s.", before)
    return any(outcome.steps.values())
