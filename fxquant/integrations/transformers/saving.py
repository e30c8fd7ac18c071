"""``save_pretrained`` for every model of transformers that has quantizers.

The weight files are a checkpoint as in ``api/checkpoint.py``, which transformers may cut into shards. Its metadata has
the keys of a prepared model if the model is one, and these under "transformers":

    class     the model's class
    base      the path of its base model
    parts     by path, the metadata with which to restore the base model or a prepared part (``api/saved_parts.py``)
    dtype     the model's type
    buffers   the types of the float buffers that no state dict holds
    frozen    the quantizers' parameters that do not train
"""

import functools
import inspect
import json
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.utils import CONFIG_NAME

from fxquant.api.checkpoint import FORMAT, contents, metadata_of
from fxquant.api.saved_parts import metadata_of_part
from fxquant.custom_quantizer.preparation import is_prepared
from fxquant.errors import CheckpointError, ConfigError
from fxquant.integrations.transformers.adapters import add_quantizers
from fxquant.integrations.transformers.loading import GUARD, GUARD_KEY, GUARD_OF_PART, Quantizer, base_path
from fxquant.nn.interception import overriding
from fxquant.nn.ranges import quantizers
from fxquant.utils.files import staged
from fxquant.utils.hugging_face import METHOD, unmarked
from fxquant.utils.modules import join

_REFUSED = {
    "push_to_hub": "Call the model's push_to_hub method instead.",
    "distributed_checkpoint": "Leave it out, and the parameters are gathered.",
}


def wrap_save_pretrained() -> None:
    """Wrap the method in the base class, since a float model may hold a prepared part, and a part be saved alone."""
    own = PreTrainedModel.save_pretrained
    signature = inspect.signature(own)

    def save_pretrained(self: PreTrainedModel, *args: Any, **kwargs: Any) -> None:
        if not (is_prepared(self) or quantizers(self)):
            if kwargs.get("packed"):
                raise ConfigError("packed=True is for a quantized model. Pass this one to fxquant.quantize first.")
            return own(unmarked(self), *args, **kwargs)
        options = signature.bind(self, *args, **kwargs).arguments
        options |= options.pop("kwargs", {})
        return _save(options.pop("self"), functools.partial(own, self), Path(options.pop("save_directory")), **options)

    # With ``functools.wraps`` it would count as the model's own code, whose products are quantized.
    save_pretrained.__doc__, save_pretrained.__signature__ = own.__doc__, signature  # type: ignore[attr-defined]
    PreTrainedModel.save_pretrained = save_pretrained  # type: ignore[method-assign]


def _save(
    model: PreTrainedModel,
    write: Callable[..., None],
    folder: Path,
    packed: bool = False,
    example_inputs: object = None,
    **options: Any,
) -> None:
    for name, remedy in _REFUSED.items():
        if options.get(name):
            raise ConfigError(f"save_pretrained of a quantized model does not take {name}=True. {remedy}")
    writes = model.should_save_on_this_rank(options.get("is_main_process", True))
    if getattr(model, "_hf_peft_config_loaded", False):  # transformers then saves only the adapter.
        if packed:
            raise ConfigError("A model with an adapter saves only that, in float. Leave packed=True out.")
        write(folder, **options)
        prefix = "base_model.model." * options.get("save_peft_format", True)
        return add_quantizers(model, model, folder, options.get("state_dict"), prefix) if writes else None
    state = options.pop("state_dict", None) or model.state_dict()
    if packed and example_inputs is None:
        example_inputs = example_tokens(model)
    tensors, header = contents(model, _metadata(model), state, packed, example_inputs)
    # transformers takes eager attention only if it is told to, and it has other products.
    attention = {"attn_implementation": "eager"} if model.config._attn_implementation == "eager" else {}
    model.config.quantization_config = {"quant_method": METHOD, **attention}
    earlier = _weight_files(folder, options.get("variant")) if writes else ()
    with staged(folder, replacing=earlier) as scratch, _writing(model, tensors, header):
        write(scratch, **options | {"save_original_format": False})
        if writes:
            _add_guards(scratch / CONFIG_NAME, model.config)
            for file in scratch.glob("*.safetensors"):  # safetensors makes them unreadable for everyone else.
                shutil.copymode(scratch / CONFIG_NAME, file)


def _metadata(model: PreTrainedModel) -> dict[str, object]:
    base, roots = base_path(model), [path for path, each in model.named_modules() if is_prepared(each)]
    if roots in ([], [""]):
        parts = {path: metadata_of_part(model, path) for path in ({base} if roots else {"", base})}
    else:
        parts = {path: metadata_of_part(model.get_submodule(path)) for path in roots}
    inside = {each for path in roots or [""] for each in quantizers(model.get_submodule(path)).values()}
    if not (roots or parts[""]) or inside != set(quantizers(model).values()):
        raise CheckpointError(
            f"This {type(model).__name__} has a piece of a prepared model that cannot be saved without the rest. "
            "Save the model that was prepared, or prepare this one by itself."
        )
    state = model.state_dict().keys()
    own = {
        "class": type(model).__name__.removeprefix("FSDP"),
        "base": base,
        "parts": {path: each for path, each in parts.items() if each},
        "dtype": str(model.dtype),
        "buffers": {
            name: str(x.dtype) for name, x in model.named_buffers() if name not in state and x.is_floating_point()
        },
        "frozen": [
            join(path, name)
            for path, quantizer in quantizers(model).items()
            for name, x in quantizer.named_parameters()
            if not x.requires_grad
        ],
    }
    return (metadata_of(model) if is_prepared(model) else {"format": FORMAT}) | {"transformers": own}


def example_tokens(model: PreTrainedModel) -> dict[str, Tensor]:
    """Return a few tokens, if that is what the model takes."""
    if model.main_input_name != "input_ids":
        raise ConfigError(f"To pack a {type(model).__name__}, pass one of its batches as example_inputs.")
    tokens = PreTrainedModel.dummy_inputs.fget(model)["input_ids"]  # type: ignore[attr-defined]
    return {"input_ids": tokens} | ({"decoder_input_ids": tokens} if model.config.is_encoder_decoder else {})


@contextmanager
def _writing(model: nn.Module, tensors: dict[str, Tensor], header: dict[str, str]) -> Iterator[None]:
    """Have transformers write these very tensors."""
    attributes: dict[str, Any] = {"hf_quantizer": Quantizer.writing(tensors, header), "_keys_to_ignore_on_save": ()}
    with ExitStack() as stack:
        for name, value in attributes.items():
            stack.enter_context(overriding(model, name, value))
        yield


def _weight_files(folder: Path, variant: str | None) -> list[str]:
    """Return the files of an earlier save. transformers would leave a single file beside shards, and prefer it."""
    mark = re.escape(f".{variant}" if variant else "")
    pattern = rf"model({mark}(-\d+-of-\d+)?\.safetensors|\.safetensors\.index{mark}\.json)"
    return [file.name for file in folder.glob("model*") if re.fullmatch(pattern, file.name)]


def _add_guards(file: Path, config: PreTrainedConfig) -> None:
    def guard(saved: dict[str, Any], own: PreTrainedConfig, message: str) -> None:
        saved[GUARD_KEY] = message
        for name, part in vars(own).items():  # The class of a part, such as CLIP's vision model, reads only its config.
            if isinstance(part, PreTrainedConfig) and isinstance(saved.get(name), dict):
                guard(saved[name], part, GUARD_OF_PART)

    guard(entries := json.loads(file.read_text("utf-8")), config, GUARD)
    file.write_text(json.dumps(entries, indent=2, sort_keys=True) + "\n", "utf-8")
