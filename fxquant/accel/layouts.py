"""The order of a tensor's elements in memory."""

import torch
from torch import Tensor


def is_dense(x: Tensor) -> bool:
    """Return whether ``x`` has no gaps in memory, and its first axis outermost."""
    return x.is_contiguous() or x.is_contiguous(memory_format=torch.channels_last)


def is_channels_last(x: Tensor) -> bool:
    """Return whether ``x`` is dense and channels-last. With one channel or one position, only its strides tell."""
    return x.is_contiguous(memory_format=torch.channels_last) and x.stride()[1::2] == (1, x.shape[1])


def has_channels_innermost(x: Tensor) -> bool:
    """Return whether a convolution with ``x`` as an operand gives a channels-last result."""
    stride, size = x.stride(), x.shape
    if len(size) != 4 or stride[1] in (0, stride[2] * size[2]):
        return False
    return all(stride[inner] * size[inner] <= stride[outer] for inner, outer in ((1, 3), (3, 2), (2, 0)))


def in_layout(x: Tensor, layout: torch.memory_format) -> Tensor:
    """Return ``x`` with the strides of ``layout``. With one channel or one position, ``contiguous`` changes none."""
    return x.contiguous(memory_format=layout).to(memory_format=layout)


def dense_view(tensor: Tensor, like: Tensor, columns: int) -> Tensor:
    """Return ``tensor`` in the memory order of the dense tensor ``like``, as rows of ``columns``."""
    if tensor.stride() != like.stride():
        tensor = torch.empty_like(like, dtype=tensor.dtype).copy_(tensor)
    view = tensor.as_strided((tensor.numel() // columns, columns), (columns, 1))
    return view.detach()  # This hides the original shape, on which torch.compile would specialize.


def shaped_like(view: Tensor, like: Tensor) -> Tensor:
    """Undo ``dense_view``."""
    return view.as_strided(like.shape, like.stride())
