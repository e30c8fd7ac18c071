"""Fits a weight matrix to a grid so that its products, and not its entries, stay close to the float ones.

All functions take a batch of independent problems, one for each group of a convolution: weights are
[groups, outputs, inputs] and second moments H = X^T X / n are [groups, inputs, inputs].
"""

import torch
from torch import Tensor

_BLOCK = 64
_ITERATIONS = 8


def damped(moments: Tensor, damping: float) -> Tensor:
    """Return H with its diagonal raised, which pulls the solution towards the weights that it starts from."""
    diagonal = moments.diagonal(dim1=1, dim2=2)
    floor = diagonal.mean(1, keepdim=True).clamp(min=1e-20)
    result = moments.clone()
    result.diagonal(dim1=1, dim2=2).add_(damping * (0.9 * diagonal + 0.1 * floor))
    return result


def cholesky(moments: Tensor, damping: float) -> Tensor:
    """Return the lower factor of the damped H, damped further if float32 needs it."""
    for _ in range(8):
        factor, failed = torch.linalg.cholesky_ex(damped(moments, damping))
        if not failed.any():
            return factor
        damping *= 10
    return torch.eye(moments.shape[1], device=moments.device).expand_as(moments)


def solve(moments: Tensor, target: Tensor, damping: float, pruned: Tensor) -> Tensor:
    """Return the V that minimizes V H V^T / 2 - V target^T in each row, and is zero where ``pruned``.

    Each pruned row has a system of its own. Conjugate gradients solve them all with the one factor of H.
    """
    factor = cholesky(moments, damping)
    if not pruned.any():
        return torch.cholesky_solve(target.mT, factor).mT
    moments, inverse, free = damped(moments, damping), torch.cholesky_inverse(factor), ~pruned
    result, direction, residual = torch.zeros_like(target), torch.zeros_like(target), target * free
    size = torch.ones_like(target[..., :1])
    for _ in range(_ITERATIONS):
        guess = (residual @ inverse).mul_(free)
        earlier, size = size, (residual * guess).sum(2, keepdim=True)
        direction = guess.addcmul_(direction, (size / earlier).nan_to_num_(0, 0, 0))
        change = (direction @ moments).mul_(free)
        step = (size / (direction * change).sum(2, keepdim=True)).nan_to_num_(0, 0, 0)
        result, residual = result.addcmul_(step, direction), residual.addcmul_(step, change, value=-1)
    return result


def round_with_feedback(steps: Tensor, low: Tensor, high: Tensor, moments: Tensor, damping: float) -> Tensor:
    """Return values within ``low..high`` that round to good codes for weights in ``steps`` (GPTQ; Frantar, 2023).

    With H = L L^T the error is |(steps - codes) L|^2. Column j of L involves only the inputs from j on, so going from
    the last input to the first, each is rounded to cancel the error of those after it. The inputs are sorted so that
    those with the largest second moments are rounded first.
    """
    order = moments.diagonal(dim1=1, dim2=2).sum(0).argsort()
    factor = cholesky(moments[:, order][:, :, order], damping)
    feedback = factor / factor.diagonal(dim1=1, dim2=2)[:, None]
    # Inputs first, so that each step works on contiguous memory.
    steps, low, high = (each.expand_as(steps).mT[:, order].contiguous() for each in (steps, low, high))
    targets, errors = steps.clone(), torch.zeros_like(steps)
    for end in range(steps.shape[1], 0, -_BLOCK):
        start = max(0, end - _BLOCK)
        for column in range(end - 1, start - 1, -1):
            code = targets[:, column].clamp_(low[:, column], high[:, column]).round()
            error = torch.sub(steps[:, column], code, out=errors[:, column])
            targets[:, start:column].addcmul_(feedback[:, column, start:column, None], error[:, None])
        targets[:, :start] += feedback[:, start:end, :start].mT @ errors[:, start:end]
    return targets[:, order.argsort()].mT
