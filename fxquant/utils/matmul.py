"""The float matrix products that have fast forms."""

from collections.abc import Callable

import torch.nn.functional as F
from torch import Tensor

from fxquant.utils.lowering import lowerable


@lowerable
def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return F.linear(input, weight, bias)


@lowerable
def multiply_matrices(function: Callable[[Tensor, Tensor], Tensor], a: Tensor, b: Tensor) -> Tensor:
    """Call ``function``, which is one of torch's spellings of ``a @ b``."""
    return function(a, b)


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """Return ``a @ b`` for tensors of shape [groups, rows, columns]."""
    return linear(a[0], b[0].T)[None] if len(a) == len(b) == 1 else a @ b
