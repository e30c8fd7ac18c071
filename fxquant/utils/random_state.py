"""Keeps an extra run of a model from using up random numbers."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fxquant.utils.modules import device_of
from fxquant.utils.snapshots import is_same


@dataclass(frozen=True)
class RandomState:
    """The state of the global generators of torch, Python and NumPy, and that of a model's GPU."""

    tensors: tuple[Tensor, ...]
    python: tuple[object, ...]
    numpy: Any

    @classmethod
    def of(cls, model: nn.Module | None = None) -> "RandomState":
        device = None if model is None else device_of(model)
        on_gpu = [torch.cuda.get_rng_state(device)] if device and device.type == "cuda" else []
        return cls((torch.get_rng_state(), *on_gpu), random.getstate(), np.random.get_state())

    def equals(self, other: "RandomState") -> bool:
        return self.python == other.python and is_same((self.tensors, self.numpy), (other.tensors, other.numpy))

    def apply(self, model: nn.Module | None = None) -> None:
        torch.set_rng_state(self.tensors[0])
        for state in self.tensors[1:]:
            torch.cuda.set_rng_state(state, (None if model is None else device_of(model)) or "cuda")
        random.setstate(self.python)
        np.random.set_state(self.numpy)


@contextmanager
def random_state_kept(model: nn.Module | None = None) -> Iterator[None]:
    state = RandomState.of(model)
    try:
        yield
    finally:
        state.apply(model)
