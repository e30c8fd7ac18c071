"""A random projection of a model's outputs. With its gradient g, E[(g . e)^2] is the relative error that e causes."""

from typing import Any

import torch
from torch import Tensor

from fxquant.utils.metrics import error_weights
from fxquant.utils.trees import float_tensors


def project(outputs: Any, generator: torch.Generator) -> Tensor:
    """Return the sum of the outputs times random signs. All outputs count alike, as do an output's channel groups."""
    terms = []
    for y in float_tensors(outputs):
        if y.requires_grad:
            signs = torch.randint(2, y.shape, generator=generator).to(y.device) * 2 - 1
            terms.append((y * (signs * error_weights(y))).sum())
    return torch.stack(terms).sum() / len(terms) ** 0.5 if terms else torch.zeros(())


def back_propagate(outputs: Any, handle: Tensor, generator: torch.Generator, share: float) -> None:
    """Run the backward pass to ``handle``, for its hooks. Squared gradients come out multiplied by ``share``."""
    if (projection := project(outputs, generator)).requires_grad:
        torch.autograd.grad(projection * share**0.5, handle, allow_unused=True)
