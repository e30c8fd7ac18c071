"""The activations that fused kernels can apply, by their names in ``torch.nn.functional``."""

import math

from torch import nn

BOUNDS = {None: (-math.inf, math.inf), "relu": (0.0, math.inf), "relu6": (0.0, 6.0)}  # Those that only clamp.
NAMES: dict[type, str] = {nn.ReLU: "relu", nn.ReLU6: "relu6", nn.SiLU: "silu", nn.Hardswish: "hardswish"}
