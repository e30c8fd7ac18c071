"""Lets Trainer take a prepared model that has never run.

Untraced code makes its quantizers in its first call. Trainer's optimizer is older than that, so it would not train
their scales, and its saved state would not fit the model that a checkpoint restores.
"""

import functools
from typing import Any

from transformers import Trainer

from fxquant.custom_quantizer.call_sites import Sites
from fxquant.nn.switches import Switch
from fxquant.utils.modules import evaluating
from fxquant.utils.random_state import random_state_kept


def wrap_create_optimizer() -> None:
    own = Trainer.create_optimizer

    @functools.wraps(own)
    def create_optimizer(self: Trainer, *args: Any, **kwargs: Any) -> Any:
        if self.optimizer is None and self.train_dataset is not None:
            _make_quantizers(self)
        return own(self, *args, **kwargs)

    Trainer.create_optimizer = create_optimizer  # type: ignore[method-assign]


def _make_quantizers(trainer: Any) -> None:
    """Run the first batch with all switches off, as ``example_inputs`` would have been."""
    model = trainer.model
    found = [each for each in model.modules() if isinstance(each, Sites)]
    if not found or any(each.sites() for each in found):
        return
    switch = found[0].switch
    Switch().apply(model)
    try:
        with evaluating(model), random_state_kept(model):
            trainer.compute_loss(model, trainer._prepare_inputs(next(iter(trainer.get_train_dataloader()))))
    finally:
        switch.apply(model)
