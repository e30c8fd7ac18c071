"""MQBench's per-layer cosine similarity."""

from collections.abc import Iterable, Sequence

from torch import nn

from fxquant.analysis.errors import layer_errors
from fxquant.errors import unknown
from fxquant.ptq.blockwise.config import module_filter
from fxquant.utils.modules import unwrap

_TYPES = {"standalone": "alone", "interaction": "accumulated"}


def profiling(
    model: nn.Module,
    cali_data: Iterable[object],
    profiling_type: str = "standalone",
    module_list: Sequence[str] | None = None,
) -> dict[str, float]:
    """Print and return the cosine between each layer's float and quantized result. ``module_list`` picks layers."""
    if profiling_type not in _TYPES:
        raise unknown("profiling_type", profiling_type, _TYPES)
    is_chosen = module_filter(unwrap(model), module_list)
    layers = layer_errors(model, cali_data).layers
    cosines = {layer.name: getattr(layer, _TYPES[profiling_type]).cosine for layer in layers if is_chosen(layer.name)}
    print("\n".join(f"{cosine:9.6f}  {name}" for name, cosine in cosines.items()))
    return cosines
