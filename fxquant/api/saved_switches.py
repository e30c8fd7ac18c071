"""What a pickle keeps of a model's quantizers beyond their state dict, so that work goes on where it stopped.

It adds these keys to a checkpoint's metadata, each a dict by the path of a module:

    switches      how the quantizers that are yet to be made will start: [observe, quantize, deferred]
    uncalibrated  for each quantizer without a range, whether the other ranges were loaded, or null if none is final
    settings      the plain attributes that preparing and loading would set otherwise
"""

import dataclasses
from collections.abc import Mapping
from typing import Any

from torch import nn

from fxquant.custom_quantizer.uncalibrated import mark_uncalibrated
from fxquant.fake_quantize import FakeQuantize
from fxquant.graph.region import LITERALS
from fxquant.nn.ranges import quantizers
from fxquant.nn.switches import Switch, SwitchKeeper
from fxquant.observer.base import KeepsPrecision
from fxquant.utils.modules import plain_attributes


def switches_of(model: nn.Module, restored: nn.Module) -> dict[str, object]:
    """Return the keys for ``model``. ``restored`` is what loading its checkpoint gives."""
    switches, settings = {}, {}
    for path, module in model.named_modules():
        if isinstance(module, SwitchKeeper):
            switches[path] = dataclasses.astuple(module.switch)
        if isinstance(module, KeepsPrecision | SwitchKeeper):
            other = restored.get_submodule(path)
            names = (plain_attributes(module) | plain_attributes(other)).keys() - {"without_range"}
            values = {name: x for name in sorted(names) if type(x := getattr(module, name, ...)) in LITERALS}
            settings[path] = {name: x for name, x in values.items() if x != getattr(other, name, ...)}
    waiting = {path: x.without_range for path, x in quantizers(model).items() if not (x.calibrated or x.for_weight)}
    return {
        "switches": switches,
        "uncalibrated": {path: getattr(stand_in, "loaded", None) for path, stand_in in waiting.items()},
        "settings": {path: values for path, values in settings.items() if values},
    }


def apply_switches(model: nn.Module, metadata: Mapping[str, Any]) -> None:
    """Set what ``switches_of`` has noted, on the modules that still have those names."""
    for path, module in model.named_modules():
        vars(module).update(metadata.get("settings", {}).get(path, {}))
        if isinstance(module, SwitchKeeper) and path in metadata.get("switches", ()):
            module.switch = Switch(*metadata["switches"][path])
        if isinstance(module, FakeQuantize) and path in metadata.get("uncalibrated", ()):
            module.without_range = None
            if (loaded := metadata["uncalibrated"][path]) is not None:
                mark_uncalibrated(module, loaded, path)
