"""The masks by which pruning tools compute a layer's weight from a dense parameter."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize


class MaskedWeight(NamedTuple):
    """A weight that is ``parameter * mask``, with a mask of zeros and ones."""

    parameter: Tensor
    mask: Tensor


@torch.no_grad()
def masked_weight(layer: nn.Module, weight: Tensor) -> MaskedWeight | None:
    """Return the parts of ``weight``, if ``torch.nn.utils.prune`` or a parametrization makes it by a fixed mask."""
    mask: Tensor | None
    if parametrize.is_parametrized(layer, "weight"):
        steps = layer.get_submodule("parametrizations.weight")
        # In train mode, a parametrization may draw random numbers or update its state when it is called.
        if (parameter := steps._parameters.get("original")) is None or any(each.training for each in steps.modules()):
            return None
        mask = torch.ones_like(parameter)
        for step in steps.children():
            mask = step(mask)
    else:
        parameter, mask = layer._parameters.get("weight_orig"), layer._buffers.get("weight_mask")
    if parameter is None or mask is None or not parameter.shape == mask.shape == weight.shape:
        return None
    is_mask = bool(((mask == 0) | (mask == 1)).all()) and torch.equal(parameter * mask, weight)
    return MaskedWeight(parameter, mask.to(parameter.dtype)) if is_mask else None
