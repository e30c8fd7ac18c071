"""Skips an observer's work when the values show that it would change nothing.

The reference code never reads a value, since on a GPU that waits for the device.
"""

import torch
from torch import Tensor

from fxquant.accel.registry import fast_path
from fxquant.observer import HistogramObserver, Observer
from fxquant.observer.masks import MILDEST, SENTINEL, Masks, find_sentinels
from fxquant.utils.lowering import lowers


@fast_path("early_exits")
def applies(x: Tensor) -> bool:
    return x.is_cpu


def _is_accepted(observer: Observer, finite: Tensor, before: object) -> bool:
    return applies(finite) and bool(finite)


def _is_covered(observer: HistogramObserver, rows: Tensor) -> bool:
    if not applies(rows) or not observer.count.item():
        return False
    low, high = torch.aminmax(rows)
    return observer.min_val.item() <= low.item() and high.item() <= observer.max_val.item()


def _has_no_large_values(x: Tensor, masks: Masks) -> bool:
    if masks is Masks.ABSENT or not (x.numel() and applies(x)):
        return False
    return not (x.amin() <= -MILDEST or (masks is Masks.POSSIBLE and x.amax() >= SENTINEL / 2))


lowers(Observer.reject_unless, when=_is_accepted)(lambda observer, finite, before: None)
lowers(HistogramObserver.widen, when=_is_covered)(lambda observer, rows: observer.limit)
lowers(find_sentinels, when=_has_no_large_values)(lambda x, masks: None)
