"""A random projection of a model's outputs. With its gradient g, E[(g . e)^2] is the relative error that e causes."""

import torch
from torch import Tensor

from fxquant.utils.metrics import error_weights
from fxquant.utils.trees import float_tensors


class Projection:
    """Back-propagates random projections of outputs to the hooks of activations. No weight needs a gradient."""

    def __init__(self) -> None:
        self.generator = torch.Generator().manual_seed(0)
        self._zero = torch.zeros((), requires_grad=True)

    def track(self, x: Tensor) -> Tensor:
        """Return a copy of ``x`` that the backward pass reaches."""
        return x + self._zero.to(x)

    def of(self, outputs: object) -> Tensor:
        """Return the sum of the outputs times random signs. All outputs count alike, as do their channel groups."""
        sums = []
        for y in float_tensors(outputs):
            if y.requires_grad:
                signs = torch.randint(2, y.shape, generator=self.generator).to(y.device) * 2 - 1
                sums.append((y * (signs * error_weights(y))).sum())
        return torch.stack(sums).sum() / len(sums) ** 0.5 if sums else torch.zeros(())

    def backward(self, outputs: object, share: float = 1) -> None:
        """Run the backward pass to the tracked tensors. Squared gradients come out multiplied by ``share``."""
        if (projection := self.of(outputs)).requires_grad:
            torch.autograd.grad(projection * share**0.5, self._zero, allow_unused=True)
