"""A batch that can be run again alone, in any order and on any copy of the model, and leaves no trace.

It is saved with all else that the result depends on: buffers and attributes that calls write, and random generators.
"""

import functools
import threading
from collections import ChainMap
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from fxquant.fake_quantize import FakeQuantize
from fxquant.nn.switches import SwitchKeeper
from fxquant.observer import Observer
from fxquant.ptq.calibration import Forward
from fxquant.utils.autocast import Autocast, autocasting
from fxquant.utils.batches import run_arguments
from fxquant.utils.metrics import OutputErrors
from fxquant.utils.modules import plain_attributes
from fxquant.utils.padding import noting_padding, zero_padding
from fxquant.utils.random_state import RandomState, random_state_kept
from fxquant.utils.snapshots import is_same, size_of, snapshot
from fxquant.utils.trees import float_tensors, map_tensors, tensors_in

Slot = tuple[str, str, bool]  # The path of a module, a name in it, and whether that is a buffer's.
State = Mapping[Slot, object]
_SAME_DB, _SAME_DB_IN_HALF = 55, 30  # Kernels for other sizes sum in another order, and on a GPU in TF32.


class _Absent:
    """Stands for an attribute that does not exist yet."""


class StateTracker:
    """Finds the slots that calls of ``model`` write, by comparing all with a copy made at the start."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self._originals = _slots(model)
        self._copies = snapshot(self._originals)
        self._latest: dict[Slot, object] = {}
        self.initial: dict[Slot, object] = {}  # The first value of each slot that has been written so far.

    def current(self) -> State:
        """Return a copy of the written slots. Those that only later calls write join it, with their first values."""
        now = _slots(self.model)
        for slot in (now.keys() | self._copies.keys()) - self.initial.keys():
            if not is_same(now.get(slot, _Absent), first := self._copies.get(slot, _Absent)):
                self.initial[slot] = first
        written = {slot: now.get(slot, _Absent) for slot in self.initial}
        if written.keys() != self._latest.keys() or not all(is_same(written[s], self._latest[s]) for s in written):
            self._latest = snapshot(written)
        return ChainMap(self._latest, self.initial)

    def restore(self) -> None:
        """Put the model back into the state that it started in. Tensors stay the objects that they were."""
        self.current()
        for slot, value in snapshot(self.initial).items():
            original = self._originals.get(slot)
            if isinstance(original, Tensor) and isinstance(value, Tensor) and original.shape == value.shape:
                if not is_same(original, value):
                    original.detach().copy_(value)
                value = original
            _exchange(self.model, slot, value)


def _slots(model: nn.Module) -> dict[Slot, object]:
    """Return the buffers and attributes of the user's modules, without what preparing has added to them."""
    found: dict[Slot, object] = {}
    own: tuple[str, ...] = ()
    for path, module in model.named_modules():
        if isinstance(module, SwitchKeeper):
            own += (f"{path}.",)
        elif not isinstance(module, FakeQuantize | Observer) and not path.startswith(own):
            found |= {(path, name, True): value for name, value in module._buffers.items()}
            found |= {(path, name, False): x for name, x in plain_attributes(module).items() if _is_data(name, x)}
    return found


def _is_data(name: str, value: object) -> bool:
    ours = name.startswith("_fxquant") or type(value).__module__.startswith(("fxquant.", "torch.fx."))
    return not ours and not callable(value)


def _exchange(model: nn.Module, slot: Slot, value: object) -> object:
    """Put ``value`` into a slot, and return what was there."""
    path, name, is_buffer = slot
    module = model.get_submodule(path)
    slots: dict[str, Any] = module._buffers if is_buffer else vars(module)
    earlier = slots.get(name, _Absent)
    if value is _Absent:
        slots.pop(name, None)
    else:
        slots[name] = value
    return earlier


@dataclass(frozen=True)
class RecordedBatch:
    """Some examples, how to run a model on them, and the state in which the model met them.

    ``data`` is a batch for the user's ``forward``, or without one, the model's positional and keyword arguments.
    ``rows`` is the number of examples if they have been shown to be independent, and otherwise 0.
    """

    data: Any
    forward: Forward | None = None
    state: State = field(default_factory=dict)
    generators: RandomState | None = None
    rows: int = 0
    autocast: Autocast = ()

    def run(self, model: nn.Module) -> object:
        """Return the outputs of ``model`` in the recorded state. Neither the model nor this batch is changed."""
        with self.installed(model):
            return self.run_in_present_state(model)

    @contextmanager
    def installed(self, model: nn.Module) -> Iterator[None]:
        """Give ``model`` a copy of the recorded state. Afterwards it has its own objects back, unchanged."""
        state = snapshot(dict(self.state)) if self.state else {}
        earlier = {slot: _exchange(model, slot, value) for slot, value in state.items()}
        try:
            with random_state_kept(model) if self.generators else nullcontext():
                if self.generators:
                    self.generators.apply(model)
                yield
        finally:
            for slot, value in earlier.items():
                _exchange(model, slot, value)

    def run_in_present_state(self, model: nn.Module) -> object:
        """Return the outputs on a copy of the data. If ``forward`` gives a loss at most, return the model's own.

        They are zero at the padding of sequences, so that no measure of error counts that.
        """
        with noting_padding(model):
            return zero_padding(self._outputs(model))

    def _outputs(self, model: nn.Module) -> object:
        outputs: list[object] = []
        thread = threading.get_ident()

        def keep(module: nn.Module, args: object, output: object) -> None:
            if threading.get_ident() == thread:
                outputs.append(output)

        with autocasting(self.autocast):
            if self.forward is None:
                return run_arguments(model, *snapshot(self.data))
            with model.register_forward_hook(keep):
                result = self.forward(model, snapshot(self.data))
        if not outputs or any(each.dim() for each in float_tensors(result)):
            return result
        return outputs[0] if len(outputs) == 1 else outputs

    @functools.cached_property
    def bytes(self) -> int:
        return size_of(self.data) + size_of(dict(self.state))

    @property
    def length(self) -> int:
        """The length of axis 0 if all tensors have the same, and otherwise 0."""
        tensors = [tensor for _, tensor in tensors_in(self.data, "")]
        if not all(each.layout is torch.strided and not each.is_nested for each in tensors):
            return 0
        lengths = {len(each) for each in tensors if each.dim()}
        return lengths.pop() if len(lengths) == 1 else 0

    def layout(self) -> tuple[tuple[object, ...], ...]:
        """Return which axes are as long as axis 0. A trial on one batch holds for another only if these agree."""
        tensors = tensors_in((self.data, {str(slot): value for slot, value in self.state.items()}), "")
        length = self.length
        return tuple((name, *(size == length for size in tensor.shape)) for name, tensor in tensors)

    def part(self, start: int, count: int) -> "RecordedBatch":
        rows = min(count, self.length - start)
        return replace(self, data=snapshot(_rows(self.data, start, count)), rows=rows)

    def split(self, count: int) -> Iterator["RecordedBatch"]:
        """Yield parts of ``count`` examples, or the batch itself if its examples may depend on each other."""
        if self.rows <= count:
            yield self
        else:
            yield from (self.part(start, count) for start in range(0, self.rows, count))


def has_independent_rows(model: nn.Module, batch: RecordedBatch, count: int) -> bool:
    """Return whether the first and the last ``count`` rows, run alone, give what they give within the whole batch."""
    length = batch.length
    if length < 2 or _may_index_rows(batch, length):
        return False
    whole, count = snapshot(batch.run(model)), min(count, (length + 1) // 2)
    if not float_tensors(whole) or any(each.shape[:1] != (length,) for _, each in tensors_in(whole, "")):
        return False
    pairs = []
    for start in (0, (length - 1) // count * count):
        try:
            pairs.append((_rows(whole, start, count), snapshot(batch.part(start, count).run(model))))
        except Exception:  # Such as a matrix that is as wide as the batch is long.
            return False
    return is_same_result(pairs)


def is_same_result(pairs: Sequence[tuple[object, object]]) -> bool:
    """Return whether the outputs in each pair differ by no more than the order of float arithmetic explains."""
    errors = OutputErrors()
    for exact, other in pairs:
        errors.add(float_tensors(exact), float_tensors(other))
    in_half = any(each.element_size() < 4 for each in float_tensors(pairs))
    return not errors.uncompared and errors.snr > (_SAME_DB_IN_HALF if in_half else _SAME_DB)


def _rows(value: object, start: int, count: int) -> object:
    parts: dict[int, Tensor] = {}  # A tensor that is given twice stays one tensor.
    return map_tensors(lambda x: parts.setdefault(id(x), x[start : start + count]) if x.dim() else x, value)


def _may_index_rows(batch: RecordedBatch, length: int) -> bool:
    """Return whether an input looks like a table of neighbours. A GPU would not survive a trial on a part of it."""
    tables = (x for _, x in tensors_in(batch.data, "") if x.dim() > 1 and x.numel() and x.dtype is torch.int64)
    return any(length // 2 < table.max() < length for table in tables)
