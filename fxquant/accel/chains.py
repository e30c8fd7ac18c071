"""A chain is a row of steps, each of which alone reads the result of the one before it:

    layer -> BN -> range observer -> residual addition -> activation -> quantizer

Any step may be absent. ``graphs.py`` makes two calls of a chain that starts with a layer, and one of any other.
By default the steps run one by one. A fast path decides call by call how many of them its kernel takes.
"""

import operator
from collections.abc import Callable
from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor, nn

from fxquant.accel.codes import Codes, decode
from fxquant.fake_quantize import FakeQuantize
from fxquant.nn import QuantizedLayer
from fxquant.utils.lowering import lowerable

# Each step is a role and its module, if it has one. The roles are "norm", "range", "round", "identity", ``PRODUCT``,
# the names of the additions, and the names of the activations in torch.nn.functional, with "gelu_tanh".
Tail = tuple[tuple[str, nn.Module | None], ...]
# A sum has the layout of its first operand, which in "radd" is the other one.
ADDITIONS: dict[str, Callable[..., Tensor]] = {"add": operator.add, "iadd": operator.iadd, "radd": lambda y, x: x + y}
PRODUCT = "mul"
NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)
ACTIVATIONS: dict[type, str] = {
    cls: cls.__name__.lower() for cls in (nn.ReLU, nn.ReLU6, nn.SiLU, nn.Hardswish, nn.GELU, nn.Sigmoid, nn.Hardsigmoid)
}


class Started(NamedTuple):
    """A layer's result, the steps that remain, and the function that takes both and the addition's other operand."""

    y: Tensor
    steps: Tail
    finish: Callable[[Tensor, Tail, object], Tensor | Codes]


@lowerable
def start_chain(
    layer: QuantizedLayer, x: Tensor | Codes, source: FakeQuantize | None, steps: Tail, feeds_chains: bool
) -> Started:
    """Run the layer. If only other chains read the result, as ``feeds_chains`` says, that may be ``Codes``."""
    return Started(layer(as_float(x), planned=True, source=source), steps, run_tail)


def finish_chain(started: Started, other: object = None) -> Tensor | Codes:
    return started.finish(started.y, started.steps, other)


def as_float(x: Tensor | Codes) -> Tensor:
    return decode(*x) if isinstance(x, Codes) else x


def run_step(y: Tensor, role: str, module: nn.Module | None, other: object) -> Tensor:
    if module is not None:
        return module(y)
    if role == "gelu_tanh":
        return F.gelu(y, approximate="tanh")
    if role == PRODUCT:
        return y * other  # type: ignore[operator]
    return ADDITIONS[role](y, other) if role in ADDITIONS else getattr(F, role)(y)


@lowerable
def run_tail(y: Tensor, steps: Tail, other: object = None) -> Tensor:
    """Run steps that follow no layer, or what remains of a chain."""
    for role, module in steps:
        y = run_step(y, role, module, other)
    return y


def is_identity(module: nn.Module | None) -> bool:
    """Return whether a step with the role "identity" is one in this call."""
    return not (isinstance(module, nn.Dropout) and module.training and module.p)


def with_own_activation(layer: QuantizedLayer, steps: Tail) -> Tail:
    return steps if layer.fused_activation is None else ((layer.fused_activation, None), *steps)
