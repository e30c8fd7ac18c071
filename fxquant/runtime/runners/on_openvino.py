"""The OpenVINO runner."""

import functools
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from fxquant.runtime.half import widened
from fxquant.runtime.loading import load_runtime
from fxquant.runtime.onnx_files import ModelSource, fits_protobuf, open_model
from fxquant.runtime.report import Layer
from fxquant.runtime.runners.base import Runner
from fxquant.runtime.runners.saturation import has_wide_products, saturates
from fxquant.runtime.unsigned_codes import UnsignedCodesPass
from fxquant.utils.logger import logger

_WEIGHTED = ("Convolution", "Deconvolution", "FullyConnected", "MatMul")
_NOT_KERNELS = ("Input", "Output", "Const")
_PRECISIONS = {
    "i8": "int8",
    "u8": "int8",
    "i4": "int4",
    "u4": "int4",
    "f32": "fp32",
    "f16": "fp16",
    "i32": "int32",
    "i64": "int64",
}


class OpenVinoRunner(Runner):
    """Runs on OpenVINO's CPU plugin.

    On x86 without VNNI, its integer sums saturate unless one operand fits 7 bits. A model with wider ones then runs
    in float, which is right but slower; ``exact=False`` keeps the integer kernels. ``fp32=False`` lets it run float
    layers in 16 bits where the CPU can.
    """

    def __init__(
        self, model: ModelSource, *, threads: int | None = None, exact: bool = True, fp32: bool = True
    ) -> None:
        super().__init__(model := _with_unsigned_codes(widened(model)), threads)
        core = load_runtime("openvino").Core()
        # Left to itself, OpenVINO picks bf16 or f16 for float layers where it can, and may round their inputs to INT8.
        settings: dict[str, str | int] = {"DYNAMIC_QUANTIZATION_GROUP_SIZE": "0"}
        if fp32:
            settings["INFERENCE_PRECISION_HINT"] = "f32"
        if threads is not None:
            settings["INFERENCE_NUM_THREADS"] = threads
        with self._explained("load", "Export it for the OPENVINO backend, with an opset that this release knows."):
            graph = core.read_model(self._source)
            if exact and _saturates() and has_wide_products(open_model(model)):
                logger.warning("Running in float: without VNNI, OpenVINO's products of two 8-bit operands saturate.")
                settings["LP_TRANSFORMS_MODE"] = "NO"
            self._compiled = core.compile_model(graph, "CPU", settings)
        self._request = self._compiled.create_infer_request()

    def layers(self) -> tuple[Layer, ...]:
        """Return the nodes of the compiled model."""
        layers = []
        for node in self._compiled.get_runtime_model().get_ordered_ops():
            info = node.get_rt_info()
            kind, dtype = (info[key].astype(str) for key in ("layerType", "runtimePrecision"))
            if kind not in _NOT_KERNELS:
                precision = _PRECISIONS.get(dtype, dtype)
                layers.append(Layer(node.get_friendly_name(), kind, precision, kind in _WEIGHTED))
        return tuple(layers)

    def _run(self, feed: dict[str, np.ndarray]) -> Sequence[np.ndarray]:
        # Not infer, which in a process confined to one core drops errors and returns the previous call's outputs.
        self._request.start_async(feed)
        self._request.wait()
        return [tensor.data.copy() for tensor in self._request.output_tensors]


def _with_unsigned_codes(source: ModelSource) -> ModelSource:
    """Return the model without the int8 activations that OpenVINO may get wrong, if it then fits one protobuf."""
    result = UnsignedCodesPass()(model := open_model(source))
    return ir.to_proto(ir.external_data.load_to_model(model)) if result.modified and fits_protobuf(model) else source


@functools.cache
def _saturates() -> bool:
    return saturates(lambda model, feed: OpenVinoRunner(model, exact=False).run(feed)["y"])
