"""Activation quantizers that calibration did not reach, such as those of a branch that no batch took.

In training such a quantizer takes its range from its first batch. In evaluation no input may decide the results of
all later ones: each is rounded by its own range, with a warning, and a model whose ranges were loaded raises.
"""

from dataclasses import dataclass

from torch import Tensor, nn

from fxquant.errors import CheckpointError
from fxquant.fake_quantize import FakeQuantize
from fxquant.nn.ranges import quantizers
from fxquant.nn.switches import Switch, SwitchKeeper
from fxquant.utils.logger import logger
from fxquant.utils.modules import join

_REMEDY = "Call fxquant.calibrate(model, batches) with data, or a forward=, that takes this path."


class MakesQuantizers(SwitchKeeper):
    """A module that makes quantizers later, and so has to know where the model's ranges came from."""

    loaded: bool | None = None  # None until the model has ranges.


@dataclass
class _WithoutRange:
    """Stands in for the forward of one quantizer in evaluation, until it has a range."""

    name: str
    loaded: bool
    warned: bool = False

    def __call__(self, quantizer: FakeQuantize, x: Tensor) -> Tensor:
        if self.loaded:
            raise CheckpointError(f"The loaded state has no range for {self.name!r}, as no data reached it. {_REMEDY}")
        if not self.warned:
            self.warned = True
            logger.warning("%r is not calibrated, so each input is rounded by its own range. %s", self.name, _REMEDY)
        quantizer.without_range = None
        try:
            return FakeQuantize.forward(quantizer, x)
        finally:
            quantizer.without_range, quantizer.observations = self, 0
            quantizer.activation_post_process.reset()


def mark_uncalibrated(model: nn.Module, loaded: bool, prefix: str = "") -> None:
    """Note that the ranges of ``model`` are final, and whether they were ``loaded`` or calibrated just now.

    A calibrated model that loads one of its own earlier states still counts as calibrated, and not as loaded.
    """
    for name, module in model.named_modules():
        if isinstance(module, MakesQuantizers) and not (loaded and module.loaded is not None):
            module.loaded = loaded
        elif isinstance(module, FakeQuantize) and not module.for_weight and not (loaded and module.without_range):
            module.without_range = None if module.calibrated else _WithoutRange(join(prefix, name), loaded)


def after_loading(model: nn.Module, outcome: object) -> None:
    """After ``load_state_dict``, have the quantizers that are yet to be made start as the loaded ones are."""
    found = list(quantizers(model).values())
    deciding = [each for each in found if not each.for_weight] or found
    if any(each.calibrated for each in found) and not any(each.observing for each in deciding):
        switch = Switch(quantize="" if any(each.quantizing for each in found) else None)
        for module in model.modules():
            if isinstance(module, SwitchKeeper) and module.switch.observe == "":
                module.switch = switch
        mark_uncalibrated(model, loaded=True)
