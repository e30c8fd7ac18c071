"""Modules whose state outlives the replicas that ``nn.DataParallel`` makes for each call and then throws away."""

import copy
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

_ORIGINAL = "_replica_of"
_LOCK = threading.RLock()  # The replicas run in threads.


class Replicable(nn.Module):
    """A module whose replicas can reach it through ``original_of``."""

    def _replicate_for_data_parallel(self) -> nn.Module:
        replica = super()._replicate_for_data_parallel()
        vars(replica)[_ORIGINAL] = self
        return replica

    @property
    def is_replica(self) -> bool:
        return _ORIGINAL in self.__dict__


@contextmanager
def original_of[Module: nn.Module](replica: Module) -> Iterator[Module]:
    """Yield the module that ``replica`` stands for, to one thread at a time."""
    with _LOCK:
        yield vars(replica)[_ORIGINAL]


def replicate[Module: nn.Module](module: Module, device: torch.device) -> Module:
    """Return a replica of a module that did not yet exist when the rest of the model was replicated."""
    replica = copy.deepcopy(module).to(device)
    for part, original in zip(replica.modules(), module.modules(), strict=True):
        vars(part)[_ORIGINAL] = original
    return replica


def untracked[Module: nn.Module](module: Module) -> Module:
    """Return a shallow copy through which the module's own parameters can be written while it is replicated.

    A replica's parameters are views, which autograd refuses to use once it has seen them or their base written.
    """
    view = copy.copy(module)
    parameters = module._parameters | vars(module).get("_former_parameters", {})
    vars(view).update({name: each if each is None else each.data for name, each in parameters.items()})
    return view
