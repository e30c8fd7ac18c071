"""The example call from which a model is exported, and the names of its inputs."""

import copy
import enum
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor, nn

from fxquant.errors import ConfigError, ExportError
from fxquant.utils.batches import Arguments, arguments
from fxquant.utils.trees import holds, leaves_in, map_leaves, named_tensors, tensors_in, to_device


@dataclass(frozen=True)
class ExampleCall:
    """A call of the model. ``inputs`` are the graph's: the tensors of the arguments, and then those of the state."""

    structure: Arguments
    inputs: dict[str, Tensor]
    method: str | None = None  # The entry point, if it is not forward.
    state: dict[str, object] = field(default_factory=dict)  # The attributes that a call reads and writes, by path.
    written: tuple[int, ...] = ()  # The positions of the inputs whose values after the call are outputs.
    notes: tuple[str, ...] = ()  # Where the graph does less than the call.
    start: dict[str, Tensor] = field(default_factory=dict)  # The model's own state. ``inputs`` are one call later.

    @classmethod
    def build(
        cls,
        model: nn.Module,
        shapes: Mapping[str, Sequence[int]] | None,
        example: object,
        names: Sequence[str] | None = None,
        method: str | None = None,
    ) -> "ExampleCall":
        """Return the call for an example, or for random inputs of ``shapes``. ``with_state`` completes it."""
        entry = entry_point(model, method)
        if example is not None:
            args, kwargs = to_device(arguments(entry, example, labelled=False), None)
            for key, value in example.items() if isinstance(example, Mapping) and not args else ():
                if key not in kwargs and holds(value, (Tensor, np.ndarray)):
                    raise ExportError(
                        f"The example has the key {key!r}, which {method or 'forward'} does not take, so it cannot be "
                        "an input of the file. Rename it or leave it out."
                    )
        elif not shapes:
            raise ConfigError("Give input_shape_dict, such as {'x': [1, 3, 224, 224]}, or dummy_input.")
        elif isinstance(shapes, Mapping):
            args, kwargs = bound(entry, {name: random_input(name, shape) for name, shape in shapes.items()})
        else:
            raise ConfigError("input_shape_dict must map names to shapes. Pass tensors as dummy_input=.")
        given = by_parameter(positional_parameters(entry), args, kwargs)
        numbers = [name for argument, value in given.items() for name in _fixed_numbers(argument, value)]
        found = named_tensors(given, objects=True)
        names = choose_names(names or (list(shapes) if shapes else None), list(found), "input")
        tensors = [x.detach().to("cpu", torch.float32 if x.is_floating_point() else None) for x in found.values()]
        note = f"The file has the example's values of {', '.join(numbers)}, since only tensors become inputs."
        return cls((args, kwargs), dict(zip(names, tensors, strict=True)), method, notes=(note,) * bool(numbers))

    @property
    def argument_names(self) -> list[str]:
        """The names of the inputs that are not state."""
        return list(self.inputs)[: len(self.inputs) - len(list(tensors_in(self.state, "")))]

    def starting_state(self) -> dict[str, Tensor]:
        """Return the state inputs with which the graph goes on from where the model is."""
        for name in self.inputs.keys() - {*self.argument_names, *self.start}:
            raise ExportError(
                f"The model makes or reshapes {name!r} in its first call, so the file has no value to start it from. "
                "Give that buffer its full shape in __init__, or call the model once before."
            )
        return self.start

    def filled(self, tensors: Sequence[Tensor]) -> tuple[Arguments, dict[str, object]]:
        """Return new arguments and state that hold ``tensors``. Writing to them leaves the user's objects alone."""
        remaining = iter(tensors)

        def fill(leaf: object) -> object:
            return next(remaining) if isinstance(leaf, Tensor) else _own_copy(leaf)

        return map_leaves(fill, self.structure, objects=True), map_leaves(fill, self.state)


def entry_point(model: nn.Module, method: str | None) -> Callable[..., object]:
    entry = getattr(model, method or "forward", None)
    if not callable(entry):
        raise ConfigError(f"The {type(model).__name__} has no method {method!r}. Check the name.")
    return entry


def positional_parameters(entry: Callable[..., object]) -> list[str]:
    parameters = inspect.signature(entry).parameters.values()
    return [each.name for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]


def by_parameter(parameters: Sequence[str], args: Sequence[object], kwargs: Mapping[str, object]) -> dict[str, object]:
    """Return all arguments by name. Those beyond the named ``parameters`` are numbered."""
    return dict(zip([*parameters, *(f"input_{i}" for i in range(len(args)))], args, strict=False)) | dict(kwargs)


def bound(entry: Callable[..., object], tensors: dict[str, Tensor]) -> Arguments:
    """Return tensors as arguments: by keyword if their names are those of other parameters than the first ones."""
    known = inspect.signature(entry).parameters.keys()
    by_keyword = tensors.keys() <= known and list(tensors) != positional_parameters(entry)[: len(tensors)]
    return ((), tensors) if by_keyword else (tuple(tensors.values()), {})


def _fixed_numbers(argument: str, value: object) -> list[str]:
    """Return the Python numbers in an argument, which the graph will hold as constants. Raise if it would hold data."""
    leaves = named_leaves(value, argument)
    for name, leaf in leaves:
        if not isinstance(leaf, Tensor) and holds(leaf, (Tensor, np.ndarray)):
            raise ExportError(
                f"The argument {argument!r} holds data that cannot become an input of the file: {name!r} is a "
                f"{type(leaf).__name__}. Pass tensors, in lists, dicts, dataclasses or a class that is registered with "
                "torch's pytree."
            )
    return [repr(name) for name, leaf in leaves if is_number(leaf)]


def named_leaves(value: object, name: str) -> list[tuple[str, object]]:
    """Return the leaves of a value, also those inside objects. A value that holds itself is one leaf."""
    try:
        return list(leaves_in(value, name, objects=True))
    except RecursionError:
        return [(name, value)]


def is_number(value: object) -> bool:
    return isinstance(value, int | float | np.number) and not isinstance(value, bool | enum.Enum)


def _own_copy(leaf: object) -> object:
    """Return a copy of an object that the model might fill, such as an empty cache."""
    if callable(leaf) or not getattr(leaf, "__dict__", None):
        return leaf
    try:
        return copy.deepcopy(leaf)
    except TypeError:  # It holds a lock or a file.
        return copy.copy(leaf)


def random_input(name: str, shape: Sequence[int]) -> Tensor:
    if not isinstance(shape, Sequence) or not all(isinstance(size, int) and size >= 0 for size in shape):
        raise ConfigError(f"The shape of {name!r} must list sizes, not {shape!r}. Use dynamic_axes for free ones.")
    return torch.rand(tuple(shape), generator=torch.Generator().manual_seed(0))


def choose_names(given: Sequence[str] | None, defaults: list[str], what: str, fewest: int | None = None) -> list[str]:
    """Return the given names, or the defaults. Beyond the first ``fewest``, tensors may keep their default names."""
    names = [given] if isinstance(given, str) else list(given or defaults)
    complete = names + defaults[len(names) :]
    if not (fewest or len(defaults)) <= len(names) <= len(defaults) or len(set(complete)) != len(complete):
        raise ConfigError(
            f"The model has {len(defaults)} {what} tensors, which need as many distinct names, not {names}."
        )
    return complete
