"""Post-training quantization by several ranks: finding out whether all take part, and ending with one model."""

import hashlib
import io
import pickle
import time
from dataclasses import dataclass, replace
from itertools import zip_longest

import torch
import torch.distributed as dist
from torch import nn
from torch.serialization import default_restore_location
from torch.types import Storage

from fxquant.errors import ConfigError
from fxquant.nn.ranges import gather, is_distributed
from fxquant.ptq.calibration import Forward
from fxquant.ptq.core.sample import MOST_BATCHES, Sample, count_within
from fxquant.utils.logger import logger
from fxquant.utils.modules import device_of

_WAIT_SECONDS = 15.0  # Well below any usual timeout of a barrier in which the other ranks may be waiting.


@dataclass(frozen=True)
class Ranks:
    """The ranks that quantize one model. Unless they are ``together``, no method communicates."""

    together: bool = False

    @classmethod
    def meet(cls, model: nn.Module, settings: str, sync: bool | None) -> "Ranks":
        """Return ranks that are together if all have the same weights and ``settings``. With ``sync``, they must."""
        if sync is False or not is_distributed():
            return cls()
        if not sync and not _all_arrive():
            logger.warning(
                "Not all ranks called quantize within %g seconds, so this rank works alone. Pass sync=False if that "
                "is meant, which saves the wait, or sync=True on all ranks to wait for them.",
                _WAIT_SECONDS,
            )
            return cls()
        if len(set(gather(_fingerprint(model, settings)))) == 1:
            return cls(True)
        if sync:
            raise ConfigError(
                "The ranks passed different weights, backends or configs to quantize. Load the same model on all, "
                "or pass sync=False to quantize each rank's own."
            )
        logger.warning("The ranks passed different weights, backends or configs to quantize, so each works alone.")
        return cls()

    def gather[T](self, value: T) -> list[T]:
        """Return the ``value`` of each rank."""
        return gather(value) if self.together else [value]

    def first[T](self, value: T) -> T:
        """Return the ``value`` of rank 0."""
        values = [value]
        if self.together:
            dist.broadcast_object_list(values, 0)
        return values[0]

    def adopt_first(self, model: nn.Module) -> None:
        """Give ``model`` the state that it has on rank 0. Equal work on two devices need not give equal bits."""
        if self.together:
            state = {name: x.cpu() if torch.is_tensor(x) else x for name, x in model.state_dict().items()}
            model.load_state_dict(self.first(state))

    def pool(self, sample: Sample, model: nn.Module, forward: Forward | None) -> Sample:
        """Return a sample of the same bounded size to which each rank has given its share."""
        if not self.together:
            return sample
        mine = sample.batches[: max(1, count_within(sample.batches, sample.most_bytes / dist.get_world_size()))]
        try:
            torch.save([replace(batch, state=dict(batch.state), forward=None) for batch in mine], file := io.BytesIO())
        except (pickle.PicklingError, TypeError, AttributeError) as error:
            logger.warning("This rank's batches set the ranges, but cannot be sent to the others: %s", error)
            torch.save([], file := io.BytesIO())

        def place(storage: Storage, origin: str) -> Storage:
            return default_restore_location(storage, "cpu" if origin == "cpu" else str(device_of(model) or "cpu"))

        shares = [torch.load(io.BytesIO(each), place, weights_only=False) for each in self.gather(file.getvalue())]
        pooled = [
            replace(batch, forward=forward) for turn in zip_longest(*shares) for batch in turn if batch is not None
        ]
        return replace(sample, batches=pooled[:MOST_BATCHES] or sample.batches)


def _all_arrive() -> bool:
    """Return whether all ranks arrive in time. They meet in the group's store, since a collective could hang."""
    store = dist.PrefixStore("fxquant/quantize", dist.group.WORLD.get_group_store())  # type: ignore[union-attr]
    meeting = store.compare_set("meeting", "", "0").decode()
    complete = store.add(f"{meeting}/arrived", 1) == dist.get_world_size()
    deadline = time.monotonic() + _WAIT_SECONDS
    while not complete and not store.check([f"{meeting}/decision"]) and time.monotonic() < deadline:
        time.sleep(0.02)
    # The first rank to decide does so for all, so that a rank that comes just too late waits for nobody.
    decision = store.compare_set(f"{meeting}/decision", "", "together" if complete else "alone")
    store.compare_set("meeting", meeting, str(int(meeting) + 1))
    return decision == b"together"


def _fingerprint(model: nn.Module, settings: str) -> str:
    digest = hashlib.sha256(settings.encode())
    for parameter in model.parameters():
        values = parameter.detach().reshape(-1)
        digest.update(repr((parameter.shape, values[:: len(values) // 64 + 1].tolist())).encode())
    return digest.hexdigest()
