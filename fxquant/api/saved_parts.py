"""Saves and restores a part of a prepared model, such as the encoder under a head, as a prepared model of its own.

Its metadata is that of ``api/checkpoint.py``, in the part's own names, with these keys besides:

    modules   the names of its float modules
    schemes   the scheme of each quantizer, as text
    prefix    its path in the model that was prepared, which the names of call sites hold
"""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor, nn

from fxquant.api.checkpoint import metadata_of, metadata_with, restore
from fxquant.api.saved_attributes import first_few
from fxquant.custom_quantizer.call_sites import Sites
from fxquant.custom_quantizer.plan import Plan
from fxquant.custom_quantizer.preparation import Preparation, is_prepared, preparation_of
from fxquant.custom_quantizer.replanning.whole_model import config_of_part
from fxquant.custom_quantizer.rules import Rules, is_under
from fxquant.errors import CheckpointError
from fxquant.nn import QuantizedLayer
from fxquant.nn.batch_norm import FrozenBatchNorm
from fxquant.nn.parts import outer_links
from fxquant.nn.ranges import quantizers
from fxquant.utils.modules import join

_NEW = "the checkpoint does not have it"


def metadata_of_part(model: nn.Module, path: str = "") -> dict[str, Any] | None:
    """Return the metadata of a module in ``model``, or None if some of its quantizers belong to a module outside it.

    ``model`` is a prepared model, or a part of one.
    """
    part = model.get_submodule(path)
    found = (preparation_of(model), "") if is_prepared(model) else _preparation_around(model)
    if found is None or outer_links(part):
        return None
    preparation, prefix = dataclasses.replace(found[0], accuracy=None), join(found[1], path)
    config = config_of_part(preparation.rules, prefix).as_dict()
    return metadata_with(part, preparation) | {
        "config": config | ({"batch_norm": "merged"} if preparation.merged_bn else {}),
        "added": _inside(metadata_of(model)["added"], path) if is_prepared(model) else [],
        "modules": _inside(preparation.rules.paths, prefix),
        "schemes": _schemes(part),
        "prefix": prefix,
    }


def _preparation_around(part: nn.Module) -> tuple[Preparation, str] | None:
    """Return how the model around ``part`` was prepared, and the part's path in it, as its layers tell."""
    layers = {path: each for path, each in part.named_modules() if isinstance(each, QuantizedLayer)}
    rules: list[Rules] = [each.rules for each in part.modules() if isinstance(each, Sites)]
    rules += [live.plan_again.rules for each in part.modules() if (live := vars(each).get("_live"))]
    prefixes = {layer.owner.removesuffix(path).removesuffix(".") for path, layer in layers.items()}
    if len(prefixes) != 1 or not rules:
        return None
    frozen = any(isinstance(each, FrozenBatchNorm) for each in part.modules())
    merged = any(layer.merged for layer in layers.values())
    return Preparation(rules[0], Plan(rules[0].backend.name, (), (), ()), frozen, (), merged), prefixes.pop()


def restore_part(module: nn.Module, metadata: Mapping[str, Any], state: Mapping[str, Tensor], source: str) -> None:
    """Prepare a float module in place, and load ``state``, whose keys start below the part.

    The module may lack some of the part's children, and have others. Those keep their weights, and stay in float.
    """
    saved, own = {*metadata["modules"], *metadata["added"]}, dict(module.named_modules(remove_duplicate=False))
    gone = _outermost(saved - own.keys())
    new = _outermost(path for path in own if path not in saved and not _is_in(path, metadata["added"]))
    old, config = f"@{metadata['prefix'].replace('.', '-')}-", metadata["config"]
    state = {key.replace(old, "@"): x for key, x in state.items() if not _is_in(key, gone)}
    state |= {key: x for key, x in module.state_dict().items() if _is_in(key, new)}
    layers = {name: entry for name, entry in config["layers"].items() if not _is_in(name, gone)}
    flags = {
        key: [name for name in value if not _is_in(name, gone)] if key.endswith("_module_name") else value
        for key, value in config["extra_quantizer_dict"].items()
    }
    config = config | {"layers": layers | {path: {"exclude": _NEW} for path in new}, "extra_quantizer_dict": flags}
    roles = {name: each for name, each in metadata["roles"].items() if not _is_in(name, gone)}
    restore(module, {**metadata, "config": config, "roles": roles}, state, source)
    # Some backends give a model's first and last layers more bits, and a part has other such layers.
    if changed := [name for name, text in _schemes(module).items() if metadata["schemes"].get(name, text) != text]:
        raise CheckpointError(
            f"By itself, this part of {source} would have other schemes for {first_few(changed)}. "
            "Save and open the whole model, with the class that it was quantized with."
        )


def _schemes(model: nn.Module) -> dict[str, str]:
    return {name: str(each.scheme) for name, each in quantizers(model).items()}


def _inside(paths: Iterable[str], prefix: str) -> list[str]:
    return [path.removeprefix(prefix).removeprefix(".") for path in paths if is_under(path, prefix)]


def _is_in(name: str, modules: Iterable[str]) -> bool:
    return any(is_under(name, each) for each in modules)


def _outermost(paths: Iterable[str]) -> list[str]:
    found = set(paths)
    return sorted(path for path in found if path.rpartition(".")[0] not in found)
