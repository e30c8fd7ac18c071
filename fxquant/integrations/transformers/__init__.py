"""Hugging Face's transformers: quantized models that `save_pretrained` writes and `from_pretrained` opens."""

import importlib.util

from fxquant.errors import ConfigError

if importlib.util.find_spec("transformers") is None:
    raise ConfigError("transformers is not installed. Install it with: pip install 'fxquant[transformers]'")
