"""The switches that turn observers and fake quantization on and off. All work in place."""

from dataclasses import dataclass

from torch import nn

from fxquant.errors import ConfigError
from fxquant.fake_quantize import FakeQuantize
from fxquant.nn.parts import outer_links
from fxquant.nn.ranges import check_finite, quantizers, synchronize
from fxquant.observer import RangeObserver
from fxquant.utils.replicas import Replicable

_WEIGHTS, _ACTIVATIONS = "weight_fake_quant", "act_fake_quant"


@dataclass(frozen=True)
class Switch:
    """Turns on the observers, and the quantizers, whose names contain the given text; None turns all off."""

    observe: str | None = None
    quantize: str | None = None
    deferred: bool = False

    def apply(self, model: nn.Module, prefix: str = "") -> None:
        for name, module in model.named_modules(prefix=prefix):
            if isinstance(module, FakeQuantize):
                module.enable_observer(self.observe is not None and self.observe in name)
                module.enable_fake_quant(self.quantize is not None and self.quantize in name)
                module.deferred = self.deferred
            elif isinstance(module, RangeObserver):
                as_quantizer = name.replace("_post_act_range", "_post_act_fake_quantizer")
                module.observing = self.observe is not None and self.observe in as_quantizer
            elif isinstance(module, SwitchKeeper):
                module.switch = self


class SwitchKeeper(Replicable):
    """A module that makes quantizers later, and starts them in the state last asked for."""

    switch = Switch(observe="", quantize="")


def _is_calibrating(model: nn.Module) -> bool:
    """Return whether observers are at work. A rank that has had no data yet must answer as the others do."""
    for module in model.modules():
        if isinstance(module, FakeQuantize):
            if module.observing and (module.calibrated or not (module.quantizing or module.bypassed)):
                return True
        elif isinstance(module, SwitchKeeper) and module.switch.observe is not None and module.switch.quantize is None:
            return True
    return False


def _switch(model: nn.Module, switch: Switch) -> None:
    outer = {name: each for link in outer_links(model) for name, each in link.quantizers().items()}
    found = quantizers(model) | outer
    if not found and not any(isinstance(module, SwitchKeeper) for module in model.modules()):
        raise ConfigError("The model has no quantizers. Pass the model that prepare_by_platform returned.")
    for text in {switch.observe, switch.quantize} - {None, "", _WEIGHTS, _ACTIVATIONS, "fake_quant"}:
        if not any(text in name for name in found):
            raise ConfigError(f"{text!r} is in no quantizer's name. Use {_ACTIVATIONS!r} or {_WEIGHTS!r}.")
    if switch.quantize is not None and _is_calibrating(model):
        synchronize(model)  # Calibration by hand ends here.
        check_finite(quantizers(model), skipping=True)  # Synchronizing may have added some.
    for name, module in {"": model, **outer}.items():
        switch.apply(module, name)


def enable_calibration(model: nn.Module) -> None:
    """Turn observers on and quantization off."""
    _switch(model, Switch(observe=""))


def enable_calibration_woquantization(model: nn.Module, quantizer_type: str = "fake_quant") -> None:
    """Turn on the observers whose quantizer has ``quantizer_type`` in its name, and turn all quantization off."""
    _switch(model, Switch(observe=quantizer_type))


def enable_calibration_quantization(model: nn.Module, quantizer_type: str = "fake_quant") -> None:
    """Turn observers and quantization on where ``quantizer_type`` is in the quantizer's name, and off elsewhere."""
    _switch(model, Switch(observe=quantizer_type, quantize=quantizer_type))


def enable_quantization(model: nn.Module, weight_cali_on: bool = False, act_cali_on: bool = False) -> None:
    """Turn quantization on, and observers off unless they are asked for."""
    observe = {(True, True): "", (True, False): _WEIGHTS, (False, True): _ACTIVATIONS}
    _switch(model, Switch(observe=observe.get((bool(weight_cali_on), bool(act_cali_on))), quantize=""))


def disable_all(model: nn.Module) -> None:
    """Turn observers and quantization off, so that the model computes in float."""
    _switch(model, Switch())


def enable_all(model: nn.Module) -> None:
    """Turn observers and quantization on, as they are straight after preparing."""
    _switch(model, Switch(observe="", quantize=""))
