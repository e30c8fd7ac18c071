"""The steps that can be fused, and the kernels that run a program of them, forwards and backwards.

A program is a tuple of the names in ``STEPS``. A kernel takes its tensor as [blocks, rows, channels], and then the
arguments of all steps in their order. It computes in float32 and rounds to the tensor's type once, at the end.
Every sum is taken within each block first. That keeps a CPU's loop in its cache, and gives all cores of a GPU work.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fxquant.accel.compiler import BackwardKernel, Kernel
from fxquant.fake_quantize.rounding import fake_quantize, gradient_terms, learned_gradient, rounded
from fxquant.observer.range_only import follow
from fxquant.scheme import SMALLEST_SCALE, Grid

Program = tuple[str, ...]
_Tensors = Sequence[Tensor]
_ELEMENTS_IN_CACHE = 1 << 17
aten = torch.ops.aten


class Step(NamedTuple):
    """Both functions take the step's input and its arguments. ``backward`` takes the gradient before them."""

    forward: Callable[..., Tensor]
    backward: Callable[..., Tensor]
    arguments: int = 0


def grid_of(scale: Tensor, zero_point: Tensor, limits: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return the scale, the zero point, and the lowest and highest code, as ``FakeQuantize.grid`` makes them.

    ``limits`` holds those two codes, the largest scale, the gradient scale, and what makes a code a uint8.
    """
    return scale.abs().clamp_min_(SMALLEST_SCALE).clamp_max_(limits[2]), zero_point.round(), limits[0], limits[1]


def round_with_autograd(z: Tensor, learned: Tensor | None, *arguments: Tensor) -> Tensor:
    """Return the result of the step "round", in a form that can be differentiated twice. It reads from the device."""
    scale, zero_point, low, high = grid_of(*arguments)
    return fake_quantize(z, Grid(scale, zero_point, int(low), int(high)), learned, float(arguments[2][3]))


def _passes(grad: Tensor, *_: Tensor) -> Tensor:
    return grad


def _with_option(function: Callable[..., Tensor], **option: str) -> Callable[..., Tensor]:
    return lambda *tensors: function(*tensors, **option)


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
    "gelu": Step(F.gelu, aten.gelu_backward),
    "gelu_tanh": Step(_with_option(F.gelu, approximate="tanh"), _with_option(aten.gelu_backward, approximate="tanh")),
    # A program rounds at most once. ``backward`` does this gradient too.
    "round": Step(lambda z, *grid: rounded(z, *grid_of(*grid)), _passes, 3),
    # After "round", with its arguments: also return the codes as uint8.
    "encode": Step(lambda z, *_: z, _passes),
}


def with_arguments[T](program: Program, arguments: Sequence[T]) -> list[tuple[str, Sequence[T]]]:
    """Return each step's name with its share of ``arguments``."""
    steps, start = [], 0
    for name in program:
        steps.append((name, arguments[start : (start := start + STEPS[name].arguments)]))
    return steps


def by_blocks(function: Callable[..., _Tensors], *tensors: Tensor) -> _Tensors:
    """Return the results of a function that treats each block by itself.

    Uncompiled on a CPU, it gets a few blocks at a time, so that its temporary tensors stay in the cache.
    """
    x = tensors[0]
    if torch.compiler.is_compiling() or not x.is_cpu:
        return function(*tensors)
    count = max(1, _ELEMENTS_IN_CACHE * torch.get_num_threads() // x[0].numel())
    if len(x) <= 2 * count:
        return function(*tensors)
    results: list[Tensor] = []
    for start in range(0, len(x), count):
        part = slice(start, start + count)
        pieces = function(*[each[part] if each is not None and each.dim() == 3 else each for each in tensors])
        results = results or [_blank(each, x) for each in pieces]
        for result, piece in zip(results, pieces, strict=True):
            result[part] = piece
    return results


def _blank(piece: Tensor, x: Tensor) -> Tensor:
    """Return room for a result for all blocks, laid out as ``x`` if it has its shape."""
    if piece.shape[1:] == x.shape[1:]:
        return torch.empty_like(x, dtype=piece.dtype)
    return piece.new_empty(len(x), *piece.shape[1:])


def _block_moments(x: Tensor) -> _Tensors:
    """Return each block's mean and variance. Subtracting its first row keeps the squares small."""
    first = x[:, 0].float()
    deviations = x - first[:, None]
    mean = deviations.mean(1)
    return first + mean, deviations.square_().mean(1) - mean.square()


@Kernel
def statistics(
    x: Tensor, gamma: Tensor, beta: Tensor, running_mean: Tensor, running_var: Tensor, settings: Tensor
) -> Tensor:
    """Update a BN's running statistics. Return the rows a, b, mean and 1 / std, with which the BN is x * a + b."""
    means, variances = by_blocks(_block_moments, x)
    mean = means.mean(0)
    variance = (variances + (means - mean).square()).mean(0).clamp_min(0)
    count, momentum, eps = x.shape[0] * x.shape[1], settings[0], settings[1]
    running_mean.copy_(running_mean * (1 - momentum) + mean * momentum)
    running_var.copy_(running_var * (1 - momentum) + variance * count / (count - 1) * momentum)
    inverse_std = (variance + eps).rsqrt()
    a = gamma * inverse_std
    return torch.stack([a, beta - mean * a, mean, inverse_std])


def _forward_blocks(program: Program, x: Tensor, *arguments: Tensor) -> _Tensors:
    z, extremes, codes = x.float(), [], []
    steps = with_arguments(program, arguments)
    for index, (name, own) in enumerate(steps):
        if name == "range":
            seen = z if own[3] is None else z * own[3]
            extremes += [seen.amin((1, 2)), seen.amax((1, 2))]
        elif name == "encode":
            scale, zero_point, *_ = grid_of(*(grid := steps[index - 1][1]))
            codes.append((z / scale).add_(zero_point + grid[2][4] + 0.5).to(torch.uint8))
        z = STEPS[name].forward(z, *own)
    return *([] if set(program) == {"range"} else [z.to(x.dtype)]), *codes, *extremes


@Kernel
def forward(x: Tensor, program: Program, *arguments: Tensor) -> tuple[Tensor, ...]:
    """Update the ranges. Return the result, unless it is ``x`` itself, and then any codes."""
    results = list(by_blocks(functools.partial(_forward_blocks, program), x, *arguments))
    for name, own in reversed(with_arguments(program, arguments)):
        if name == "range":
            high, low = results.pop().amax(), results.pop().amin()
            follow(low, high, *own[:3])
    return tuple(results)


@Kernel
def decoded(codes: Tensor, dtype: torch.dtype, *grid: Tensor) -> Tensor:
    """Return the result of a program from its codes and the arguments of its rounding."""
    scale, zero_point, *_ = grid_of(*grid)
    return codes.float().sub_(zero_point + grid[2][4]).mul_(scale).to(dtype)


def _backward_blocks(program: Program, x: Tensor, grad: Tensor, *arguments: Tensor) -> _Tensors:
    """Return the gradient after any BN, each block's sums for BN and for the scale, and the other operand's gradient."""
    steps, inputs = with_arguments(program, arguments), [x.float()]
    for name, own in steps[:-1]:
        inputs.append(STEPS[name].forward(inputs[-1], *own))
    by_channel = "norm" in program or any(name == "multiply" and own[0].shape[1] < x.shape[1] for name, own in steps)
    grad, sums, of_other = grad.float(), [], []
    for (name, own), z in reversed(list(zip(steps, inputs, strict=True))):
        if name == "round":
            grad, terms = gradient_terms(z, *grid_of(*own), grad)
            sums = [terms.sum(1) if by_channel else terms.sum((1, 2))]  # In the loop of the other sums.
        elif name == "add":
            of_other = [grad.to(x.dtype)]
        elif name == "multiply":
            of_other = [(grad * z).sum_to_size(own[0].shape).to(x.dtype)]
        elif name == "norm":  # As one tensor, the sums of all blocks take one launch.
            sums = [torch.stack([(z - own[0][2]).mul_(grad).sum(1) * own[0][3], grad.sum(1), *sums], 1)]
        grad = STEPS[name].backward(grad, z, *own)
    return grad if program[0] == "norm" else grad.to(x.dtype), *sums, *of_other


def _through_norm(x: Tensor, grad: Tensor, a: Tensor, slope: Tensor, offset: Tensor) -> _Tensors:
    return [(grad * a).addcmul_(x, slope).add_(offset).to(x.dtype)]


@BackwardKernel
def backward(x: Tensor, grad: Tensor, program: Program, *arguments: Tensor) -> tuple[Tensor, ...]:
    """Return the gradients of ``x``, of BN's gamma and beta as rows, of the other operand and of the scale, if any.

    Through BN:  dx = a * (grad - mean(grad) - normalized * mean(grad * normalized))
    """
    of_x, *found = by_blocks(functools.partial(_backward_blocks, program), x, grad, *arguments)
    if program[0] == "norm":
        a, _, mean, inverse_std = arguments[0]
        found[0] = sums = found[0].sum(0)
        share = -a / (x.shape[0] * x.shape[1])
        slope = share * sums[0] * inverse_std
        (of_x,) = by_blocks(_through_norm, x, of_x, a, slope, share * sums[1] - slope * mean)
    for name, own in with_arguments(program, arguments):
        if name == "round":
            total = found[0][2].sum() if program[0] == "norm" else found.pop(0).sum(0).sum()
            found.append(learned_gradient(total, own[0].sign(), own[2][3]))
    return of_x, *found
