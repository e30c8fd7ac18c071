"""The ranges of a whole model: checking them, and making them equal on all ranks."""

from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from fxquant.errors import CalibrationError
from fxquant.fake_quantize import FakeQuantize
from fxquant.observer import Observer


def quantizers(model: nn.Module) -> dict[str, FakeQuantize]:
    return {name: module for name, module in model.named_modules() if isinstance(module, FakeQuantize)}


def check_finite(found: dict[str, FakeQuantize], context: str = "") -> None:
    """Raise if one of the quantizers has met NaN or infinity. It reads from the device once."""
    states = [
        (each.activation_post_process.min_val, each.activation_post_process.max_val, each.scale)
        for each in found.values()
    ]
    with torch.no_grad():
        if (
            not found
            or torch.cat([_local(t).to(states[0][0].device) for state in states for t in state]).isfinite().all()
        ):
            return
        broken = [name for name, state in zip(found, states, strict=True) if not torch.cat(state).isfinite().all()]
    # A bad weight spoils the tensors after it; otherwise the earliest tensor is nearest to the cause.
    first = min(broken, key=lambda name: not found[name].for_weight)
    tensor = first.removesuffix("_post_act_fake_quantizer").removesuffix("_fake_quant")
    others = f", as do {len(broken) - 1} more" if len(broken) > 1 else ""
    raise CalibrationError(
        f"The tensor {tensor!r} holds NaN or infinity{context}{others} (quantizer {first!r}). "
        "Check the data, its preprocessing and the weights, then calibrate again."
    )


def _local(tensor: Any) -> torch.Tensor:
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor  # FSDP shards parameters.


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def synchronize(model: nn.Module, only: set[str] | None = None) -> None:
    """Pool what the observers of all ranks have seen, so that all ranks hold the same ranges.

    Every rank must call it. It covers the quantizers that are observing, or else those named in ``only``.
    Without a process group it does nothing.
    """
    if not is_distributed():
        return
    mine = {}
    for name, module in model.named_modules():
        observer = module.activation_post_process if isinstance(module, FakeQuantize) else module
        wanted = getattr(module, "observing", False) if only is None else name in only
        if wanted and isinstance(observer, Observer) and observer.count.item():
            mine[name] = {key: value.cpu() for key, value in observer.state_dict().items()}
    everyone: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(everyone, mine)
    for name in dict.fromkeys(name for rank in everyone for name in rank):
        module = _find(model, name)
        parts = [rank[name] for rank in everyone if name in rank]
        if isinstance(module, FakeQuantize):
            module.activation_post_process.merge(parts)
            module.observations = module.activation_post_process.calls
            module.refresh()
        else:
            module.merge(parts)


def _find(module: Any, path: str) -> Any:
    for name in path.split("."):
        # Another rank may have taken a branch that this one has not.
        module = module.site(name) if "@" in name else module._modules[name]
    return module
