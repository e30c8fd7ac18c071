"""The ONNX Runtime runner, set up to compute what the file says on every CPU."""

import functools
import re
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import onnx
import onnx_ir as ir

from fxquant.errors import EngineError
from fxquant.runtime.block_formats import StandardBlocksPass
from fxquant.runtime.loading import load_runtime
from fxquant.runtime.onnx_files import ModelSource, open_model
from fxquant.runtime.report import Layer
from fxquant.runtime.runners.base import Runner
from fxquant.runtime.runners.saturation import has_saturating_pairs, saturates
from fxquant.runtime.runners.x86_passes import UnshareWeightsPass, UnsignedProductsPass, UnsignedWeightsPass
from fxquant.runtime.unsigned_codes import UnsignedCodesPass

if TYPE_CHECKING:
    from onnxruntime import InferenceSession

_SETTINGS = {
    # Without VNNI, x86 sums pairs of uint8 * int8 products in 16 bits, which saturate. This takes uint8 weights
    # instead. It more than doubles a convolution's time, on CPUs that have no need of it too.
    "session.x64quantprecision": "1",
    "session.disable_double_qdq_remover": "1",  # It replaces two Q/DQ pairs in a row by a third grid.
    # By default, a product with only its weight quantized gets its activations rounded to 8 bits too.
    "session.qdq_matmulnbits_accuracy_level": "1",
}
# This pass rounds float weights and biases that lie between a DQ and a Q, which the simulation never saw.
_DISABLED_PASSES = ["WeightBiasQuantization"]
_REMEDY = "Export it for the ONNXRuntime backend, with an opset that this release knows."
_WEIGHTED = re.compile(r"Conv|Gemm|MatMul|Attention")
_INTEGER = re.compile(r"^(QLinear|QGemm|QAttention|DynamicQuantizeMatMul)|Integer")
_PRECISIONS = {"uint8": "int8", "float": "fp32", "float16": "fp16", "bfloat16": "bf16", "double": "fp64"}


class OnnxRuntimeRunner(Runner):
    """Runs on ONNX Runtime's CPU provider."""

    def __init__(self, model: ModelSource, *, threads: int | None = None, optimize: bool = True) -> None:
        super().__init__(model, threads)
        self._threads, self._settings = threads, dict(_SETTINGS)
        if not isinstance(model, onnx.ModelProto):
            self._settings["session.model_external_initializers_file_folder_path"] = str(Path(model).absolute().parent)
        edited = open_model(model)
        if StandardBlocksPass()(edited).modified:
            self._source = ir.to_proto(edited).SerializeToString()
        # ONNX Runtime's optimizer takes every zero point for an integer, which those of FP8 and FP4 are not.
        types = {value.dtype for value in edited.graph.initializers.values() if value.dtype}
        optimize &= not any(each.is_floating_point() and each.bitwidth <= 8 for each in types)
        self._level = "ORT_ENABLE_ALL" if optimize else "ORT_DISABLE_ALL"
        if UnsignedProductsPass()(edited).modified:
            self._source = ir.to_proto(edited).SerializeToString()
        saturating = _saturates() and has_saturating_pairs(edited)
        if saturating and not optimize and UnsignedWeightsPass()(edited).modified:  # Else the optimizer does it.
            self._source = ir.to_proto(edited).SerializeToString()
        if optimize and not saturating:
            del self._settings["session.x64quantprecision"]
        try:
            self._session = self._open()
        except EngineError:
            # Only on failure, so that other CPUs and models pay for no copy.
            with self._explained("load", _REMEDY):
                UnsignedCodesPass()(edited)  # An activation that folds to a constant is converted as a weight is.
                self._source = ir.to_proto(UnshareWeightsPass()(edited).model).SerializeToString()
            self._session = self._open()

    def layers(self) -> tuple[Layer, ...]:
        """Return the nodes of the optimized graph. Only a new session can write that, so the model is loaded again."""
        with tempfile.TemporaryDirectory(prefix="fxquant-") as folder:
            path = Path(folder) / "optimized.onnx"
            self._open(path)
            graph = onnx.load(path, load_external_data=False).graph
        types = {value.name: value.type.tensor_type.elem_type for value in (*graph.input, *graph.value_info)}
        types |= {tensor.name: tensor.data_type for tensor in graph.initializer}
        layers = []
        for node in graph.node:
            read = types.get(node.input[0], 0) if node.input else 0
            # Tensors that the optimizer made have no recorded type. Theirs follows from the node that writes them.
            written = read
            if node.op_type in ("QuantizeLinear", "DequantizeLinear"):  # That of the zero point, or of the scale.
                written = types.get(node.input[2 if node.op_type == "QuantizeLinear" and node.input[2:] else 1], 0)
            for name in node.output:
                types.setdefault(name, written)
            kind, dtype = node.op_type, onnx.TensorProto.DataType.Name(read).lower() if read else "unknown"
            precision = "int8" if _INTEGER.search(kind) else _PRECISIONS.get(dtype, dtype)
            if kind == "MatMulNBits":
                precision = f"int{onnx.helper.get_node_attr_value(node, 'bits')}"
            layers.append(Layer(node.name or node.output[0], kind, precision, bool(_WEIGHTED.search(kind))))
        return tuple(layers)

    def _run(self, feed: dict[str, np.ndarray]) -> Sequence[np.ndarray]:
        return self._session.run(self.output_names, feed)

    def _open(self, dump: Path | None = None) -> "InferenceSession":
        weights = {"session.optimized_model_external_initializers_file_name": "weights"} if dump else {}
        with self._explained("load", _REMEDY):
            return _session(self._source, self._level, self._settings | weights, self._threads, dump)


def _session(
    source: str | bytes, level: str, settings: Mapping[str, str], threads: int | None = None, dump: Path | None = None
) -> "InferenceSession":
    """Return a session on the CPU at a ``level`` of optimization. It writes its optimized graph to ``dump``."""
    ort = load_runtime("onnxruntime")
    options = ort.SessionOptions()
    # Errors come back as exceptions, and the warnings are about passes that the user did not ask for.
    options.log_severity_level = 4
    options.graph_optimization_level = getattr(ort.GraphOptimizationLevel, level)
    options.intra_op_num_threads, options.optimized_model_filepath = threads or 0, str(dump or "")
    for key, value in settings.items():
        options.add_session_config_entry(key, value)
    return ort.InferenceSession(source, options, ["CPUExecutionProvider"], disabled_optimizers=_DISABLED_PASSES)


@functools.cache
def _saturates() -> bool:
    return saturates(lambda model, feed: _session(model.SerializeToString(), "ORT_ENABLE_ALL", {}).run(None, feed)[0])


def save_fused(source: Path, target: Path) -> None:
    """Write the Q/DQ model ``source`` with QLinear operators, at the level of optimization that suits every CPU."""
    _session(str(source), "ORT_ENABLE_EXTENDED", {}, dump=target)
