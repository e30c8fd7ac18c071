"""Finds what a call remembers: the tensors that it writes, on the model or in its arguments.

A graph has no memory, so each such tensor becomes an input, and its new value an output. The first call may fill
caches, so the second one is compared with it. A third, from the second one's state, must repeat it: otherwise the model
remembers something else, such as a Python counter, and no graph would be right.
"""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fxquant.custom_quantizer.sites import Sites
from fxquant.deploy.flat import Flat, attempt, unquantized_copy
from fxquant.deploy.inputs import ExampleCall, is_number
from fxquant.errors import ExportError
from fxquant.observer.base import KeepsPrecision
from fxquant.utils.modules import join, plain_attributes
from fxquant.utils.trees import holds, leaves_in, map_tensors, named_outputs, named_tensors, tensors_in

_REMEDY = "Keep it in a buffer of the model, or pass it in and return it as a tensor."


@dataclass(frozen=True)
class _Snapshot:
    """A nested value at one moment."""

    tensors: dict[str, tuple[Tensor, int]]  # With their versions.
    values: dict[str, Tensor]
    numbers: dict[str, object]

    @classmethod
    def of(cls, value: object, name: str, objects: bool = False) -> "_Snapshot":
        tensors = named_tensors(value, name, objects)
        versions = {path: (x, 0 if x.is_inference() else x._version) for path, x in tensors.items()}
        numbers = {path: leaf for path, leaf in leaves_in(value, name, objects) if is_number(leaf)}
        return cls(versions, {path: x.detach().clone() for path, x in tensors.items()}, numbers)

    def replaced(self, later: "_Snapshot") -> list[str]:
        return [path for path, (x, _) in self.tensors.items() if later.tensors.get(path, (x,))[0] is not x]

    def written(self, later: "_Snapshot") -> list[str]:
        """Return the tensors that were written in place. A write through ``.data`` shows only in the values."""
        kept = [path for path, (x, _) in later.tensors.items() if self.tensors.get(path, (None,))[0] is x]
        return [
            path
            for path in kept
            if self.tensors[path][1] != later.tensors[path][1] or not _close(self.values[path], later.values[path], 0)
        ]

    def counted(self, later: "_Snapshot") -> list[str]:
        """Return the Python numbers that have changed."""
        return [path for path, number in self.numbers.items() if str(later.numbers.get(path, number)) != str(number)]


class _Reads(TorchFunctionMode):
    """Notes the tensors that others are computed from."""

    def __init__(self) -> None:
        super().__init__()
        self.ids: set[int] = set()

    def __torch_function__(
        self, func: Callable[..., object], types: object, args: Any = (), kwargs: Mapping[str, object] | None = None
    ) -> object:
        result = func(*args, **(kwargs or {}))
        if not isinstance(result, torch.Size | torch.dtype | torch.device):
            self.ids.update(id(x) for _, x in tensors_in((args, kwargs), ""))
        return result


def with_state(model: nn.Module, call: ExampleCall) -> ExampleCall:
    """Return ``call`` with the model's state among its inputs, and with all that it writes among its outputs."""
    model = unquantized_copy(model, share_parameters=False)
    start = _snapshots(model)
    call, first = _with_written_arguments(model, call)
    before, values = _snapshots(model), {path: value for path, value, _ in _attributes(model)}
    templates = {path: map_tensors(torch.clone, values[path]) for path in before if before[path].tensors}
    flat, reads = Flat(model, call), _Reads()
    # Reads matter only for a tensor that was replaced, and noting them turns torch's fast paths off.
    if any(path not in start or start[path].replaced(now) for path, now in before.items()):
        flat.context = lambda: reads
    second, after = flat.run(call.inputs), _snapshots(model)
    registered = {path for path, _, is_registered in _attributes(model) if is_registered}
    state, first_values, notes = {}, dict[str, Tensor](), list(call.notes)
    for path in [each for each in templates if each in after]:
        then, now = before[path], after[path]
        replaced = [each for each in then.replaced(now) if path in registered or id(then.tensors[each][0]) in reads.ids]
        if (replaced or then.written(now)) and then.tensors.keys() == now.tensors.keys() and not then.counted(now):
            state[path] = templates[path]
            if path in start and _fits(start[path], then, now):
                first_values |= start[path].values
            else:
                notes.append(
                    f"The model makes {path!r} in its first call. The file takes it as an input from the start."
                )
    if counters := [each for path in before if path in after for each in before[path].counted(after[path])]:
        notes.append(f"The model changes the Python number {counters[0]!r} in each call. The file has one value of it.")
    inputs, starting = dict(call.inputs), dict[str, Tensor]()
    for path, tensor in tensors_in(state, ""):
        inputs[name := f"{path}_state" if path in inputs else path] = tensor.detach()
        starting |= {name: first_values[path]} if path in first_values else {}
    written = (*call.written, *range(len(call.inputs), len(inputs)))
    call = replace(call, inputs=inputs, state=state, written=written, notes=tuple(notes), start=starting)
    second += [x for path in state for x in after[path].values.values()]
    if (state or not _all_close(first, second[: len(first)])) and not _all_close(second, Flat(model, call).run(inputs)):
        changed = [path for path, now in after.items() if path not in state and _differs(before.get(path), now)]
        what = ", ".join(map(repr, changed)) or "something"
        raise ExportError(
            f"The model remembers {what} from call to call, in a form that a file cannot carry. {_REMEDY}"
        )
    return call


def _with_written_arguments(model: nn.Module, call: ExampleCall) -> tuple[ExampleCall, list[Tensor]]:
    """Run the model once. Return the call with the inputs that it writes and does not return, and its results."""
    (args, kwargs), _ = call.filled([x.clone() for x in call.inputs.values()])
    given = {**{f"argument {index + 1}": each for index, each in enumerate(args)}, **kwargs}
    before = _Snapshot.of(given, "", objects=True)
    result = attempt(
        functools.partial(getattr(model, call.method) if call.method else model, *args, **kwargs), call.inputs
    )
    after, outputs = _Snapshot.of(given, "", objects=True), _checked_outputs(result)
    if counted := before.counted(after):
        raise ExportError(f"The model changes the Python number {counted[0]!r}, which a file cannot carry. {_REMEDY}")
    returned = {id(x) for x in outputs.values()}
    changed = {*before.replaced(after), *before.written(after), *(after.tensors.keys() - before.tensors.keys())}
    lost = [path for path, (x, _) in after.tensors.items() if path in changed and id(x) not in returned]
    # The first argument is the data, which code often normalizes in place.
    data = len(named_tensors(next(iter(given.values()), None), objects=True))
    positions = {path: index for index, path in enumerate(before.tensors) if index >= data}
    notes = list(call.notes)
    if names := [path for path in lost if path not in positions]:
        notes.append(
            f"The model writes into {names[0]!r}. The file does not: return that tensor if the caller needs it."
        )
    if names := [name for name, leaf in leaves_in(result, "") if is_number(leaf)]:
        notes.append(f"The result {names[0] or 'output'!r} is a Python number, so it is not an output of the file.")
    written = tuple(positions[path] for path in lost if path in positions)
    return replace(call, written=written, notes=tuple(notes)), [x.clone() for x in outputs.values()]


def _checked_outputs(result: object) -> dict[str, Tensor]:
    try:
        leaves = list(leaves_in(result, "", objects=True))
    except RecursionError:
        leaves = [("", result)]
    for name, leaf in leaves:
        if not isinstance(leaf, Tensor) and (isinstance(leaf, np.ndarray) or holds(leaf, Tensor)):
            raise ExportError(
                f"The result {name or 'output'!r} is a {type(leaf).__name__} with data that cannot become an output "
                "of the file. Return tensors, in lists, dicts, dataclasses or a class registered with torch's pytree."
            )
    if not (outputs := named_outputs(result, objects=True)):
        raise ExportError("The model returns no tensor, so there is nothing to export.")
    return outputs


def _attributes(model: nn.Module) -> Iterator[tuple[str, object, bool]]:
    """Yield the path and value of all that could be state, and whether it is registered with its module."""
    for path, module in model.named_modules():
        if not isinstance(module, KeepsPrecision | Sites):
            yield from ((join(path, name), value, True) for name, value in module._buffers.items())
            for name, value in plain_attributes(module).items():
                if not type(value).__module__.startswith("fxquant."):
                    yield join(path, name), value, False


def _snapshots(model: nn.Module) -> dict[str, _Snapshot]:
    found = {path: _Snapshot.of(value, path) for path, value, _ in _attributes(model)}
    return {path: each for path, each in found.items() if each.tensors or each.numbers}


def _fits(start: _Snapshot, then: _Snapshot, now: _Snapshot) -> bool:
    """Return whether a graph that takes ``then`` and gives ``now`` takes ``start`` too. Axes that grow are dynamic."""
    if start.values.keys() != then.values.keys():
        return False
    for path, x in start.values.items():
        y, sizes = then.values[path], zip(x.shape, then.values[path].shape, now.values[path].shape, strict=False)
        if (x.dtype, x.dim()) != (y.dtype, y.dim()) or any(a != b == c for a, b, c in sizes):
            return False
    return True


def _differs(then: _Snapshot | None, now: _Snapshot) -> bool:
    return then is None or then.tensors.keys() != now.tensors.keys() or bool(then.counted(now) or then.replaced(now))


def _all_close(first: Sequence[Tensor], second: Sequence[Tensor]) -> bool:
    return len(first) == len(second) and all(_close(a, b, 1e-4) for a, b in zip(first, second, strict=True))


def _close(first: Tensor, second: Tensor, tolerance: float) -> bool:
    """Return whether two tensors are equal to within ``tolerance`` of their largest value."""
    first, second = first.to_dense(), second.to_dense()
    if first.shape != second.shape or first.dtype != second.dtype or not first.is_floating_point() or not first.numel():
        return first.dtype == second.dtype and torch.equal(first, second)
    largest = first.nan_to_num(0, 0, 0).abs().max().item()
    return torch.allclose(first, second, rtol=0, atol=tolerance * largest, equal_nan=True)


def growing_axes(call: ExampleCall, outputs: Sequence[Tensor]) -> Mapping[str, list[int]]:
    """Return the axes along which a call changes the size of its state. They have to be dynamic."""
    names, arguments = list(call.inputs), len(call.argument_names)
    pairs = zip(call.written, outputs[len(outputs) - len(call.written) :], strict=True)
    sizes = {names[i]: zip(call.inputs[names[i]].shape, y.shape, strict=False) for i, y in pairs if i >= arguments}
    return {name: [axis for axis, (old, new) in enumerate(each) if old != new] for name, each in sizes.items()}
