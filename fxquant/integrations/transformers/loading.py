"""``from_pretrained`` for the folders of ``saving.py``, as a quantization method of transformers.

transformers builds the float model and loads its weights. It is then prepared in place, and takes the whole state.
"""

import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.core_model_loading import ConversionOps, WeightConverter
from transformers.quantizers import HfQuantizer
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from fxquant.api.checkpoint import read, restore
from fxquant.api.saved_attributes import first_few
from fxquant.api.saved_parts import restore_part
from fxquant.custom_quantizer.rules import is_under
from fxquant.errors import CheckpointError
from fxquant.utils.hugging_face import INSTALL, LOADED, METHOD
from fxquant.utils.logger import logger
from fxquant.utils.modules import join
from fxquant.utils.random_state import random_state_kept

# Of a method that it does not know, transformers only warns, and loads the model in float. It does refuse a config
# whose weight file has a wrong name, and prints that name.
GUARD_KEY = "transformers_weights"
GUARD = (
    "this model is quantized with fxquant. Run `import fxquant.integrations.transformers` before you load it "
    f"({INSTALL})."
)
GUARD_OF_PART = f"{GUARD} To get one of its parts, open the whole model with its own class."


@register_quantization_config(METHOD)
class Settings(QuantizationConfigMixin):
    """The "quantization_config" of config.json. All else is in the weight files."""

    def __init__(self, **settings: object) -> None:
        vars(self).update(settings, quant_method=METHOD)


@register_quantizer(METHOD)
class Quantizer(HfQuantizer):
    """Takes part in one call of ``from_pretrained`` or of ``save_pretrained``. The model does not keep it."""

    requires_calibration = True
    is_trainable = True
    _contents: tuple[dict[str, Tensor], dict[str, str]]

    @classmethod
    def writing(cls, tensors: dict[str, Tensor], header: dict[str, str]) -> "Quantizer":
        quantizer = cls(Settings())
        quantizer._contents = tensors, header
        return quantizer

    def is_serializable(self) -> bool:
        return True

    def get_state_dict_and_metadata(self, model: PreTrainedModel) -> tuple[dict[str, Tensor], dict[str, str]]:
        return self._contents

    def update_attn_implementation(self, config: PreTrainedConfig) -> PreTrainedConfig:
        """This is the one step that sees the config before transformers looks for the weights."""
        _remove_guards(config)
        if config._attn_implementation is None:
            config._attn_implementation = getattr(self.quantization_config, "attn_implementation", None)
        return config

    def preprocess_model(self, model: PreTrainedModel, dtype: object = None, **kwargs: Any) -> None:
        self.files, self.dtype = [Path(each) for each in kwargs["checkpoint_files"] or ()], dtype
        if not self.files:
            raise CheckpointError("The config is that of a quantized model. Pass its folder, and not a state dict.")
        self.ignored = model._keys_to_ignore_on_load_unexpected
        model._keys_to_ignore_on_load_unexpected = {"."}  # Restoring checks them all.

    def update_weight_conversions(self, weight_conversions: object, model: PreTrainedModel) -> list[WeightConverter]:
        """Read the checkpoint, and have its packed weights unpacked. Its names are the model's own."""
        self.metadata, self.state = read(*self.files)
        if "transformers" not in self.metadata:
            raise CheckpointError(f"'{self.files[0]}' was written by fxquant.save. Open it with fxquant.load.")
        return [
            WeightConverter(f"^{re.escape(name)}$", name, [_Unpack(lambda name=name: self.state[name])])  # type: ignore[misc]
            for name in self.metadata["packed"].get("weights", ())
        ]

    def postprocess_model(self, model: PreTrainedModel, **kwargs: Any) -> PreTrainedModel:
        del model.hf_quantizer, model._weight_conversions
        model._keys_to_ignore_on_load_unexpected = self.ignored
        model.config.quantization_config = self.quantization_config.to_dict()
        if any(each.is_meta for each in model.parameters()):
            raise CheckpointError("A quantized model cannot be offloaded. Give a device_map that holds all of it.")
        saved, source = self.metadata["transformers"], f"'{self.files[0].parent}'"
        is_same_type = str(self.dtype) == saved["dtype"]
        with random_state_kept():
            places = _quantize(model, self.metadata, self.state, source, is_same_type)
        for path, place in places.items():
            for name, buffer in model.get_submodule(place).named_buffers(path):
                if is_same_type and name in saved["buffers"]:  # Casting a model casts these, and loading does not.
                    buffer.data = buffer.data.to(getattr(torch, saved["buffers"][name].removeprefix("torch.")))
            for name, parameter in model.get_submodule(place).named_parameters(path):
                parameter.requires_grad_(parameter.requires_grad and name not in saved["frozen"])
        vars(model)[LOADED] = True
        return model.eval()


class _Unpack(ConversionOps):
    """Gives transformers a weight in place of its codes. Transformers copies this object, but not a function."""

    def __init__(self, weight: Callable[[], Tensor]) -> None:
        self.weight = weight

    def convert(self, input_dict: dict[str, Any], *args: object, **kwargs: Any) -> dict[str, Tensor]:  # type: ignore[override]
        name, (codes,) = kwargs["full_layer_name"], *input_dict.values()
        return {name: self.weight().to(codes.device, kwargs["model"].get_parameter(name).dtype)}


def _remove_guards(config: PreTrainedConfig) -> None:
    vars(config).pop(GUARD_KEY, None)
    for each in vars(config).values():
        if isinstance(each, PreTrainedConfig):
            _remove_guards(each)


def base_path(model: PreTrainedModel) -> str:
    return "" if model.base_model is model else model.base_model_prefix


def _quantize(
    model: PreTrainedModel, metadata: Mapping[str, Any], state: dict[str, Tensor], source: str, is_same_type: bool
) -> dict[str, str]:
    """Restore the whole model if it is the saved one, or else the parts that it has. Return their old and new paths."""
    saved, own = metadata["transformers"], model.state_dict()
    for each in (metadata, *saved["parts"].values()):
        if code := each.get("code"):
            raise CheckpointError(
                f"{source} was prepared with {' and '.join(code)}. Pass the same to fxquant.load, with a float model "
                "and the folder's model.safetensors."
            )

    def state_of(module: nn.Module, path: str) -> dict[str, Tensor]:
        found = {key.removeprefix(path).removeprefix("."): x for key, x in state.items() if is_under(key, path)}
        return found if is_same_type else found | {key: x for key, x in module.state_dict().items() if key in found}

    is_same = saved["class"] == type(model).__name__ and all(own[x].shape == state[x].shape for x in own if x in state)
    if is_same and "backend" in metadata:
        restore(model, metadata, state_of(model, ""), source)
        return {"": ""}
    if is_same:
        places = {"": ""} if "" in saved["parts"] else {path: path for path in saved["parts"]}
    else:
        inner = (path for path in saved["parts"] if is_under(path, saved["base"]))
        places = {path: join(base_path(model), path.removeprefix(saved["base"]).removeprefix(".")) for path in inner}
        places = {path: place for path, place in places.items() if place in dict(model.named_modules())}
    if not places:
        raise CheckpointError(f"{source} holds a quantized {saved['class']}. Open it with that class and its config.")
    for path, place in places.items():
        restore_part(part := model.get_submodule(place), saved["parts"][path], state_of(part, path), source)
    heads = [name for name, x in model.named_children() if name not in places.values() and x.state_dict()]
    if not is_same and heads and "" not in places.values():
        logger.warning(
            "%s holds a %s with another head. Its base model is quantized as it was saved, and these are in float: %s.",
            source,
            saved["class"],
            first_few(heads),
        )
    return places | {"": ""} if is_same else places
