"""Refusing a batch size that cannot fit into memory, before any time is spent on it."""

import contextlib
import os

import torch
from torch import nn

from fxquant.errors import ConfigError
from fxquant.utils.batches import run_batch
from fxquant.utils.snapshots import size_of


def check_batch(model: nn.Module, example: object, size: int) -> None:
    """Raise if ``size`` times the one ``example`` and its largest activation cannot be held at once."""
    least = size * (size_of(example) + _largest_result(model, example))
    if not _fits(least):
        raise ConfigError(
            f"--batch {size} needs at least {least / 2**30:,.1f} GiB, which is more memory than there is. "
            "Give the number of examples that the deployed model takes in one call."
        )


def _largest_result(model: nn.Module, example: object) -> int:
    """Return the size of the largest result of a layer that is sure to grow with the batch."""
    sizes = [0]

    def note(_: nn.Module, __: object, result: object) -> None:
        if isinstance(result, torch.Tensor) and result.shape[:1] == (1,):
            sizes.append(result.nbytes)

    with contextlib.ExitStack() as stack, torch.no_grad():
        for layer in model.modules():
            if isinstance(layer, nn.Conv1d | nn.Conv2d | nn.Conv3d | nn.Linear):
                stack.callback(layer.register_forward_hook(note).remove)
        # The model may take only the full batch. If it fails on that too, the caller says so.
        with contextlib.suppress(Exception):
            run_batch(model, example)
    return max(sizes)


def _fits(size: int) -> bool:
    if hasattr(os, "sysconf") and size > os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"):
        return False
    try:
        torch.empty(size, dtype=torch.uint8)  # This meets the limits of the process, and touches no page.
    except (RuntimeError, TypeError):
        return False
    return True
