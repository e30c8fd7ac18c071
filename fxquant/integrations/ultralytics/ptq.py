"""Post-training quantization of a YOLO network, which both the export and QAT start with."""

from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor

from fxquant.api.quantize import quantize
from fxquant.custom_quantizer import Backend, BackendType
from fxquant.errors import ConfigError
from fxquant.integrations.ultralytics.heads import set_for_measuring, set_like
from fxquant.utils.modules import copy_model

_IN_FLOAT = {
    "dfl": "it is the fixed sum that decodes boxes",
    **dict.fromkeys(("flow_model", "cv4_sigma", "one2one_cv4_sigma", "proto.semseg"), "only the loss reads it"),
}


def with_head_settings(model: Any, config: Mapping[str, Any] | None) -> dict[str, Any]:
    """Return ``config`` with those parts of the head excluded that no runtime should round."""
    if not isinstance(config := config or {}, Mapping):
        raise ConfigError(f"The config must be a dict, not {type(config).__name__}.")
    head, parts = f"model.{len(model.model) - 1}", dict(model.model[-1].named_modules())
    found = (name for name in _IN_FLOAT if name in parts and any(True for _ in parts[name].parameters()))
    excluded = {f"{head}.{name}": {"exclude": _IN_FLOAT[name]} for name in found}
    return {**config, "layers": excluded | dict(config.get("layers") or {})}


def quantize_network(
    model: Any,
    batches: Iterable[Tensor],
    backend: BackendType | Backend | str,
    config: Mapping[str, Any] | None,
    **options: Any,
) -> Any:
    """Return what `fxquant.quantize` makes of ``model``, judged by its predictions alone."""
    set_for_measuring(measured := copy_model(model).eval())
    quantized = quantize(measured, batches, backend, with_head_settings(model, config), **options)
    set_like(quantized, model)
    return quantized
