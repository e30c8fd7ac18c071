"""A model of transformers by its name or its folder, and its tokenizer or processor."""

import os
from typing import Any

import torch
import transformers
from transformers import AutoConfig, PreTrainedConfig, PreTrainedModel

from fxquant.api.saved_attributes import first_few
from fxquant.cli.models import explained
from fxquant.cli.options import ModelCommand, refuse
from fxquant.errors import ConfigError, suggest
from fxquant.utils.hugging_face import METHOD
from fxquant.utils.logger import logger

_REMEDY = (
    "Check the name or the folder, and the network. If the model has code of its own that you trust, add --run-code."
)
_PROCESSORS = {"input_ids": "AutoTokenizer", "pixel_values": "AutoImageProcessor"}


def _source(options: ModelCommand) -> str:
    return os.path.expanduser(options.model.removeprefix("hf:"))


def load_model(options: ModelCommand) -> PreTrainedModel:
    """Return the model in eval mode and in float32, unless it was saved quantized."""
    refuse(options, ("weights", "classes"), "is not for a model of transformers, whose folder states that")
    source = _source(options)
    if not source or (os.path.isdir(source) and not os.path.isfile(os.path.join(source, "config.json"))):
        raise ConfigError(
            f"{options.model!r} has no config.json. Give hf:NAME, or a folder that save_pretrained wrote."
        )
    with explained(f"Cannot load {options.model!r}", _REMEDY):
        config = AutoConfig.from_pretrained(source, trust_remote_code=options.run_code)
        method = (getattr(config, "quantization_config", None) or {}).get("quant_method")
        if method not in (None, METHOD):
            raise ConfigError(f"{options.model!r} is quantized already, with {method}. Give the float model.")
        model, loading = _model_class(config, options).from_pretrained(
            source,
            dtype="auto" if method else torch.float32,
            trust_remote_code=options.run_code,
            output_loading_info=True,
        )
    if missing := sorted(loading["missing_keys"]):
        facts = f"{options.model!r} has no weights for {first_few(missing)} of a {type(model).__name__}"
        if any("pooler." not in name for name in missing):
            raise ConfigError(f"{facts}, so they would be random. Name another class with --model-class.")
        logger.warning("%s. Its pooler_output is random.", facts)
    return model.eval()


def _model_class(config: PreTrainedConfig, options: ModelCommand) -> Any:
    """Return the class that the options name, or else the one that the model was saved from."""
    name = options.model_class or next(iter(config.architectures or ()), "AutoModel")
    own = getattr(config, "auto_map", {}).items()
    if options.run_code or not hasattr(transformers, name):  # Only an Auto class opens a model's own code.
        name = next((auto for auto, target in own if str(target).endswith(f".{name}")), name)
    if ("Model" not in name and "For" not in name) or not hasattr(getattr(transformers, name, None), "from_pretrained"):
        known = (each for each in dir(transformers) if each.startswith("AutoModel"))
        raise ConfigError(
            f"transformers has no model class {name!r}. Name one with --model-class. {suggest(name, known)}"
        )
    return getattr(transformers, name)


def load_processor(options: ModelCommand, model: PreTrainedModel, required: bool = True) -> Any:
    """Return the model's tokenizer or processor. Without one, return None unless it is ``required``."""
    source, auto = _source(options), _PROCESSORS.get(model.main_input_name, "AutoProcessor")
    remedy = "Save it into the model's folder, or give the model's inputs as a .npz file."
    try:
        with explained(f"Cannot load the tokenizer or processor of {options.model!r}", remedy):
            found = getattr(transformers, auto).from_pretrained(source, trust_remote_code=options.run_code)
        # Where its files are missing, transformers makes a tokenizer that knows only the special tokens.
        if auto == "AutoTokenizer" and len(found) <= len(found.all_special_ids) + 1:
            raise ConfigError(f"{options.model!r} has no tokenizer. {remedy}")
    except ConfigError:
        if required:
            raise
        return None
    return found
