"""Dynamic axes: their names, the sizes that they may take, and the example at other sizes."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.export import Dim

from fxquant.errors import ConfigError, unknown

DynamicAxes = Mapping[str, Mapping[int, str | Dim] | Sequence[int]]


@dataclass(frozen=True)
class Size:
    """A dynamic size, and the inputs' axes that have it. It goes in steps of ``step`` from ``low`` to ``high``."""

    label: str
    places: tuple[tuple[str, int], ...] = ()
    low: int = 0
    high: int | None = None
    step: int = 1

    def allows(self, size: int) -> bool:
        return size >= self.low and (self.high is None or size <= self.high) and not (size - self.low) % self.step

    def at_least(self, size: int) -> int:
        """Return the first allowed size from ``size`` on, or else the last one."""
        steps = max(0, -((self.low - size) // self.step))
        return self.low + self.step * (steps if self.high is None else min(steps, (self.high - self.low) // self.step))

    def of(self, inputs: Mapping[str, Tensor]) -> int:
        name, axis = self.places[0]
        return inputs[name].shape[axis]


def named_axes(dynamic_axes: DynamicAxes | None, tensors: Mapping[str, Tensor]) -> dict[str, dict[int, Size]]:
    """Return ``dynamic_axes`` checked, with every axis named and counted from the front."""
    found: dict[str, dict[int, Size]] = {}
    for name, axes in (dynamic_axes or {}).items():
        if name not in tensors:
            raise unknown("tensor in dynamic_axes", name, tensors)
        labels = axes if isinstance(axes, Mapping) else {a: f"{name}_axis_{a}" if a else "batch" for a in axes}
        rank = tensors[name].dim()
        if not all(isinstance(axis, int) and -rank <= axis < rank for axis in labels):
            raise ConfigError(f"dynamic_axes gives axes {list(labels)} for {name!r}, which has {rank} axes.")
        found[name] = {axis % rank: _size(label) for axis, label in labels.items()}
    return found


def _size(given: str | Dim) -> Size:
    if isinstance(given, str):
        return Size(given)
    if not isinstance(given, Dim):
        raise ConfigError(f"dynamic_axes takes a name or a named torch.export.Dim for each axis, not {given!r}.")
    # A multiple, such as 4 * Dim("n"), holds the function that gives it from its root.
    root, function = getattr(given, "root", given), getattr(given, "fn", int)
    high = function(root.max) if isinstance(root.max, int) else None
    return Size(given.__name__.replace(" ", ""), (), function(root.min), high, function(1) - function(0))


def input_sizes(axes: Mapping[str, Mapping[int, Size]], inputs: Mapping[str, Tensor]) -> list[Size]:
    """Return the dynamic sizes of ``inputs``. Axes share one if they have the same name and the same length."""
    sizes: dict[str, Size] = {}
    for name, tensor in inputs.items():
        for axis, size in axes.get(name, {}).items():
            if not size.allows(tensor.shape[axis]):
                raise ConfigError(
                    f"Axis {axis} of {name!r} has the size {tensor.shape[axis]} in the example, which dynamic_axes "
                    f"does not allow for {size.label!r}. Change one of the two."
                )
            if size.label in sizes and sizes[size.label].of(inputs) != tensor.shape[axis]:
                size = replace(size, label=f"{name}_axis_{axis}")
            size = sizes.get(size.label, size)
            sizes[size.label] = replace(size, places=(*size.places, (name, axis)))
    return list(sizes.values())


def _resized(inputs: Mapping[str, Tensor], lengths: Mapping[Size, int]) -> dict[str, Tensor]:
    """Return ``inputs`` cut or repeated to other lengths. An empty one is filled with ones."""
    result = dict(inputs)
    for size, length in lengths.items():
        for name, axis in size.places:
            x = result[name]
            if x.shape[axis]:
                result[name] = x.index_select(axis, torch.arange(length) % x.shape[axis])
            else:
                result[name] = x.new_ones(*x.shape[:axis], length, *x.shape[axis + 1 :])
    return result


def with_lengths(
    inputs: Mapping[str, Tensor], sizes: Sequence[Size], lengths: Mapping[Size, int]
) -> Iterator[dict[str, Tensor]]:
    """Yield ``inputs`` at ``lengths``, for a model that may tie other sizes to these.

    The sizes that equal one of them in the example may have to follow, and so may one that is the sum of two, as a
    mask is as long as a cache and the new tokens together.
    """
    now = {size: size.of(inputs) for size in sizes}
    others = [size for size in sizes if size not in lengths]
    equal = {other: length for other in others for size, length in lengths.items() if now[other] == now[size]}
    options = [dict(lengths), {**lengths, **equal}, *({**lengths, other: length} for other, length in equal.items())]
    for base in options[:2]:
        new = now | base
        options += [
            base | {total: new[first] + new[second]}
            for total in others
            for first in sizes
            for second in sizes
            if len({total, first, second}) == 3 and now[total] == now[first] + now[second]
        ]
    for index, option in enumerate(options):
        if option not in options[:index] and all(size.allows(length) for size, length in option.items()):
            yield _resized(inputs, option)
