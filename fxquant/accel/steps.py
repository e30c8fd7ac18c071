"""The steps that can be fused, and the kernels that run a routine of them, forwards and backwards.

A routine is a tuple of the names in ``STEPS``. A kernel takes its tensor as [blocks, rows, channels], and then the
arguments of all steps in their order. It computes in float32 and rounds to the tensor's type once, at the end.
Every sum is taken within each block first. That keeps a CPU's loop in its cache, and gives all cores of a GPU work.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fxquant.accel.compiler import BackwardKernel, Kernel
from fxquant.fake_quantize.rounding import fake_quantize, gradient_terms, rounded
from fxquant.observer.range_only import follow
from fxquant.scheme import SMALLEST_SCALE, Grid

Routine = tuple[str, ...]
aten = torch.ops.aten


class Step(NamedTuple):
    """Both functions take the step's input and its arguments. ``backward`` takes the gradient before them."""

    forward: Callable[..., Tensor]
    backward: Callable[..., Tensor]
    arguments: int = 0


def _compiles_for_cpu(x: Tensor) -> bool:
    return torch.compiler.is_compiling() and x.is_cpu


def _hoisted(*values: Tensor) -> Sequence[Tensor]:
    """Have a CPU compute small tensors before a kernel's loop, and not in it. On a GPU that would cost a launch."""
    return torch.stack(values).unbind() if _compiles_for_cpu(values[0]) else values


def grid_of(scale: Tensor, zero_point: Tensor, limits: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return the scale, the zero point, and the lowest and highest code, as ``FakeQuantize.grid`` makes them.

    ``limits`` holds those two codes, the largest scale, the gradient scale, and what makes a code a uint8.
    """
    scale, zero_point = _hoisted(scale.abs().clamp_min_(SMALLEST_SCALE).clamp_max_(limits[2]), zero_point.round())
    return scale, zero_point, limits[0], limits[1]


def round_with_autograd(z: Tensor, learned: Tensor | None, *arguments: Tensor) -> Tensor:
    """Return the result of the step "round", in a form that can be differentiated twice. It reads from the device."""
    scale, zero_point, low, high = grid_of(*arguments)
    return fake_quantize(z, Grid(scale, zero_point, int(low), int(high)), learned, float(arguments[2][3]))


def _passes(grad: Tensor, *_: Tensor) -> Tensor:
    return grad


def _with_option(function: Callable[..., Tensor], **option: str) -> Callable[..., Tensor]:
    return lambda *tensors: function(*tensors, **option)


def _normal_distribution(z: Tensor) -> tuple[Tensor, Tensor]:
    """Return the standard normal's distribution function and its density, from one exponential.

    This is formula 26.2.17 of Abramowitz and Stegun, which is within 1e-7. torch's vectorized erf is the same
    approximation, but calls a library for its exponential, which makes a kernel half as slow again.
    """
    t, density = 1 / (1 + 0.2316419 * z.abs()), (z * z * -0.5).exp() * 0.3989422804
    tail = density * t * (0.31938153 + t * (-0.356563782 + t * (1.781477937 + t * (-1.821255978 + t * 1.330274429))))
    return torch.where(z < 0, tail, 1 - tail), density


def _gelu(z: Tensor) -> Tensor:
    return z * _normal_distribution(z)[0] if _compiles_for_cpu(z) else F.gelu(z)


def _gelu_backward(grad: Tensor, z: Tensor) -> Tensor:
    if not _compiles_for_cpu(z):
        return aten.gelu_backward(grad, z)
    share, density = _normal_distribution(z)
    return grad * (share + z * density)


STEPS: dict[str, Step] = {
    # Batch normalization with the result of ``statistics``. It comes first, and ``backward`` does its gradient.
    "norm": Step(lambda z, vectors: (z * vectors[0]).add_(vectors[1]), _passes, 1),
    # A range observer's three buffers, and its smoothing scale or None.
    "range": Step(lambda z, *_: z, _passes, 4),
    # The other operand has the tensor's shape. A gate has one row for each block.
    "add": Step(lambda z, other: z + other, _passes, 1),
    "multiply": Step(lambda z, other: z * other, lambda grad, z, other: grad * other, 1),
    # A constant, or one for each channel.
    "scale": Step(lambda z, factor: z * factor, lambda grad, z, factor: grad * factor, 1),
    "shift": Step(lambda z, offset: z + offset, _passes, 1),
    "relu": Step(F.relu, lambda grad, z: aten.threshold_backward(grad, z, 0)),
    "relu6": Step(F.relu6, lambda grad, z: aten.hardtanh_backward(grad, z, 0, 6)),
    "silu": Step(F.silu, aten.silu_backward),
    "hardswish": Step(F.hardswish, aten.hardswish_backward),
    "hardsigmoid": Step(F.hardsigmoid, aten.hardsigmoid_backward),
    "sigmoid": Step(torch.sigmoid, lambda grad, z: aten.sigmoid_backward(grad, z.sigmoid())),
    "gelu": Step(_gelu, _gelu_backward),
    "gelu_tanh": Step(_with_option(F.gelu, approximate="tanh"), _with_option(aten.gelu_backward, approximate="tanh")),
    # A routine rounds at most once. ``backward`` does this gradient too.
    "round": Step(lambda z, *grid: rounded(z, *grid_of(*grid)), _passes, 3),
    # After "round", with its arguments: also return the codes as uint8.
    "encode": Step(lambda z, *_: z, _passes),
}


def with_arguments[T](routine: Routine, arguments: Sequence[T]) -> list[tuple[str, Sequence[T]]]:
    """Return each step's name with its share of ``arguments``."""
    steps, start = [], 0
    for name in routine:
        steps.append((name, arguments[start : (start := start + STEPS[name].arguments)]))
    return steps


def _widened(x: Tensor, routine: Routine) -> Tensor:
    """Return ``x`` in float32. For a CPU, a term per block makes the compiler put the block's sums into its loop."""
    if not _compiles_for_cpu(x) or "multiply" in routine:
        return x.float()
    return x + (torch.arange(len(x)) < 0).float()[:, None, None]


@Kernel
def statistics(
    x: Tensor, gamma: Tensor, beta: Tensor, running_mean: Tensor, running_var: Tensor, settings: Tensor
) -> Tensor:
    """Update a BN's running statistics. Return the rows a, b, mean and 1 / std, with which the BN is x * a + b."""
    first = x[:, 0].float()  # Subtracting a block's first row keeps its squares small.
    deviations = x - first[:, None]
    offsets = deviations.mean(1)
    means, variances = first + offsets, deviations.square_().mean(1) - offsets.square()
    mean = means.mean(0)
    variance = (variances + (means - mean).square()).mean(0).clamp_min(0)
    count, momentum, eps = x.shape[0] * x.shape[1], settings[0], settings[1]
    running_mean.copy_(running_mean * (1 - momentum) + mean * momentum)
    running_var.copy_(running_var * (1 - momentum) + variance * count / (count - 1) * momentum)
    inverse_std = (variance + eps).rsqrt()
    a = gamma * inverse_std
    return torch.stack([a, beta - mean * a, mean, inverse_std])


@Kernel
def forward(x: Tensor, routine: Routine, *arguments: Tensor) -> tuple[Tensor, ...]:
    """Update the ranges. Return the result, unless it is ``x`` itself, and then any codes."""
    z, steps = _widened(x, routine) if "range" in routine else x.float(), with_arguments(routine, arguments)
    ranges, codes = [], []
    for index, (name, own) in enumerate(steps):
        if name == "range":
            seen = z if own[3] is None else z * own[3]
            ranges.append((seen.amin((1, 2)), seen.amax((1, 2)), own[:3]))
        elif name == "encode":
            scale, zero_point, *_ = grid_of(*(grid := steps[index - 1][1]))
            codes.append((z / scale).add_(zero_point + grid[2][4] + 0.5).to(torch.uint8))
        z = STEPS[name].forward(z, *own)
    results = () if len(ranges) == len(routine) else (z.to(x.dtype), *codes)
    for lows, highs, buffers in ranges:
        follow(lows.amin(), highs.amax(), *buffers)
    return results


@Kernel
def decoded(codes: Tensor, dtype: torch.dtype, *grid: Tensor) -> Tensor:
    """Return the result of a routine from its codes and the arguments of its rounding."""
    scale, zero_point, *_ = grid_of(*grid)
    return codes.float().sub_(zero_point + grid[2][4]).mul_(scale).to(dtype)


@BackwardKernel
def backward(x: Tensor, grad: Tensor, routine: Routine, *arguments: Tensor) -> tuple[Tensor, ...]:
    """Return the gradients of ``x``, of BN's gamma and beta as rows, of the other operand and of the scale, if any."""
    steps = with_arguments(routine, arguments)
    by_channel = "norm" in routine or any(name == "multiply" and own[0].shape[1] < x.shape[1] for name, own in steps)
    inputs = [x.float() if by_channel else _widened(x, routine)]
    for name, own in steps[:-1]:
        inputs.append(STEPS[name].forward(inputs[-1], *own))
    grad, of_norm, of_other, of_scale = grad.float(), [], [], []
    for (name, own), z in reversed(list(zip(steps, inputs, strict=True))):
        if name == "round":
            grad, terms = gradient_terms(z, *grid_of(*own), grad)
            of_scale, grid = [terms.sum(1) if by_channel else terms.sum((1, 2))], own  # In the loop of the other sums.
        elif name == "add":
            of_other = [grad.to(x.dtype)]
        elif name == "multiply":
            of_other = [(grad * z).sum_to_size(own[0].shape).to(x.dtype)]
        elif name == "norm":
            grad, sums = _through_norm(z, grad, own[0], of_scale)
            of_norm, of_scale = [sums], [sums[2:] for _ in of_scale]
        grad = STEPS[name].backward(grad, z, *own)
    of_scale = [each.sum(0).sum() * grid[0].sign() * grid[2][3] for each in of_scale]
    return grad.to(x.dtype), *of_norm, *of_other, *of_scale


def _through_norm(x: Tensor, grad: Tensor, vectors: Tensor, others: list[Tensor]) -> tuple[Tensor, Tensor]:
    """Return the gradient of a BN's input, and as rows those of gamma and beta and the sums of ``others``.

    dx = a * (grad - mean(grad) - normalized * mean(grad * normalized))
    """
    a, _, mean, inverse_std = vectors
    # As one tensor, the sums over all blocks take one launch.
    sums = torch.stack([(x - mean).mul_(grad).sum(1) * inverse_std, grad.sum(1), *others], 1).sum(0)
    share = -a / (x.shape[0] * x.shape[1])
    slope = share * sums[0] * inverse_std
    slope, offset = _hoisted(slope, share * sums[1] - slope * mean)
    return (grad * a).addcmul_(x, slope).add_(offset), sums
