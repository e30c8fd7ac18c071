"""Hands a tensor to an observer in the order of its memory, which takes no copy if it is dense in any layout."""

from torch import Tensor

from fxquant.accel.registry import fast_path
from fxquant.observer.base import all_values
from fxquant.utils.lowering import lowers


@fast_path("memory_order")
def applies(x: Tensor) -> bool:
    return not x.is_contiguous()


@lowers(all_values, when=applies)
def _all_values(x: Tensor) -> Tensor:
    return x.permute(sorted(range(x.dim()), key=x.stride, reverse=True)).reshape(-1)
