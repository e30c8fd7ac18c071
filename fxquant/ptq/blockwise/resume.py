"""The progress of a reconstruction, in a file, so that an interrupted run goes on where it stopped."""

import dataclasses
import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

import numpy as np
import safetensors
import safetensors.torch
import torch
from torch import Tensor, nn

from fxquant.custom_quantizer.call_sites import Sites
from fxquant.custom_quantizer.preparation import preparation_of
from fxquant.errors import CheckpointError
from fxquant.fake_quantize import FakeQuantize
from fxquant.nn.ranges import quantizers
from fxquant.observer import Observer
from fxquant.ptq.blockwise.config import ReconstructionConfig
from fxquant.ptq.calibration import Forward, as_batches
from fxquant.utils.checksums import checksum
from fxquant.utils.files import staged
from fxquant.utils.modules import plain_attributes
from fxquant.utils.random_state import random_state_kept
from fxquant.utils.snapshots import snapshot
from fxquant.utils.trees import leaves_in

_RANGE_RATIO = 1.5  # Calibrating again on shuffled data moves a range by less than this factor.
_MOST_ROWS = 4096  # An axis that is longer is no batch.
_PLAIN = (bool, int, float, str, bytes, type(None))


class Journal:
    """Lists the layers that are fitted, and saves them with the model if the config names a file.

    The file belongs to one job: a model with its ranges, the settings, and the examples, in whatever order.
    """

    def __init__(self, model: nn.Module, config: ReconstructionConfig, modules: Sequence[str]) -> None:
        self.model, self.path = model, config.checkpoint and Path(config.checkpoint)
        self.fitted: list[str] = []
        self._job = _describe(model, config, modules) if self.path else {}
        found = quantizers(model) if self.path else {}
        self._steps = {name: each.grid().scale.mean().item() for name, each in found.items() if each.calibrated}
        self._data = 0

    def reading(self, batches: Iterable[object], forward: Forward | None) -> Iterable[object]:
        """Return ``batches``, which become part of the job as they are read."""

        def read() -> Iterator[object]:
            for batch in as_batches(batches):
                self._data += _sum_of_digests([batch, forward and _first_inputs(self.model, forward, batch)])
                yield batch

        return read() if self.path else batches

    def restore(self) -> None:
        """Put the model into the state that was saved, if one was."""
        self._job["data"] = f"{self._data:x}"
        if not self.path or not self.path.exists():
            return
        remedy = "Remove it, or give 'checkpoint' another path."
        damaged = CheckpointError(f"'{self.path}' is damaged or is no reconstruction's file. {remedy}")
        try:
            with safetensors.safe_open(self.path, "pt") as file:
                metadata = file.metadata() or {}
            state = safetensors.torch.load_file(self.path)
        except (safetensors.SafetensorError, OSError) as error:
            raise damaged from error
        if "job" in metadata:
            raise CheckpointError(f"'{self.path}' is from a release that did not record a job's data. {remedy}")
        if metadata.get("sha256") != checksum(state.items(), metadata.get("progress", "")):
            raise damaged
        progress = json.loads(metadata["progress"])
        other = [what for what, digest in self._job.items() if progress["job"][what] != digest]
        if not other and not _are_close(progress["steps"], self._steps):
            other = ["ranges"]
        if other:
            raise CheckpointError(f"'{self.path}' is from a job with other {' and other '.join(other)}. {remedy}")
        self.model.load_state_dict(state)
        self.fitted, self._steps = progress["fitted"], progress["steps"]

    def record(self, layers: tuple[str, ...]) -> None:
        """Note that ``layers`` are fitted, and write the file."""
        self.fitted += layers
        if self.path:
            state = {name: t.to("cpu", copy=True).contiguous() for name, t in self.model.state_dict().items()}
            progress = json.dumps({"job": self._job, "steps": self._steps, "fitted": self.fitted})
            metadata = {"progress": progress, "sha256": checksum(state.items(), progress)}
            with staged(self.path.parent) as folder:
                safetensors.torch.save_file(state, folder / self.path.name, metadata)


def _describe(model: nn.Module, config: ReconstructionConfig, modules: Sequence[str]) -> dict[str, str]:
    """Return a digest of the model and one of the settings, under the words that an error uses for them."""
    ours = tuple(
        f"{name}." for name, each in model.named_modules() if isinstance(each, FakeQuantize | Observer | Sites)
    )
    parts = [
        (name, type(each).__name__, sorted(x for x in plain_attributes(each).items() if isinstance(x[1], _PLAIN)))
        for name, each in model.named_modules()
        if not f"{name}.".startswith(ours)
    ]
    weights = ((name, tensor) for name, tensor in model.state_dict().items() if not name.startswith(ours))
    kinds = {(type(each).__name__, repr(each.scheme)) for each in quantizers(model).values()}
    record = preparation_of(model)
    own = dataclasses.replace(config, checkpoint=None, memory_mib=0, b_range=list(config.b_range))
    settings = own, sorted(modules), record.rules.backend.name, record.rules.config.as_dict(), sorted(kinds)
    return {"weights or layers": checksum(weights, repr(parts)), "settings": checksum((), repr(settings))}


def _are_close(saved: dict[str, float], now: dict[str, float]) -> bool:
    return saved.keys() == now.keys() and all(1 / _RANGE_RATIO < now[name] / saved[name] < _RANGE_RATIO for name in now)


def _sum_of_digests(value: object) -> int:
    """Return a number that stays the same, summed over batches, however the examples are shuffled among them."""
    total = 0
    for _, leaf in leaves_in(value, ""):
        if isinstance(leaf, Tensor):
            rows = leaf.cpu().unbind() if leaf.dim() and len(leaf) <= _MOST_ROWS and not leaf.is_sparse else [leaf]
            total += sum(int(checksum([("", row)]), 16) for row in rows)
        elif isinstance(leaf, _PLAIN):
            total += 0 if leaf is None else int(checksum((), repr(leaf)), 16)
        elif hasattr(leaf, "__array_interface__") and (array := np.array(leaf)).dtype.kind in "biuf":  # Images too.
            total += _sum_of_digests(torch.from_numpy(array))
        else:
            total += _sum_of_digests([x for x in getattr(leaf, "__dict__", {}).values() if isinstance(x, Tensor)])
    return total


class _Reached(BaseException):
    """Ends a forward pass at its first module."""


def _first_inputs(model: nn.Module, forward: Forward, batch: object) -> list[object]:
    """Return what ``forward``, which may do the preprocessing, passes to the first module that it calls."""
    found: list[object] = []

    def stop(module: nn.Module, args: object, kwargs: object) -> None:
        found.append((args, kwargs))
        raise _Reached

    with ExitStack() as hooks, suppress(_Reached), torch.no_grad(), random_state_kept():
        for module in model.modules():
            if not isinstance(module, torch.jit.ScriptModule):
                hooks.enter_context(module.register_forward_pre_hook(stop, prepend=True, with_kwargs=True))
        forward(model, snapshot(batch))
    return found
