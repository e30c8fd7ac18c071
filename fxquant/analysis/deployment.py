"""An exported file beside its float model on one runtime: outputs, size and latency."""

import tempfile
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from fxquant.analysis.tasks.decoders import is_list_of_detections
from fxquant.deploy.export import export_float
from fxquant.deploy.export.example import ExampleCall, by_parameter, positional_parameters
from fxquant.deploy.export.flat_model import export_copy
from fxquant.deploy.export.interface import Interface
from fxquant.deploy.export.state import with_state
from fxquant.errors import ConfigError
from fxquant.runtime import create_runner
from fxquant.runtime.nms import before_nms, has_nms
from fxquant.runtime.onnx_files import input_signatures, load_model, model_files
from fxquant.runtime.timing import median_times
from fxquant.utils.batches import Arguments, arguments, to_device
from fxquant.utils.modules import unwrap
from fxquant.utils.trees import map_tensors, named_tensors

_BEFORE_NMS = "The file's accuracy and latency are those of the network before its NMS."


class Deployment:
    """Calls a file as its float model is called. State starts from that model's, and is fed back."""

    def __init__(self, float_model: nn.Module, path: Path, runtime: str) -> None:
        self.float_model, self.path, self.runtime = unwrap(float_model), path, runtime
        self.runner = create_runner(before_nms(path), runtime)  # The float model has no NMS either.
        self.notes = [_BEFORE_NMS] * has_nms(path)
        model = load_model(path, external_weights=False)
        shape = next(iter(input_signatures(model.graph).values()))[1]
        self.batch_size = shape[0] if shape and shape[0] > 0 else None  # If it is fixed.
        interface = Interface.of(model)
        self._updates, self._returned = interface.state, interface.returned
        self._start = export_copy(self.float_model) if self._updates else None
        self._state: dict[str, np.ndarray] = {}

    def _arguments(self, batch: object) -> Arguments:
        return to_device(arguments(self.float_model.forward, batch), torch.device("cpu"))

    def _feed(self, call: Arguments) -> dict[str, np.ndarray]:
        """Return the file's inputs by name, without its state. The first call also sets the state."""
        args, kwargs = call
        names = [name for name in self.runner.input_names if name not in self._updates]
        named = named_tensors(by_parameter(positional_parameters(self.float_model.forward), args, kwargs), objects=True)
        tensors = list(named.values())
        if len(tensors) != len(names):
            raise ConfigError(
                f"A batch has {len(tensors)} tensors, and '{self.path}' takes {names}. Give the same inputs."
            )
        if self._start is not None:
            example = with_state(self._start, ExampleCall.build(self._start, None, kwargs or args))
            values = example.starting_state().values()
            self._state, self._start = {n: x.numpy() for n, x in zip(self._updates, values, strict=True)}, None
        feed = named if named.keys() == set(names) else dict(zip(names, tensors, strict=True))
        return {name: (x.float() if x.is_floating_point() else x).detach().numpy() for name, x in feed.items()}

    def _run(self, feed: dict[str, np.ndarray]) -> list[np.ndarray]:
        outputs = self.runner.run(feed | self._state)
        self._state = {name: outputs[update] for name, update in self._updates.items()}
        return list(outputs.values())[: self._returned]

    def __call__(self, batch: object, like: object = None) -> list[Tensor]:
        """Return the outputs. A file with a fixed batch size gets parts of the batch, the last filled with repeats.

        ``like`` is the float model's result, which tells whether there are outputs for each image.
        """
        feed = self._feed(self._arguments(batch))
        count = len(np.atleast_1d(next(iter(feed.values()))))
        if self.batch_size in (None, count):
            return [torch.from_numpy(each) for each in self._run(feed)]
        rows = np.arange(-(-count // self.batch_size) * self.batch_size).reshape(-1, self.batch_size) % count
        batched = [name for name, x in feed.items() if x.shape[:1] == (count,)]
        parts = [self._run(feed | {name: feed[name][part] for name in batched}) for part in rows]
        if is_list_of_detections(like):
            return [torch.from_numpy(each) for part in parts for each in part][: len(named_tensors(like))]
        if self._updates or any(each.shape[:1] != (self.batch_size,) for each in parts[0]):
            raise ConfigError(
                f"'{self.path}' takes {self.batch_size} examples at once, and its results for parts of a batch of "
                f"{count} cannot be joined. Give batches of that size, or export with dynamic_axes."
            )
        return [torch.from_numpy(np.concatenate(each))[:count] for each in zip(*parts, strict=True)]

    def _resized(self, batch: object, size: int) -> Arguments:
        """Return the arguments with ``size`` examples, or with as many as the file takes if that is fixed."""
        size = self.batch_size or size
        return map_tensors(
            lambda x: x[torch.arange(size, device=x.device) % len(x)] if x.dim() else x, self._arguments(batch)
        )

    def example(self, batch: object, size: int = 1) -> object:
        """Return part of a batch, as a ``dummy_input`` that the file takes."""
        args, kwargs = self._resized(batch, size)
        return kwargs or args

    def timings(self, batch: object, size: int = 1) -> dict[str, float]:
        """Return the median latencies from interleaved runs, and the sizes of both files."""
        feed = self._feed(self._resized(batch, size))
        call = with_state(self.float_model, ExampleCall.build(self.float_model, None, self.example(batch, size)))
        with tempfile.TemporaryDirectory(prefix="fxquant-") as folder:
            export_float(self.float_model, call, exact := Path(folder, "float.onnx"))
            figures = {"float_file_mib": _mib(exact), "quantized_file_mib": _mib(self.path)}
            jobs = {"float": (create_runner(exact, self.runtime), {k: v.numpy() for k, v in call.inputs.items()})}
        times = median_times(jobs | {"quantized": (self.runner, feed | self._state)})
        latencies = {f"{name}_ms": 1000 * seconds for name, seconds in times.items()}
        return {"batch": self.batch_size or size, **figures, **latencies}


def _mib(path: Path) -> float:
    return sum(file.stat().st_size for file in model_files(path)) / 2**20
