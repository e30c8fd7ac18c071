"""The TensorRT runner. Its buffers come from pycuda, in the primary CUDA context, which PyTorch also uses."""

import functools
import json
import os
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np
import onnx

from fxquant.errors import ConfigError, EngineError
from fxquant.runtime.cache import Build, cached, model_digest
from fxquant.runtime.engine import build_engine
from fxquant.runtime.engine_header import without_header
from fxquant.runtime.engine_layers import layers_from_records
from fxquant.runtime.loading import load_plugins, load_runtime, load_tensorrt, runtime_errors
from fxquant.runtime.onnx_files import ModelSource
from fxquant.runtime.profiles import Profile, Shapes, parse_profiles
from fxquant.runtime.report import Layer
from fxquant.runtime.runners.base import Runner
from fxquant.runtime.tables import read_table

if TYPE_CHECKING:
    import tensorrt


def cached_engine(model: ModelSource, trt: ModuleType, gpu: object, **options: Any) -> Build:
    """Return the engine that `build_engine` gives with ``options``. ``gpu`` is the device's part of the cache key."""

    def build() -> Build:
        with tempfile.TemporaryDirectory(prefix="fxquant-") as folder:
            source = Path(folder, "model.onnx") if isinstance(model, onnx.ModelProto) else model
            if isinstance(model, onnx.ModelProto):
                onnx.save(model, source)
            report = build_engine(source, Path(folder, "model.engine"), library=trt.__name__, **options)
            return Build(report.path.read_bytes(), report.layers)

    table = None if options.get("table") is None else read_table(options["table"])
    settings = sorted((options | {"table": table, "shapes": parse_profiles(options.get("shapes"))}).items())
    return cached("tensorrt", (model_digest(model), settings, trt.__name__, trt.__version__, gpu), build)


@functools.cache
def _logger(trt: ModuleType) -> object:
    """Return the process's one logger, and load the plugins. They keep it for longer than any runner lives."""
    load_plugins(trt, log := trt.Logger(trt.Logger.ERROR))
    return log


def find_gpu() -> Any:
    """Return pycuda's device for the first visible GPU. Raise an `EngineError` if there is none, or no pycuda."""
    cuda = load_runtime("pycuda.driver")
    with runtime_errors("There is no GPU", "Check that nvidia-smi lists one."):
        cuda.init()
        return cuda.Device(0)


class TensorRtRunner(Runner):
    """Runs on the first visible GPU, in the engine's first profile. A file not named ``*.onnx`` is an engine."""

    def __init__(
        self,
        model: ModelSource,
        *,
        table: str | os.PathLike[str] | None = None,
        shapes: Shapes | None = None,
        fp16: bool | None = None,
        workspace: int | None = None,
        dla_core: int | None = None,
        library: str | None = None,
    ) -> None:
        options = {"table": table, "shapes": shapes, "fp16": fp16, "workspace": workspace}
        built = None
        if isinstance(model, str | os.PathLike) and Path(model).suffix.lower() != ".onnx":
            if not Path(model).is_file():
                raise ConfigError(f"There is no engine at '{model}'. Check the path, or call build_engine first.")
            if given := [name for name, value in options.items() if value]:
                raise ConfigError(f"'{model}' is already built. Drop {', '.join(given)}, or give the .onnx file.")
            built, self._label = Build(Path(model).read_bytes(), ()), f"'{model}'"
        else:
            super().__init__(model, None)
        self._trt = trt = load_tensorrt(library)
        self._cuda, device = load_runtime("pycuda.driver"), find_gpu()
        with self._explained("use the GPU for", "Check that it has free memory."):
            self._primary = device.retain_primary_context()
        gpu = (device.name(), device.compute_capability())
        built = built or cached_engine(model, trt, gpu, dla_core=dla_core, **options)
        self._layers = built.layers
        with self._explained("load", "Build the engine on this GPU, with this release of TensorRT."), self._on_gpu():
            self._open(without_header(built.binary), dla_core)

    def layers(self) -> tuple[Layer, ...]:
        """Return the engine's kernels. An engine file lists them only if it was built with detailed profiling."""
        if self._layers:
            return self._layers
        with self._on_gpu():
            inspector = self._engine.create_engine_inspector()
            text = inspector.get_engine_information(self._trt.LayerInformationFormat.JSON)
        records = json.loads(text, strict=False)["Layers"]
        if not all(isinstance(record, dict) for record in records):
            raise EngineError(f"{self._label} does not record its precisions. Build it with build_engine.")
        return layers_from_records(records, ())

    def profile(self) -> Profile:
        """Return the smallest, the usual and the largest shape of each input."""
        return {
            name: tuple(map(tuple, self._engine.get_tensor_profile_shape(name, 0))) if -1 in shape else (shape,) * 3
            for name, shape in ((name, shape or ()) for name, (_, shape) in self._inputs.items())
        }

    @contextmanager
    def timer(self, inputs: Mapping[str, np.ndarray]) -> Iterator[Callable[[], float]]:
        """Yield a function that returns the GPU's time for one run, without the copies to and from it."""
        feed = self._feed(inputs)
        with self._explained("time", "Check the GPU's free memory."), self._on_gpu(), self._bound(feed):
            start, end = self._cuda.Event(), self._cuda.Event()

            def once() -> float:
                start.record(self._stream)
                self._launch()
                end.record(self._stream)
                end.synchronize()
                return end.time_since(start) / 1000

            yield once

    def _open(self, plan: bytes, dla_core: int | None) -> None:
        trt = self._trt
        self._runtime: tensorrt.Runtime = trt.Runtime(_logger(trt))
        if dla_core is not None:
            self._runtime.DLA_core = dla_core
        self._engine = engine = self._runtime.deserialize_cuda_engine(plan)
        self._context: tensorrt.IExecutionContext | None = None if engine is None else engine.create_execution_context()
        if self._context is None:
            raise EngineError("TensorRT refused the engine, and printed the reason.")
        self._stream = self._cuda.Stream()
        names = [engine.get_tensor_name(index) for index in range(engine.num_io_tensors)]
        self._dtypes = {name: np.dtype(trt.nptype(engine.get_tensor_dtype(name))) for name in names}
        self.input_names = [name for name in names if engine.get_tensor_mode(name) == trt.TensorIOMode.INPUT]
        if on_host := [name for name in names if engine.get_tensor_location(name) == trt.TensorLocation.HOST]:
            raise EngineError(f"{on_host} are shape tensors, which this runner cannot pass. Export them as constants.")
        self.output_names = [name for name in names if name not in self.input_names]
        self._inputs = {name: (self._dtypes[name], tuple(engine.get_tensor_shape(name))) for name in self.input_names}

    def _run(self, feed: dict[str, np.ndarray]) -> Sequence[np.ndarray]:
        with self._on_gpu(), self._bound(feed) as (outputs, buffers):
            self._launch()
            self._stream.synchronize()
            for name, array in outputs.items():
                if array.size:
                    self._cuda.memcpy_dtoh(array, buffers[name])
        return list(outputs.values())

    @contextmanager
    def _bound(self, feed: dict[str, np.ndarray]) -> Iterator[tuple[dict[str, np.ndarray], dict[str, object]]]:
        """Copy ``feed`` to the GPU. Yield empty arrays for the outputs, and the GPU's buffer of every tensor."""
        cuda, context = self._cuda, self._context
        assert context is not None
        for name, array in feed.items():
            if not context.set_input_shape(name, array.shape):
                raise EngineError(f"{name!r} of shape {array.shape} is outside the profile. Widen it by shapes=.")
        dims = {name: context.get_tensor_shape(name) for name in self.output_names}
        shapes = {name: tuple(each[axis] for axis in range(len(each))) for name, each in dims.items()}
        if unsized := [name for name, shape in shapes.items() if -1 in shape]:
            raise EngineError(f"The sizes of {unsized} depend on the data. Export them padded to a fixed size.")
        outputs = {name: np.empty(shape, self._dtypes[name]) for name, shape in shapes.items()}
        buffers = {}
        with ExitStack() as stack:
            for name, array in (feed | outputs).items():
                buffers[name] = cuda.mem_alloc(max(array.nbytes, 1))
                stack.callback(buffers[name].free)
                context.set_tensor_address(name, int(buffers[name]))
            for name, array in feed.items():
                if array.size:
                    cuda.memcpy_htod_async(buffers[name], array, self._stream)
            yield outputs, buffers

    def _launch(self) -> None:
        assert self._context is not None
        if not self._context.execute_async_v3(self._stream.handle):
            raise EngineError("TensorRT did not start the engine, and printed the reason.")

    @contextmanager
    def _on_gpu(self) -> Iterator[None]:
        self._primary.push()
        try:
            yield
        finally:
            self._cuda.Context.pop()
