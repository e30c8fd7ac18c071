"""What a model's result depends on besides its inputs: buffers and attributes that calls write, and random generators.

With the state that a call met saved beside it, the call can be replayed alone, in any order and on any copy of the
model, and leaves no trace.
"""

import random
from collections import ChainMap
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fxquant.fake_quantize import FakeQuantize
from fxquant.nn.switches import SwitchKeeper
from fxquant.observer import Observer
from fxquant.utils.modules import device_of, plain_attributes
from fxquant.utils.snapshots import is_same, snapshot

Slot = tuple[str, str, bool]  # The path of a module, a name in it, and whether that is a buffer's.
State = Mapping[Slot, object]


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


@dataclass(frozen=True)
class RandomState:
    """The state of the global generators of torch, Python and NumPy."""

    tensors: tuple[Tensor, ...]
    python: tuple[object, ...]
    numpy: Any

    @classmethod
    def of(cls, model: nn.Module) -> "RandomState":
        device = device_of(model)
        on_gpu = [torch.cuda.get_rng_state(device)] if device and device.type == "cuda" else []
        return cls((torch.get_rng_state(), *on_gpu), random.getstate(), np.random.get_state())

    def equals(self, other: "RandomState") -> bool:
        return self.python == other.python and is_same((self.tensors, self.numpy), (other.tensors, other.numpy))

    def apply(self, model: nn.Module) -> None:
        torch.set_rng_state(self.tensors[0])
        for state in self.tensors[1:]:
            torch.cuda.set_rng_state(state, device_of(model) or "cuda")
        random.setstate(self.python)
        np.random.set_state(self.numpy)


@contextmanager
def installed(model: nn.Module, state: State, generators: RandomState | None = None) -> Iterator[None]:
    """Give ``model`` a copy of ``state`` and set the generators. Afterwards it has its own objects back, unchanged."""
    earlier = {slot: _exchange(model, slot, value) for slot, value in snapshot(dict(state)).items()} if state else {}
    own = generators and RandomState.of(model)
    try:
        if generators:
            generators.apply(model)
        yield
    finally:
        for slot, value in earlier.items():
            _exchange(model, slot, value)
        if own:
            own.apply(model)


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
