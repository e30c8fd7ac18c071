"""Calibration: sets every range from data."""

import copy
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fxquant.errors import CalibrationError, ConfigError
from fxquant.fake_quantize import FakeQuantize
from fxquant.nn.parts import outer_links
from fxquant.nn.ranges import check_finite, is_distributed, quantizers, share_first_step, synchronize
from fxquant.nn.switches import Switch, SwitchKeeper
from fxquant.observer import Observer
from fxquant.ptq.finalizing import check_call_selectors, finalize, find_training_sites
from fxquant.utils.batches import run_batch
from fxquant.utils.modules import evaluating, unwrap
from fxquant.utils.optimizers import checking_optimizers
from fxquant.utils.padding import noting_padding
from fxquant.utils.progress import with_progress
from fxquant.utils.snapshots import snapshot

Forward = Callable[[nn.Module, Any], object]  # Runs a model on one of the user's batches.


def calibrate(
    model: nn.Module,
    batches: Iterable[object],
    forward: Forward | None = None,
    *,
    progress: bool = True,
    sync: bool = True,
) -> nn.Module:
    """Set all ranges afresh from ``batches``, and leave the model ready to evaluate or train. Return ``model``.

    A batch is a tensor, a tuple of arguments, a dict of keyword arguments or an (input, label) pair. For anything
    else, ``forward(model, batch)`` runs one batch. Batches run in eval mode, so BN statistics do not move. If
    calibration fails, the model keeps the ranges that it had.

    Under torch.distributed all ranks must call this and get the same ranges, unless ``sync`` is False.
    """
    inner = unwrap(model)
    if not any(isinstance(module, FakeQuantize | SwitchKeeper) for module in inner.modules()):
        raise ConfigError("The model has no quantizers. Pass the model that prepare_by_platform returned.")
    if outer_links(inner):
        raise ConfigError("This is part of a prepared model, whose quantizers it shares. Calibrate the whole model.")
    with checking_optimizers(inner, "calibrate"):
        _calibrate(inner, batches, forward or run_batch, progress, sync and is_distributed())
    check_call_selectors(inner)
    return model


def _calibrate(model: nn.Module, batches: Iterable[object], forward: Forward, progress: bool, together: bool) -> None:
    with _undone_on_failure(model), evaluating(model):
        for module in model.modules():
            if isinstance(module, FakeQuantize):
                module.observations = 0
            elif isinstance(module, Observer):
                module.reset()
        Switch(observe="", deferred=True).apply(model)
        number, batch = -1, None
        early: dict[str, FakeQuantize] = {}
        for number, batch in enumerate(with_progress(as_batches(batches), "Calibrating", progress)):
            with noting_padding(model):
                forward(model, batch)
            if not together:  # A rank that raised alone would leave the others waiting.
                early = early or quantizers(model)  # Untraced code may make more in later batches.
                check_finite(early, f" in batch {number}")
        if together:
            synchronize(model)
        found = quantizers(model)
        check_finite(found)
        if not any(each.calibrated for each in found.values()):
            raise CalibrationError(
                "The calibration data is empty, or reached no quantizer. Pass at least one batch; "
                "an iterator that has been used up gives none."
            )
        for quantizer in found.values():
            if quantizer.calibrated:
                quantizer.refresh()
        Switch(quantize="").apply(model)
    if number >= 0:
        find_training_sites(model, lambda copy: forward(copy, snapshot(batch)))
    finalize(model)
    if together:
        share_first_step(model)


def as_batches(batches: Any) -> Iterable[object]:
    """Return ``batches`` as an iterable. One array or dict is one batch, not a sequence of samples or keys."""
    if isinstance(batches, Tensor | np.ndarray | Mapping):
        return [batches]
    if not isinstance(batches, Iterable) and not hasattr(batches, "__getitem__"):
        raise CalibrationError(f"Expected an iterable of batches, not {type(batches).__name__}.")
    return batches


@contextmanager
def _undone_on_failure(model: nn.Module) -> Iterator[None]:
    """Put all quantizers and observers back as they were if the block raises."""
    kept = [m for m in model.modules() if isinstance(m, FakeQuantize | Observer | SwitchKeeper)]
    attributes = [
        {name: copy.copy(value) if name == "_modules" else value for name, value in vars(m).items()} for m in kept
    ]
    tensors = [t for m in kept for t in itertools.chain(m.parameters(recurse=False), m.buffers(recurse=False))]
    values = [tensor.detach().clone() for tensor in tensors]
    try:
        yield
    except BaseException:
        for module, state in zip(kept, attributes, strict=True):
            vars(module).clear()
            vars(module).update(state)
        with torch.no_grad():
            for tensor, value in zip(tensors, values, strict=True):
                tensor.copy_(value)
        raise
