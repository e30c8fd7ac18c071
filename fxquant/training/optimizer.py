"""Parameter groups for an optimizer, and a schedule for freezing BN statistics and ranges."""

from typing import Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from fxquant.nn.ranges import quantizers, synchronize
from fxquant.training.batch_norm import freeze_bn


def _quantizer_parameters(model: nn.Module) -> list[nn.Parameter]:
    return [parameter for quantizer in quantizers(model).values() for parameter in quantizer.parameters()]


def parameter_groups(model: nn.Module, weight_decay: float, scale_lr: float | None = None) -> list[dict[str, Any]]:
    """Return groups for an optimizer. Scales and clips get ``scale_lr`` and no weight decay, which would shrink them.

    ``model.parameters()`` serves too, since a scale's steps are bounded unless it has a rate of its own.
    Call it after calibrating, which makes the quantizers of untraced code.
    """
    scales = dict.fromkeys(_quantizer_parameters(model))
    groups: list[dict[str, Any]] = [
        {"params": [each for each in model.parameters() if each not in scales], "weight_decay": weight_decay},
        {"params": list(scales), "weight_decay": 0.0, **({} if scale_lr is None else {"lr": scale_lr})},
    ]
    return [group for group in groups if group["params"]]


def freeze_at(
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    *,
    bn: int | None = None,
    ranges: int | None = None,
    start: int = 0,
) -> RemovableHandle:
    """Freeze the BN statistics after ``bn`` steps of ``optimizer``, and the ranges after ``ranges`` steps.

    ``start`` is the number of steps already taken, for a run that resumes.
    """
    step, scales = start, _quantizer_parameters(model)

    def freeze_if_due() -> None:
        if bn is not None and step == max(bn, start):
            freeze_bn(model)
        if ranges is not None and step == max(ranges, start):
            synchronize(model)
            for quantizer in quantizers(model).values():
                quantizer.disable_observer()

    def before_step(*_: object) -> None:
        nonlocal step
        # They keep requires_grad, as DDP goes on waiting for their gradients.
        for scale in scales if ranges is not None and step >= ranges else ():
            scale.grad = None
        step += 1
        freeze_if_due()

    freeze_if_due()
    return optimizer.register_step_pre_hook(before_step)
