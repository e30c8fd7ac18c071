"""Counts a histogram with ``bincount``, in a third of the time of ``histc``. On a GPU it would wait for the device."""

import functools

import torch
from torch import Tensor

from fxquant.accel.registry import fast_path
from fxquant.observer.histogram import BINS, count_part
from fxquant.utils.lowering import lowers

_LANES, _ROW = 4, 256
_MIN_FOR_LANES = 1 << 16


@fast_path("bincount")
def applies(values: Tensor, factor: Tensor, bins: int) -> bool:
    return values.is_cpu


@lowers(count_part, when=applies)
def _count(values: Tensor, factor: Tensor, bins: int) -> Tensor:
    positions = torch.add(bins / 2, values, alpha=factor.item())
    index = (positions.short() if bins <= BINS else positions.int()).clamp_(0, bins - 1)
    if bins != BINS or len(index) < _MIN_FOR_LANES or len(index) % _ROW:
        return torch.bincount(index, minlength=bins).float()
    # Each of a run of zeros would wait for the one before it. So neighbours count into different histograms.
    index.view(-1, _ROW).add_(_lane_offsets())
    return torch.bincount(index, minlength=_LANES * bins).view(_LANES, bins).sum(0).float()


@functools.cache
def _lane_offsets() -> Tensor:
    return torch.arange(_ROW, dtype=torch.int16, device="cpu") % _LANES * BINS
