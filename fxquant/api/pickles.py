"""The pickle of a prepared model: the float model and what a checkpoint holds, which later releases open.

    fxquant.unpickle_model(float model, metadata, state dict)

The metadata is the JSON of ``api/checkpoint.py``, with the further keys of ``api/saved_switches.py``. All tensors go
into the pickle as the objects that they are, so an optimizer beside the model still has the model's parameters.

Each pickle is tried before it is written. A model that preparing again would not give back is pickled with fxquant's
internals instead, as is one on its way to a new process.
"""

import dataclasses
import json
import multiprocessing.context
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from fxquant.api.checkpoint import check_format, metadata_of, restore
from fxquant.api.saved_switches import apply_switches, switches_of
from fxquant.custom_quantizer.backends import BackendType, get_backend
from fxquant.custom_quantizer.factory import register_fake_quantizer, register_observer
from fxquant.custom_quantizer.preparation import is_prepared, preparation_of
from fxquant.custom_quantizer.replanning.whole_model import make_float
from fxquant.errors import CheckpointError
from fxquant.fake_quantize import FakeQuantize
from fxquant.graph.sync.install import live_regions
from fxquant.observer import Observer
from fxquant.observer.base import KeepsPrecision
from fxquant.utils.hugging_face import unmarked
from fxquant.utils.logger import logger
from fxquant.utils.modules import CALL_HOOKS, copy_model, has_hooks, join, plain_attributes, unwrap, user_class
from fxquant.utils.random_state import random_state_kept
from fxquant.utils.trees import holds

_WITH_INTERNALS = "_fxquant_pickles_internals"  # It marks a copy that was made to be pickled as it is.


class _NotRestorable(Exception):
    """Raised with the reason why a model cannot be pickled as a checkpoint."""


def to_float(model: nn.Module) -> nn.Module:
    """Return a copy of a prepared model that has its present weights, and nothing of fxquant's."""
    preparation_of(model)
    return unmarked(make_float(copy_model(unwrap(model))))


def unpickle_model(float_model: nn.Module, metadata: str, state: Mapping[str, Tensor], *classes: type) -> nn.Module:
    """Return the prepared model that a pickle describes. ``pickle`` and ``torch.load`` call this function.

    ``float_model`` is prepared in place. ``classes`` are the user's own observers and fake quantizers.
    """
    saved = json.loads(metadata)
    check_format(saved["format"], "The pickle")
    tensors = [each for each in state.values() if isinstance(each, Tensor)]
    if any(each.is_meta for each in tensors):
        raise CheckpointError("A prepared model needs the values of its ranges. Load it to the CPU, and not to 'meta'.")
    for cls in classes:
        (register_observer if issubclass(cls, Observer) else register_fake_quantizer)(cls)
    with random_state_kept(), torch.inference_mode(any(each.is_inference() for each in tensors)):
        model = restore(float_model, saved, dict(state), "The pickle")
        _adopt_tensors(model, state)
    apply_switches(model, saved)
    return model


unpickle_model.__module__ = "fxquant"  # The name in every pickle, which must outlast this file.


def _adopt_tensors(model: nn.Module, state: Mapping[str, Tensor]) -> None:
    """Give the quantizers the very tensors of ``state``, which an optimizer or another process may hold too."""
    for path, module in model.named_modules():
        for held in (module._parameters, module._buffers) if isinstance(module, KeepsPrecision) else ():
            for name, own in held.items():
                if own is not None and type(saved := state.get(join(path, name))) is type(own):
                    assert saved is not None
                    held[name] = own.requires_grad_(saved.requires_grad) if saved.is_inference() else saved  # type: ignore[assignment]


def reduced(module: nn.Module) -> tuple[object, ...] | None:
    """Return how to pickle a prepared model or a part of its graph, or None if it is to be pickled as it is."""
    root = module if is_prepared(module) else vars(module)["_link"].live.root
    if not is_prepared(root) or _WITH_INTERNALS in vars(root) or multiprocessing.context.get_spawning_popen():
        return None
    if module is not root:  # It needs the whole model, which the same pickle may hold anyway.
        path = next((path for path, each in root.named_modules() if each is module), None)
        return None if path is None else (nn.Module.get_submodule, (root, path))
    preparation_of(root)  # This plans what has changed.
    twin = copy_model(root, replacing=_kept_objects(root))
    try:
        return unpickle_model, _arguments(root, make_float(twin))
    except _NotRestorable as reason:
        logger.warning(f"Only this release of fxquant will open the pickle of this model, since {reason}.")
    twin = copy_model(root, replacing=_kept_objects(root))
    vars(twin)[_WITH_INTERNALS] = True
    return _unmarked, (twin,)


def _unmarked(model: nn.Module) -> nn.Module:
    del vars(model)[_WITH_INTERNALS]
    return model


def _kept_objects(model: nn.Module) -> dict[int, object]:
    """Return by id what a copy for a pickle shares with the model: its tensors, and values that lead to no module."""
    values = (value for module in model.modules() for value in plain_attributes(module).values())
    kept = [value for value in values if not _is_internal(value) and not holds(value, (nn.Module, RemovableHandle))]
    return {id(each): each for each in (*model.parameters(), *model.buffers(), *kept)}


def _arguments(model: nn.Module, float_model: nn.Module) -> tuple[object, ...]:
    """Return the arguments of ``unpickle_model``, after trying them on a copy."""
    preparation = preparation_of(model)
    backend = preparation.rules.backend
    if preparation.custom_code:
        raise _NotRestorable(f"it was prepared with {' and '.join(preparation.custom_code)}")
    is_built_in = backend.name in {each.value for each in BackendType}
    defaults = {"weight": backend.weight, "activation": backend.activation, "folds": backend.folds}
    if not is_built_in or dataclasses.replace(get_backend(backend.name), **defaults) != backend:  # type: ignore[arg-type]
        raise _NotRestorable("it has a backend of its own")
    for path in _internals(float_model):
        raise _NotRestorable(f"{path or 'the model'!r} has no form without fxquant")
    own = (user_class(each) for each in model.modules() if isinstance(each, FakeQuantize | Observer))
    classes = [cls for cls in dict.fromkeys(own) if not _is_internal(cls)]
    state = dict(model.state_dict(keep_vars=True))
    aliases = {id(x): _alias(x) for x in (*model.parameters(), *model.buffers())}
    try:
        metadata = metadata_of(model)
        trial = copy_model(float_model, replacing=aliases)
        unpickle_model(trial, json.dumps(metadata), {key: aliases.get(id(x), x) for key, x in state.items()}, *classes)
    except Exception as error:  # Preparing runs the user's code, which may raise anything.
        raise _NotRestorable(f"preparing it again fails ({error})") from error
    for path in _differences(model, trial):
        raise _NotRestorable(f"preparing it again would change {path or 'the model'!r}")
    return float_model, json.dumps(metadata | switches_of(model, trial)), state, *classes


def _alias(x: Tensor) -> Tensor:
    """Return another tensor in the same memory, whose use does not disturb a backward pass that is waiting."""
    with torch.inference_mode(x.is_inference()):
        return nn.Parameter(x.data, x.requires_grad) if type(x) is nn.Parameter else x.data


def _is_internal(value: object) -> bool:
    cls = value if isinstance(value, type) else type(getattr(value, "__self__", value))
    # The classes of an integration stand for those of a framework, and keep their names.
    return cls.__module__.startswith("fxquant.") and not cls.__module__.startswith("fxquant.integrations.")


def _internals(float_model: nn.Module) -> Iterator[str]:
    """Yield the modules that still have a class, an attribute or a hook of fxquant's."""
    for path, module in float_model.named_modules():
        hooks = (hook for kind in CALL_HOOKS for hook in getattr(module, kind).values())
        if any(map(_is_internal, (module, *plain_attributes(module).values(), *hooks))):
            yield path


def _differences(model: nn.Module, restored: nn.Module) -> Iterator[str]:
    """Yield the names of the modules and tensors that are not alike in both models."""
    ours, theirs = map(_layout, (model, restored))
    yield from (name for name in ours | theirs if ours.get(name) != theirs.get(name))
    # The saved state of an optimizer counts on the order.
    first, second = ([name for name, _ in each.named_parameters()] for each in (model, restored))
    yield from (name for name, other in zip(first, second, strict=False) if name != other)


def _layout(model: nn.Module) -> dict[str, object]:
    """Return by name all that decides what a model computes, but for the values of its tensors and plain attributes."""
    graphs = {path: (str(live.program.graph), live.changed) for path, live in live_regions(model)}
    found: dict[str, object] = {name: x.shape for name, x in model.named_parameters()}
    for path, module in model.named_modules():
        classes = [cls.__qualname__ for cls in type(module).__mro__]
        is_quantizer = isinstance(module, KeepsPrecision)
        settings = (has_hooks(module), "forward" in vars(module), vars(module).get("scheme")) if is_quantizer else None
        found[path] = classes, graphs.get(path), settings
    return found
