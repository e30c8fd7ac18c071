"""What ``quantize`` does with embeddings and recurrent layers unless the config says otherwise."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from fxquant.custom_quantizer import Backend

_CLASSES = {"embeddings": nn.Embedding, "recurrent": nn.RNNBase}


def with_stored_weights(config: Mapping[str, Any], model: nn.Module, backend: Backend) -> dict[str, Any]:
    """Return ``config`` with 8 bits for those of these modules that the model has, if the backend takes them."""
    present = (key for key, cls in _CLASSES.items() if any(isinstance(each, cls) for each in model.modules()))
    defaults = dict.fromkeys(present, True) if backend.stores_weights else {}
    return {**config, "extra_qconfig_dict": defaults | dict(config["extra_qconfig_dict"])}
