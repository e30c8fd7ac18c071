"""Writing what an analysis has chosen for single layers into a config."""

import glob
from collections.abc import Mapping
from typing import Any

LayerSettings = Mapping[str, Mapping[str, object]]  # Entries for a config's ``layers``, by the names of operations.


def with_layers(config: Mapping[str, Any], settings: LayerSettings) -> dict[str, Any]:
    """Return a config in which ``settings`` have the last word on the layers that they name."""
    layers = dict(config.get("layers", {}))
    for name in sorted(settings, key=lambda name: name.count(".") + bool(name)):  # A module covers its children.
        merged = dict(layers.pop(glob.escape(name), {}))
        for key, value in settings[name].items():
            merged[key] = {**merged.get(key, {}), **value} if isinstance(value, Mapping) else value
        layers[glob.escape(name)] = merged
    return {**config, "layers": layers} if layers else dict(config)
