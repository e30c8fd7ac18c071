"""Hugging Face's transformers: quantized models through `save_pretrained`, `from_pretrained`, Trainer and PEFT, and
`export_for_generation`. Preparing one of its models imports this package too."""

import importlib.util

from fxquant.errors import ConfigError
from fxquant.utils.hugging_face import INSTALL, unsupported_release

if importlib.util.find_spec("transformers") is None:
    raise ConfigError(f"transformers is not installed. Install it with: {INSTALL}")
if unsupported_release():
    raise ConfigError(f"This needs another release of transformers than {unsupported_release()}. Run: {INSTALL}")

from fxquant.integrations.transformers.adapters import wrap_peft_save_pretrained
from fxquant.integrations.transformers.decoder_inputs import with_decoder_inputs
from fxquant.integrations.transformers.generation import GenerationResult, export_for_generation
from fxquant.integrations.transformers.saving import wrap_save_pretrained
from fxquant.integrations.transformers.trainer import wrap_create_optimizer
from fxquant.integrations.transformers.tying import wrap_tying

__all__ = ["GenerationResult", "export_for_generation", "with_decoder_inputs"]

wrap_save_pretrained()
wrap_peft_save_pretrained()
wrap_create_optimizer()
wrap_tying()
