"""Ultralytics' YOLO models: `quantize` goes from a checkpoint to deployable files, and `QatTrainer` trains."""

import importlib.util

from fxquant.errors import ConfigError

if importlib.util.find_spec("ultralytics") is None:
    raise ConfigError("Ultralytics is not installed. Install it with: pip install 'fxquant[ultralytics]'")

from fxquant.integrations.ultralytics.trainer import QatTrainer
from fxquant.integrations.ultralytics.workflow import Quantized, quantize

__all__ = ["QatTrainer", "Quantized", "quantize"]
