"""Configs that would be long to write out."""

from collections.abc import Mapping
from typing import Any

from fxquant.custom_quantizer import Backend, BackendType, get_backend
from fxquant.custom_quantizer.rules import inputs_in_blocks
from fxquant.errors import unknown


def int4_config(
    backend: BackendType | Backend | str,
    *,
    block_size: int = 64,
    symmetry: bool | None = None,
    weight_only: bool = False,
) -> dict[str, Any]:
    """Return the config for 4-bit weight matrices in blocks. ``quantize`` takes it as ``"int4"`` too.

    Each block has a zero point if the backend has those, unless ``symmetry`` is True. Where the runtime's fastest
    kernel rounds a layer's input to 8 bits in the same blocks, that is simulated and used, unless ``weight_only``.
    """
    backend = get_backend(backend)
    has_zero_points = backend.block_weight is not None or backend.weight_limits.asymmetric
    weights = {"bit": 4, "block_size": block_size, "symmetry": not has_zero_points if symmetry is None else symmetry}
    inputs = None if weight_only else inputs_in_blocks(backend, block_size)
    return {"extra_qconfig_dict": {"w_qscheme": weights, **(inputs or {"weight_only": True})}}


def named_config(config: Mapping[str, object] | str | None, backend: Backend) -> Mapping[str, object] | None:
    """Return the config that a name stands for, or else ``config`` itself."""
    if not isinstance(config, str):
        return config
    if config.lower() != "int4":
        raise unknown("config", config, ["int4"])
    return int4_config(backend)
