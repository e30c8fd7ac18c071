"""The TVM runner: compiled for this CPU, and cached."""

import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import onnx

from fxquant.errors import EngineError
from fxquant.runtime.cache import Build, cached, model_digest
from fxquant.runtime.onnx_files import ModelSource, load_model
from fxquant.runtime.profiles import Shape
from fxquant.runtime.report import Layer
from fxquant.runtime.runners.base import Runner
from fxquant.runtime.tvm_compile import REMEDY, compile_model, load_tvm
from fxquant.utils.logger import logger

if TYPE_CHECKING:
    from tvm.relax import VirtualMachine

_LOADED_SHAPES = 8  # Each holds its own copy of the weights.


class TvmRunner(Runner):
    """Runs with symbolic dynamic axes. A model that TVM cannot compile so is compiled for each shape it meets.

    TVM's untuned kernels run on one thread, which is within any limit that ``threads`` sets.
    """

    def __init__(self, model: ModelSource, *, threads: int | None = None) -> None:
        super().__init__(model, threads)
        self._tvm = load_tvm()
        self._digest = model_digest(model)
        # Kept, so that a later shape is compiled from the content that was hashed, whatever became of the file.
        self._model: onnx.ModelProto | None = (
            onnx.ModelProto.FromString(self._source) if isinstance(self._source, bytes) else load_model(self._source)
        )
        self._by_shape: dict[tuple[Shape, ...], VirtualMachine] = {}
        self._layers: tuple[Layer, ...] | None = None
        self._machine = None
        try:
            self._machine, self._model = self._load({}), None
        except EngineError as error:
            static = all(shape is not None and -1 not in shape for _, shape in self._inputs.values())
            if static or isinstance(error.__cause__, NotImplementedError):
                raise
            logger.info("TVM compiles %s for each shape, as it cannot keep the axes symbolic: %s", self._label, error)

    def layers(self) -> tuple[Layer, ...]:
        """Return the fused kernels. If the model is compiled for each shape, they are those that were loaded last."""
        if self._layers is None:
            raise EngineError(f"TVM compiles {self._label} for each shape, and has met none yet. Call run first.")
        return self._layers

    def _run(self, feed: dict[str, np.ndarray]) -> Sequence[np.ndarray]:
        machine = self._machine or self._for_shapes({name: array.shape for name, array in feed.items()})
        result = machine["main"](*map(self._tvm.runtime.tensor, feed.values()))
        outputs = [result] if len(self.output_names) == 1 else result
        # The result of a Shape node is a tuple.
        return [each.numpy() if hasattr(each, "numpy") else np.array(each, np.int64) for each in outputs]

    def _for_shapes(self, shapes: dict[str, Shape]) -> "VirtualMachine":
        key = tuple(shapes.values())
        machine = self._by_shape[key] = self._by_shape.pop(key, None) or self._load(shapes)
        if len(self._by_shape) > _LOADED_SHAPES:
            del self._by_shape[next(iter(self._by_shape))]
        return machine

    def _load(self, shapes: dict[str, Shape]) -> "VirtualMachine":
        tvm, host = self._tvm, self._tvm.target.codegen
        action = f"run the shapes {shapes} through" if shapes else "load"
        cpu = str(host.llvm_get_system_cpu())
        with self._explained(action, REMEDY), tempfile.TemporaryDirectory(prefix="fxquant-") as folder:
            library = Path(folder) / "model.so"

            def build() -> Build:
                assert self._model is not None
                compiled = compile_model(self._model, shapes, cpu)
                compiled.link(library)
                return Build(library.read_bytes(), compiled.layers)

            key = (self._digest, shapes, tvm.__version__, str(host.llvm_get_system_triple()), cpu)
            result = cached("tvm", key, build)
            # A copy of the bytes that were checked, which no other process replaces.
            library.write_bytes(result.binary)
            machine = tvm.relax.VirtualMachine(tvm.runtime.load_module(str(library)), tvm.cpu())
        self._layers = result.layers
        return machine
