"""Saves a prepared model as one safetensors file: its state dict, and metadata by which to prepare it again.

The file's metadata holds, under "fxquant", JSON with these keys (format 3):

    format      3
    backend     the backend's name
    config      prepare_custom_config_dict, with classes and functions by name
    defaults    the backend's weight and activation settings, so that later changes to them alter nothing
    freeze_bn   as passed to prepare_by_platform
    code        the arguments that were code, and must be passed to ``load`` again
    training    the names of the modules in train mode
    aliases     for tensors that are tied, the name under which each is stored
    accuracy    what ``quantize`` measured, or null
    added       the modules that were put in after preparing
    roles       for each activation quantizer, the layers beside it, by which it is found under another name
    attributes  the plain attributes that the forwards read (``api/saved_attributes.py``)
    unhooked    the traced modules that had no hooks when the quantizers were placed
    packed      how tensors are stored that the file does not hold as they are (``api/packed_tensors.py``)

Under "fxquant_sha256" stands the checksum of that text and of all tensors (``utils/checksums.py``).

Format 2 has no "packed". Format 1 has no checksum and no key after "aliases", and other names for folded BNs and for
the quantizers of untraced code. Those are converted as the state dict is loaded (``custom_quantizer/migration/``).
"""

import dataclasses
import itertools
import json
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor, fx, nn

from fxquant.api.packed_tensors import unpacked
from fxquant.api.packing import pack
from fxquant.api.saved_attributes import attributes_of, first_few, warn_of_differences
from fxquant.config import QuantizerSettings
from fxquant.custom_quantizer.backends import get_backend
from fxquant.custom_quantizer.migration.format1 import restore_norm_modes, trace_as_saved
from fxquant.custom_quantizer.migration.narrow_convs import quantize_as_saved
from fxquant.custom_quantizer.migration.renamed_quantizers import Role, follow_roles, roles_of
from fxquant.custom_quantizer.preparation import Preparation, added_layers, preparation_of
from fxquant.errors import CheckpointError, ConfigError
from fxquant.graph.sync.install import live_regions
from fxquant.prepare_by_platform import prepare_for_checkpoint, working_copy
from fxquant.scheme import QuantizeScheme
from fxquant.utils.checksums import checksum
from fxquant.utils.files import staged
from fxquant.utils.modules import copy_model, join, unwrap

FORMAT = 3
_KEY, _CHECKSUM = "fxquant", "fxquant_sha256"
_SAME_MODEL = "Pass the same architecture. If its source or its library has changed since, go back, or calibrate anew."


def save(
    model: nn.Module, path: str | os.PathLike[str], *, packed: bool = False, example_inputs: object = None
) -> None:
    """Write the weights, ranges and config of a prepared model. A failure leaves an earlier file as it was.

    With ``packed``, the file has the codes of each rounded weight in place of its float values. That needs
    ``example_inputs``, one batch, whose run shows which weights the model reads in no other way.

    With FSDP every rank must call it, since the parameters are gathered.
    """
    metadata, model, path = metadata_of(model), unwrap(model), Path(path)
    tensors, header = contents(model, metadata, model.state_dict(keep_vars=True), packed, example_inputs)
    with staged(path.parent) as folder:
        (file := folder / path.name).touch()
        mode = file.stat().st_mode  # safetensors would make it unreadable for everyone else.
        try:
            safetensors.torch.save_file(tensors, file, header)
        except safetensors.SafetensorError as error:
            raise CheckpointError(
                f"Cannot write '{path}': {error}. Free some space, or choose another folder."
            ) from error
        file.chmod(mode)


def contents(
    model: nn.Module, metadata: Mapping[str, object], state: Mapping[str, object], packed: bool, example: object
) -> tuple[dict[str, Tensor], dict[str, str]]:
    """Return the tensors and the header of a checkpoint with the ``state`` of ``model``."""
    if packed != (example is not None):
        raise ConfigError("packed=True and example_inputs= go together: one batch shows how the weights are read.")
    tensors, aliases = _distinct_tensors(state)
    layout = {"aliases": aliases, "packed": pack(model, tensors, aliases, example) if packed else {}}
    try:
        text = json.dumps({**metadata, **layout})
    except TypeError as error:
        raise CheckpointError(f"The config cannot be saved: {error}. Use plain values in it.") from error
    return tensors, {_KEY: text, _CHECKSUM: checksum(tensors.items(), text)}


def metadata_of(model: nn.Module) -> dict[str, Any]:
    """Return all metadata but for how the tensors are stored."""
    return metadata_with(unwrap(model), preparation_of(model)) | {"added": _added_modules(unwrap(model))}


def metadata_with(model: nn.Module, preparation: Preparation) -> dict[str, Any]:
    """Return the metadata that a part of a prepared model has too."""
    backend = preparation.rules.backend
    return {
        "format": FORMAT,
        "backend": backend.name,
        "config": preparation.rules.config.as_dict() | ({"batch_norm": "merged"} if preparation.merged_bn else {}),
        "defaults": {role: dataclasses.asdict(getattr(backend, role)) for role in ("weight", "activation")},
        "freeze_bn": preparation.freeze_bn,
        "code": preparation.custom_code,
        "training": [name for name, module in model.named_modules() if module.training],
        "accuracy": preparation.accuracy and dict(preparation.accuracy),
        "roles": roles_of(model),
        "attributes": attributes_of(model),
        "unhooked": _unhooked_modules(model),
    }


def _distinct_tensors(state: Mapping[str, object]) -> tuple[dict[str, Tensor], dict[str, str]]:
    """Return a copy of a state dict on the CPU, and apart from it the further names of tied tensors."""
    tensors: dict[str, Tensor] = {}
    aliases: dict[str, str] = {}
    first_names: dict[object, str] = {}
    for name, value in state.items():
        if not isinstance(value, Tensor):
            raise CheckpointError(
                f"The state {name!r} is not a tensor. Save this model's state_dict() with torch.save."
            )
        if (first := first_names.setdefault(_identity(value), name)) != name:
            aliases[name] = first
        else:
            whole = value.full_tensor() if hasattr(value, "full_tensor") else value
            tensors[name] = whole.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
    return tensors, aliases


def _identity(x: Tensor) -> object:
    """Return what is equal for tied tensors, also once a state dict has detached them."""
    is_plain = type(x) in (Tensor, nn.Parameter) and x.layout is torch.strided and x.numel() and not x.is_meta
    return (x.device, x.data_ptr(), x.dtype, x.shape, x.stride()) if is_plain else id(x)


def _added_modules(model: nn.Module) -> list[str]:
    """Return the largest modules that hold an added layer and nothing that was prepared."""

    def is_new(path: str) -> bool:
        return not any(hasattr(type(each), "float_class") for each in model.get_submodule(path).modules())

    paths = (itertools.accumulate(layer.split("."), join) for layer in added_layers(model))
    return sorted({next(filter(is_new, ancestors)) for ancestors in paths})


def _unhooked_modules(model: nn.Module) -> list[str]:
    found = {module for _, live in live_regions(model) for module in live.inlined}
    return [name for name, module in model.named_modules() if module in found]


def load(
    float_model: nn.Module,
    path: str | os.PathLike[str],
    *,
    extra_passes: Sequence[Callable[[fx.GraphModule], object]] = (),
    custom_tracer: fx.Tracer | None = None,
) -> nn.Module:
    """Return the model that ``save`` wrote. ``float_model`` gives the architecture and the device, and is not changed.

    No code is read from the file: pass ``extra_passes`` and ``custom_tracer`` again if they were used.
    """
    metadata, state = read(Path(path))
    if "backend" not in metadata:
        raise CheckpointError(f"'{path}' is of a model that was not prepared as a whole. Open it with from_pretrained.")
    given = {"extra_passes": extra_passes, "custom_tracer": custom_tracer}
    if missing := [name for name in metadata["code"] if not given[name]]:
        raise CheckpointError(f"'{path}' was prepared with {' and '.join(missing)}. Pass the same to load.")
    return restore(working_copy(float_model), metadata, state, f"'{path}'", extra_passes, custom_tracer)


def restore(
    model: nn.Module,
    metadata: Mapping[str, Any],
    state: dict[str, Tensor],
    source: str,
    extra_passes: Sequence[Callable[[fx.GraphModule], object]] = (),
    custom_tracer: fx.Tracer | None = None,
) -> nn.Module:
    """Prepare a float model in place as ``metadata`` says, and load ``state``. Errors name the ``source`` of both."""
    weight, activation = (_settings(metadata["defaults"][role]) for role in ("weight", "activation"))
    backend = dataclasses.replace(get_backend(metadata["backend"]), weight=weight, activation=activation)
    config = metadata["config"] | {"extra_passes": extra_passes}
    wrong_model = f"{source} was saved from another model than this {type(model).__name__}"
    added = {}
    for name in metadata.get("added", ()):
        try:
            module = model.get_submodule(name)
        except AttributeError:
            raise CheckpointError(f"{wrong_model}: the model lacks {name}. Pass the same architecture.") from None
        added[name] = copy_model(module, share_parameters=True)
    try:
        prepare_for_checkpoint(
            model, backend, config, custom_tracer, metadata["freeze_bn"], metadata.get("unhooked", ())
        )
    except ConfigError as error:
        raise CheckpointError(f"{wrong_model}, or needs something registered first: {error}") from error

    for name, module in added.items():
        model.set_submodule(name, module)
    quantize_as_saved(model, state)
    trace_as_saved(model, state)
    if roles := {name: [Role(*each) for each in own] for name, own in metadata.get("roles", {}).items()}:
        state = follow_roles(state, roles, model, exactly=True)
    if faults := _load_state(model, state):
        raise CheckpointError(f"{wrong_model}: {first_few(faults)}. {_SAME_MODEL}")
    training = set(metadata["training"])
    for name, module in model.named_modules():
        module.training = name in training
    if metadata["format"] == 1:
        restore_norm_modes(model, training)
    dataclasses.replace(preparation_of(model), accuracy=metadata.get("accuracy")).attach_to(model)
    warn_of_differences(model, metadata.get("attributes", {}))
    return model


def _load_state(model: nn.Module, state: dict[str, Tensor]) -> list[str]:
    """Load ``state`` in its own dtypes, and return what does not fit."""
    faults: list[str] = []

    def compare(module: nn.Module, state: dict[str, Tensor], prefix: str, *details: object) -> None:
        # By now the model's own hooks have renamed keys, and made or dropped its optional buffers.
        for name, own in (*module.named_parameters(prefix[:-1], False), *module.named_buffers(prefix[:-1], False)):
            if name in state and state[name].shape != own.shape:
                faults.append(f"{name} has shape {list(state[name].shape)} in the file and {list(own.shape)} here")
            elif name in state and state[name].dtype != own.dtype:
                own.data = own.data.to(state[name].dtype)

    with ExitStack() as hooks:
        for module in model.modules():
            hooks.enter_context(module.register_load_state_dict_pre_hook(compare))
        try:
            outcome = model.load_state_dict(state, strict=False)
        except RuntimeError as error:
            return faults or [" ".join(str(error).split())]
    missing = [f"the file lacks {name}" for name in outcome.missing_keys]
    return missing + [f"the model lacks {name}" for name in outcome.unexpected_keys]


def read(*shards: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Return the checkpoint metadata and the state dict in a file or its shards, or raise if one is damaged."""
    state: dict[str, Tensor] = {}
    try:
        for path in shards:
            if not path.is_file():
                raise CheckpointError(f"There is no file '{path}'.")
            with safetensors.safe_open(path, "pt") as file:
                header = file.metadata() or {}
                state |= {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (not a dict)
        metadata = json.loads(header.get(_KEY, "null"))
    except (safetensors.SafetensorError, json.JSONDecodeError) as error:
        raise CheckpointError(
            f"'{path}' is cut short, damaged or not a safetensors file ({error}). Copy it again."
        ) from error
    if metadata is None and _CHECKSUM not in header:
        raise CheckpointError(f"'{path}' was not written by fxquant.save. Load plain weights with load_state_dict.")
    number = metadata.get("format") if isinstance(metadata, dict) else None
    check_format(number, f"'{path}'")
    has_checksum = number != 1 or _CHECKSUM in header
    if has_checksum and header.get(_CHECKSUM) != checksum(state.items(), header.get(_KEY, "")):
        what = f"'{path}' or another shard" if shards[1:] else f"'{path}'"
        raise CheckpointError(f"{what} is damaged or has been edited: its checksum does not match. Copy it again.")
    return metadata, unpacked(state, metadata.get("packed", {}), metadata["aliases"])


def check_format(number: object, source: str) -> None:
    if isinstance(number, int) and number > FORMAT:
        raise CheckpointError(f"{source} has format {number}, from a later fxquant. Upgrade to open it.")


def _settings(fields: dict[str, Any]) -> QuantizerSettings:
    options = {key: tuple(map(tuple, fields[key])) for key in ("observer_options", "options")}
    return QuantizerSettings(
        QuantizeScheme(**fields["scheme"]), fields["observer"], fields["fake_quantizer"], **options
    )
