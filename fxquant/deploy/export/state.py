"""Finds what a call remembers: the tensors that it writes, on the model or in its arguments.

A graph has no memory, so each such tensor becomes an input, and its new value an output. The first call may fill
caches, so the second one is compared with it. A third, from the second one's state, must repeat it: otherwise the model
remembers something else, such as a Python counter, and no graph would be right.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fxquant.custom_quantizer.call_sites import Sites
from fxquant.deploy.export.example import ExampleCall, is_number, named_leaves
from fxquant.deploy.export.flat_model import Flat, attempt, unquantized_copy
from fxquant.errors import ExportError
from fxquant.observer.base import KeepsPrecision
from fxquant.utils.modules import join, plain_attributes
from fxquant.utils.trees import holds, leaves_in, map_tensors, named_outputs, named_tensors, tensors_in

_REMEDY = "Keep it in a buffer of the model, or pass it in and return it as a tensor."


class _Snapshot:
    """A nested value at one moment: which tensors it holds, their versions and values, and its Python numbers."""

    def __init__(self, value: object, name: str, objects: bool = False) -> None:
        self.tensors = named_tensors(value, name, objects)
        self.versions = {path: 0 if x.is_inference() else x._version for path, x in self.tensors.items()}
        self.values = {path: x.detach().clone() for path, x in self.tensors.items()}
        self.numbers = {path: str(leaf) for path, leaf in leaves_in(value, name, objects) if is_number(leaf)}

    def replaced(self, later: "_Snapshot") -> list[str]:
        """Return the paths at which another tensor now stands."""
        return [path for path, x in self.tensors.items() if later.tensors.get(path, x) is not x]

    def written(self, later: "_Snapshot") -> list[str]:
        """Return the tensors that were written in place. A write through ``.data`` shows only in the values."""
        kept = [path for path, x in later.tensors.items() if self.tensors.get(path) is x]
        bumped = {path for path in kept if self.versions[path] != later.versions[path]}
        return [path for path in kept if path in bumped or not _close(self.values[path], later.values[path], 0)]

    def counted(self, later: "_Snapshot") -> list[str]:
        """Return the Python numbers that have changed."""
        return [path for path, number in self.numbers.items() if later.numbers.get(path, number) != number]

    def keeps_form(self, later: "_Snapshot") -> bool:
        """Return whether nothing but its tensors has changed, which is all that a graph can carry."""
        return self.tensors.keys() == later.tensors.keys() and not self.counted(later)


_Snapshots = dict[str, _Snapshot]  # Of a model's attributes, by path.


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
    before = _snapshots(model)
    # Reads matter only for a tensor that was replaced, and noting them turns torch's fast paths off.
    replaces = any(path not in start or start[path].replaced(now) for path, now in before.items())
    second, after, state = _second_call(model, call, before, note_reads=replaces)
    call = _with_state_inputs(call, state, start, before, after)

    second += [x for path in state for x in after[path].values.values()]
    is_stateless = not state and _all_close(first, second[: len(first)])
    if is_stateless or _all_close(second, Flat(model, call).run(call.inputs)):
        return call
    same = [path for path, x in after.items() if (y := before.get(path)) and y.keeps_form(x) and not y.replaced(x)]
    what = ", ".join(repr(path) for path in after if path not in state and path not in same) or "something"
    raise ExportError(f"The model remembers {what} from call to call, in a form that a file cannot carry. {_REMEDY}")


def _second_call(
    model: nn.Module, call: ExampleCall, before: _Snapshots, note_reads: bool
) -> tuple[list[Tensor], _Snapshots, dict[str, object]]:
    """Run the model. Return its outputs, its attributes afterwards, and the earlier values of those that are state."""
    values = {path: value for path, value, _ in _attributes(model)}
    earlier = {path: map_tensors(torch.clone, values[path]) for path in before if before[path].tensors}
    reads = _Reads()
    outputs = Flat(model, call, reads if note_reads else None).run(call.inputs)
    after, buffers = _snapshots(model), {path for path, _, is_buffer in _attributes(model) if is_buffer}

    def is_state(path: str) -> bool:
        then, now = before[path], after[path]
        replaced = [each for each in then.replaced(now) if path in buffers or id(then.tensors[each]) in reads.ids]
        return bool(replaced or then.written(now)) and then.keeps_form(now)

    return outputs, after, {path: value for path, value in earlier.items() if path in after and is_state(path)}


def _with_state_inputs(
    call: ExampleCall, state: dict[str, object], start: _Snapshots, before: _Snapshots, after: _Snapshots
) -> ExampleCall:
    """Return ``call`` with an input and an output for each tensor of ``state``, and notes on what those miss."""
    first_values, notes = dict[str, Tensor](), list(call.notes)
    for path in state:
        if path in start and _fits(start[path], before[path], after[path]):
            first_values |= start[path].values
        else:
            notes.append(f"The model makes {path!r} in its first call. The file takes it as an input from the start.")
    if counters := [each for path in before if path in after for each in before[path].counted(after[path])]:
        notes.append(f"The model changes the Python number {counters[0]!r} in each call. The file has one value of it.")
    inputs, starting = dict(call.inputs), dict[str, Tensor]()
    for path, tensor in tensors_in(state, ""):
        inputs[name := f"{path}_state" if path in inputs else path] = tensor.detach()
        starting |= {name: first_values[path]} if path in first_values else {}
    written = (*call.written, *range(len(call.inputs), len(inputs)))
    return replace(call, inputs=inputs, state=state, written=written, notes=tuple(notes), start=starting)


def _with_written_arguments(model: nn.Module, call: ExampleCall) -> tuple[ExampleCall, list[Tensor]]:
    """Run the model once. Return the call with the inputs that it writes and does not return, and its results."""
    (args, kwargs), _ = call.filled([x.clone() for x in call.inputs.values()])
    given = {**{f"argument {index + 1}": each for index, each in enumerate(args)}, **kwargs}
    before = _Snapshot(given, "", objects=True)
    result = attempt(lambda: (getattr(model, call.method) if call.method else model)(*args, **kwargs), call.inputs)
    after, outputs = _Snapshot(given, "", objects=True), _checked_outputs(result)
    if counted := before.counted(after):
        raise ExportError(f"The model changes the Python number {counted[0]!r}, which a file cannot carry. {_REMEDY}")
    returned = {id(x) for x in outputs.values()}
    changed = {*before.replaced(after), *before.written(after), *(after.tensors.keys() - before.tensors.keys())}
    lost = [path for path, x in after.tensors.items() if path in changed and id(x) not in returned]
    # The first argument is the data, which code often normalizes in place.
    data = len(named_tensors(next(iter(given.values()), None), objects=True))
    positions = {path: index for index, path in enumerate(before.tensors) if index >= data}
    notes = list(call.notes)
    if names := [path for path in lost if path not in positions]:
        notes += [f"The model writes into {names[0]!r}. The file does not: return that tensor if the caller needs it."]
    if names := [name for name, leaf in leaves_in(result, "") if is_number(leaf)]:
        notes.append(f"The result {names[0] or 'output'!r} is a Python number, so it is not an output of the file.")
    written = tuple(positions[path] for path in lost if path in positions)
    return replace(call, written=written, notes=tuple(notes)), [x.clone() for x in outputs.values()]


def _checked_outputs(result: object) -> dict[str, Tensor]:
    for name, leaf in named_leaves(result, ""):
        if not isinstance(leaf, Tensor) and (isinstance(leaf, np.ndarray) or holds(leaf, Tensor)):
            raise ExportError(
                f"The result {name or 'output'!r} is a {type(leaf).__name__} with data that cannot become an output "
                "of the file. Return tensors, in lists, dicts, dataclasses or a class registered with torch's pytree."
            )
    if not (outputs := named_outputs(result, objects=True)):
        raise ExportError("The model returns no tensor, so there is nothing to export.")
    return outputs


def _attributes(model: nn.Module) -> Iterator[tuple[str, object, bool]]:
    """Yield the path and value of all that could be state, and whether it is a buffer."""
    for path, module in model.named_modules():
        if not isinstance(module, KeepsPrecision | Sites):
            yield from ((join(path, name), value, True) for name, value in module._buffers.items())
            for name, value in plain_attributes(module).items():
                if not type(value).__module__.startswith("fxquant."):
                    yield join(path, name), value, False


def _snapshots(model: nn.Module) -> _Snapshots:
    found = {path: _Snapshot(value, path) for path, value, _ in _attributes(model)}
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


def _all_close(first: Sequence[Tensor], second: Sequence[Tensor]) -> bool:
    return len(first) == len(second) and all(_close(a, b, 1e-4) for a, b in zip(first, second, strict=True))


def _close(first: Tensor, second: Tensor, tolerance: float) -> bool:
    """Return whether two tensors are equal to within ``tolerance`` of their largest value."""
    first, second = first.to_dense(), second.to_dense()
    if first.shape != second.shape or first.dtype != second.dtype or not first.is_floating_point() or not first.numel():
        return first.dtype == second.dtype and torch.equal(first, second)
    largest = first.nan_to_num(0, 0, 0).abs().max().item()
    return torch.allclose(first, second, rtol=0, atol=tolerance * largest, equal_nan=True)
