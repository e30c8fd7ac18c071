"""Other inputs than the example: other values, and other sizes on each dynamic axis."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fxquant.deploy.axes import Size
from fxquant.deploy.conditions import Condition

_MOST_OF_TORCH = 4  # How many of the bounds that torch's own operators have assumed are tried.


@dataclass(frozen=True)
class Trial:
    """Changes of one size. The first that the model takes is tried. If it takes none, ``aim`` stays unchecked."""

    changes: Sequence[tuple[Size, int]]
    aim: str | None = None


def size_trials(
    inputs: Mapping[str, Tensor], sizes: Sequence[Size], conditions: Sequence[Condition]
) -> Iterator[Trial]:
    """Yield the other side of each condition, near and far, and then a larger size, a smaller one, 1 and 0."""
    for condition in (each for each in conditions if each.source):
        changes = list(condition.violations(sizes, inputs))
        yield Trial(changes[:6], f"sizes that break {condition}")
        # Just beyond a limit, both sides may still give the same.
        yield Trial(sorted(changes, key=lambda change: -abs(change[1] - change[0].of(inputs)))[:3])
    for size in sizes:
        n = size.of(inputs)
        larger = [n + size.step, *(size.at_least(n + each) for each in (2, 4, 8)), size.at_least(2 * n)]
        smaller = [each for each in (n - size.step, size.at_least(n // 2)) if each > 1]
        for lengths in (larger, smaller, [1], [0]):
            yield Trial([(size, each) for each in dict.fromkeys(lengths) if each != n and size.allows(each)])
    firsts = (next(each.violations(sizes, inputs), None) for each in conditions if not each.source)
    for change in list(dict.fromkeys(filter(None, firsts)))[:_MOST_OF_TORCH]:
        yield Trial([change])


def other_values(inputs: Mapping[str, Tensor], integers: bool = True) -> dict[str, Tensor]:
    """Return inputs of the same shapes and kinds as the given ones, with other values."""
    generator = torch.Generator().manual_seed(0)
    varied = {name for name, x in inputs.items() if x.numel() and (integers or x.is_floating_point())}
    return {name: _varied(x, generator) if name in varied else x for name, x in inputs.items()}


def _varied(x: Tensor, generator: torch.Generator) -> Tensor:
    if x.is_complex():
        return x * 0.5j
    flat = x.flatten()
    low, high = flat.min(), flat.max()
    if x.is_floating_point() and low == high:
        return (0.5 + torch.rand(x.shape, generator=generator) / 2) * (low if low else 1)
    if low == high and not 0 <= low.item() <= 1:
        return x - 1  # A position or a length, which must not grow beyond its limit.
    if bool(((flat == low) | (flat == high)).all()):  # A mask. Flipping its last column hides no whole row.
        low, high = (torch.zeros_like(low), torch.ones_like(high)) if low == high else (low, high)
        result = torch.atleast_1d(x).clone()
        result[..., -1] = torch.where(result[..., -1] == low, high, low)
        return result.reshape(x.shape)
    shuffled = flat[torch.randperm(len(flat), generator=generator)].reshape(x.shape)
    if not x.is_floating_point():
        return shuffled
    is_mask = ~(torch.maximum(x.abs(), shuffled.abs()) < 9e3) & (torch.minimum(x, shuffled) < -9e3)
    return torch.where(is_mask, x, x.lerp(shuffled, 0.25))
