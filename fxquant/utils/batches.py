"""Calling a model on a batch as users' data loaders give it."""

import difflib
import inspect
import re
from collections.abc import Callable, Mapping, Sequence, Set
from typing import Any, NamedTuple, TypeGuard

from torch import Tensor, nn

from fxquant.errors import CalibrationError
from fxquant.utils.modules import device_of, unwrap
from fxquant.utils.trees import to_device

Arguments = tuple[tuple[Any, ...], dict[str, Any]]
# Any of these marks a dict as an image's target. Boxes alone could be a prompt.
_TARGET_KEYS = ({"boxes", "labels"}, {"pixel_labels"}, {"window"})


class Labelled(NamedTuple):
    """A batch that is known to be the model's one input and its label, whatever else ``forward`` could take."""

    input: object
    label: object


def arguments(forward: Callable[..., object], batch: object, labelled: bool = True) -> Arguments:
    """Return the positional and keyword arguments of ``forward`` for one batch.

    A dict gives keyword arguments if its keys name them, and is otherwise itself the argument. A tuple or list gives
    positional arguments. If ``labelled``, the items after the required ones are dropped where they can only be
    targets, passed where they can only be inputs, and otherwise refused.
    """
    parameters = list(inspect.signature(forward).parameters.values())
    named = [each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
    required = [each.name for each in named if each.default is each.empty]
    if isinstance(batch, Labelled):
        return (batch.input,), {}
    if isinstance(batch, Mapping):
        names = {each.name for each in named}
        takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters)
        if not set(required) <= batch.keys() or (not takes_any and names.isdisjoint(batch)):
            return (batch,), {}
        if not takes_any:
            _refuse_misspelt(batch.keys() - names, names - batch.keys())
        return (), {key: value for key, value in batch.items() if takes_any or key in names}
    if not isinstance(batch, tuple | list):
        return (batch,), {}
    if not labelled:
        return tuple(batch), {}
    if len(batch) == 2 and isinstance(inputs := batch[0], Mapping | tuple):
        ends_in_label = isinstance(inputs, Mapping) if len(required) == 1 else not isinstance(batch[1], type(inputs))
        if ends_in_label:
            return arguments(forward, inputs, labelled=False)
    if len(batch) == 2 and len(required) <= 1 and _are_image_targets(batch[1]):
        return (batch[0],), {}
    if not named:  # forward(*inputs) takes them all, but for a trailing vector of class indices.
        return tuple(batch[:-1] if len(batch) > 1 and _is_label(batch[-1]) else batch), {}
    slots = [each for each in parameters if each.kind not in (each.KEYWORD_ONLY, each.VAR_KEYWORD)]
    count = max(1, len(required))
    while count < min(len(batch), len(slots)) and _is_input(batch, count, slots[count]):
        count += 1
    return tuple(batch[:count]), {}


def _refuse_misspelt(dropped: Set[object], unfilled: Set[str]) -> None:
    """Raise if a key that ``forward`` does not take looks like an optional argument that it was not given."""
    for key in sorted(each for each in dropped if isinstance(each, str) and not _names_target(each)):
        for name in sorted(unfilled):
            if name.endswith(f"_{key}") or key.endswith(f"_{name}") or difflib.get_close_matches(key, [name], 1, 0.85):
                raise CalibrationError(
                    f"The batch has the key {key!r}, which forward does not take, and lacks its argument {name!r}. "
                    f"Rename the key if it is that input, or else leave it out."
                )


def _is_input(batch: Sequence[object], index: int, parameter: inspect.Parameter) -> bool:
    """Return whether an item of a tuple is for an optional parameter, and not a target. Raise if it could be either."""
    item, name, default = batch[index], parameter.name.lower(), parameter.default
    is_switch = isinstance(default, bool | str) or re.match(r"(output|return|use)_", name)
    if _names_target(name) or (is_switch and not isinstance(item, bool | str)):
        return False
    if item is None or isinstance(item, bool) or (isinstance(item, str) and isinstance(default, str)):
        return True
    item, first = to_device(item, None), to_device(batch[0], None)
    if _is_label(item) and ("mask" in name or parameter.kind is parameter.VAR_POSITIONAL):
        return False
    if _is_text(item):
        return False
    if not _is_label(item) and labels_of(batch) is not None:
        return True  # The target comes after it.
    is_padding = isinstance(item, Tensor) and isinstance(first, Tensor) and item.shape == first.shape[:2]
    if "mask" in name and is_padding and bool(((item == 0) | (item == 1)).all()):
        return True
    raise CalibrationError(
        f"Item {index} of the batch could be a target, or the input {parameter.name!r} of forward. If it is a target, "
        "leave it out, as in (batch[0] for batch in batches). If it is an input, give each batch as a dict of "
        "forward's arguments. Or pass forward=, a function that runs the model on one batch."
    )


def _names_target(name: str) -> bool:
    return bool(re.fullmatch(r"(\w+_)?(label|target)s?", name.lower()))


def _is_text(value: object) -> bool:
    return isinstance(value, str) or (isinstance(value, list | tuple) and all(isinstance(x, str) for x in value))


def labels_of(batch: object) -> Tensor | None:
    """Return the class indices that end an (input, label) batch, if it has them."""
    last = to_device(batch[-1], None) if isinstance(batch, tuple | list) and len(batch) > 1 else None
    return last if _is_label(last) else None


def targets_of(batch: object) -> Sequence[Mapping[str, Any]] | None:
    """Return a dict for each image, if the batch ends in such a list or in masks of whole numbers."""
    last = batch[-1] if isinstance(batch, tuple | list) and len(batch) == 2 else None
    if _are_dicts(last):
        return last
    if not isinstance(masks := to_device(last, None), Tensor) or masks.dim() < 3 or masks.squeeze(1).dim() > 3:
        return None
    if masks.is_floating_point() and (masks % 1 != 0).any():
        return None
    return [{"pixel_labels": each} for each in masks.flatten(1, -2)]


def _are_image_targets(value: object) -> bool:
    return _are_dicts(value) and (
        all(each.keys() <= {"name"} for each in value)
        or any(keys <= each.keys() for keys in _TARGET_KEYS for each in value)
    )


def _are_dicts(value: object) -> TypeGuard[Sequence[Mapping[str, object]]]:
    return isinstance(value, list | tuple) and len(value) > 0 and all(isinstance(each, Mapping) for each in value)


def _is_label(value: object) -> bool:
    return isinstance(value, Tensor) and not value.is_floating_point() and value.dim() <= 1


def run_batch(model: nn.Module, batch: object, labelled: bool = True) -> Any:
    """Call ``model`` on a batch as a data loader gives it, and return its outputs."""
    return run_arguments(model, *arguments(unwrap(model).forward, batch, labelled))


def run_arguments(model: nn.Module, args: tuple[object, ...], kwargs: dict[str, object]) -> Any:
    """Call ``model`` with the arguments moved to its device, and return its outputs."""
    args, kwargs = to_device((args, kwargs), device_of(model))
    if args and isinstance(args[0], Tensor) and not args[0].numel():
        raise CalibrationError(f"A batch is empty: its input has the shape {list(args[0].shape)}. Leave it out.")
    return model(*args, **kwargs)
