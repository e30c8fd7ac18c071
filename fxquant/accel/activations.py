"""The activations that fused kernels can apply, by their names in ``torch.nn.functional``."""

import functools
import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

BOUNDS = {None: (-math.inf, math.inf), "relu": (0.0, math.inf), "relu6": (0.0, 6.0)}  # Those that only clamp.
NAMES: dict[type, str] = {nn.ReLU: "relu", nn.ReLU6: "relu6", nn.SiLU: "silu", nn.Hardswish: "hardswish"}

Activation = Tensor | str


@functools.cache
def for_kernel(name: str | None, device: torch.device) -> Activation:
    """Return the name of a smooth activation, or the two bounds of one that clamps: those share one compilation."""
    if name is not None and name not in BOUNDS:
        return name
    with torch.inference_mode(False):
        return torch.tensor(BOUNDS[name], dtype=torch.float32, device=device)


def activated(z: Tensor, activation: Activation) -> Tensor:
    return getattr(F, activation)(z) if isinstance(activation, str) else z.clamp(activation[0], activation[1])
