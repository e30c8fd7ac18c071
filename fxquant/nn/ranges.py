"""The ranges of a whole model: checking them, and making them equal on all ranks."""

from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from fxquant.errors import CalibrationError
from fxquant.fake_quantize import FakeQuantize
from fxquant.observer import Observer
from fxquant.utils.logger import logger


def quantizers(model: nn.Module) -> dict[str, FakeQuantize]:
    return {name: module for name, module in model.named_modules() if isinstance(module, FakeQuantize)}


def check_finite(found: dict[str, FakeQuantize], context: str = "", *, skipping: bool = False) -> None:
    """Raise if a scale is not finite, or an observer that is on has met NaN or infinity.

    With ``skipping`` that is only a warning, if finite batches have given it a range. It reads from the device once.
    """
    if not found:
        return
    with torch.no_grad():
        scales = {name: _local(each.scale) for name, each in found.items()}
        rejected = {name: each.activation_post_process.rejected for name, each in found.items() if each.observing}
        device = next(iter(scales.values())).device
        zeros = torch.cat([each.to(device) for each in scales.values()]) * 0
        if not torch.cat([zeros, *(each.to(device) for each in rejected.values())]).any():
            return
        spoiled = [name for name in found if rejected.get(name) or not scales[name].isfinite().all()]
    broken = [name for name in spoiled if not (skipping and found[name].calibrated and scales[name].isfinite().all())]
    if not broken:
        logger.warning(
            "The quantizer %r has left out %d batches that held NaN or infinity.", spoiled[0], rejected[spoiled[0]]
        )
        return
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


def gather(value: object) -> list[Any]:
    """Return the ``value`` of every rank, in their order. Without a process group there is one."""
    if not is_distributed():
        return [value]
    everyone: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(everyone, value)
    return everyone


def synchronize(model: nn.Module, only: set[str] | None = None) -> None:
    """Pool what the observers of all ranks have seen, so that all ranks hold the same ranges.

    Every rank must call it. It covers the quantizers that are observing, or else those named in ``only``.
    Without a process group it does nothing.
    """
    if not is_distributed():
        return
    chosen = None if only is None else {model.get_submodule(name) for name in only}
    _agree_on_sites(model)
    mine = {}
    for name, module in model.named_modules():
        observer = module.activation_post_process if isinstance(module, FakeQuantize) else module
        wanted = getattr(module, "observing", False) if chosen is None else module in chosen
        if wanted and isinstance(observer, Observer):
            flags: dict[str, Any] = {"rejected": observer.rejected, "mask_seen": getattr(module, "mask_seen", None)}
            flags = {key: value for key, value in flags.items() if value is not None and value.item()}
            if flags or observer.count.item():
                mine[name] = {key: value.cpu() for key, value in (observer.state_dict() | flags).items()}
    everyone = gather(mine)
    for name in dict.fromkeys(name for rank in everyone for name in rank):
        module = model.get_submodule(name)
        parts = [rank[name] for rank in everyone if name in rank]
        observer = module.activation_post_process if isinstance(module, FakeQuantize) else module
        assert isinstance(observer, Observer)
        # What one rank has met holds for all, so that all raise, or all leave a tensor in float.
        for owner, flag in ((observer, "rejected"), (module, "mask_seen")):
            if any(flag in part for part in parts):
                owner.get_buffer(flag).fill_(1)
        if seen := [part for part in parts if part["count"].item()]:
            observer.merge(seen)
        if seen and isinstance(module, FakeQuantize):
            module.observations = observer.calls
            module.refresh()


def _agree_on_sites(model: nn.Module) -> None:
    """Ranks may have met the calls of untraced code in another order, or taken other branches."""
    site_owners: dict[str, Any] = {
        name: each for name, each in model.named_modules() if hasattr(type(each), "agree_on_sites")
    }
    everyone = gather({name: owner.places() for name, owner in site_owners.items()})
    for name, owner in site_owners.items():
        if any(rank[name] != everyone[0][name] for rank in everyone):
            owner.agree_on_sites([rank[name] for rank in everyone])


def share_first_step(model: nn.Module) -> None:
    """Have the ranks pool the ranges that the first training step sets: those of an auxiliary head, say."""
    found = quantizers(model)
    if any(not each.calibrated and each.needs_calibration for each in found.values()):
        hook = _FirstStep({name for name, quantizer in found.items() if quantizer.calibrated})
        hook.key = model.register_forward_hook(hook).id


class _FirstStep:
    """A forward hook that pools the new ranges after the first training call, and then removes itself."""

    key = -1

    def __init__(self, known: set[str]) -> None:
        self.known = known

    def __call__(self, model: nn.Module, args: object, output: object) -> None:
        if model.training and torch.is_grad_enabled():
            del model._forward_hooks[self.key]
            synchronize(model, only=quantizers(model).keys() - self.known)
