"""The formats that keep the quantizers in the graph: Q/DQ, QLinear operators, and OpenVINO's FakeQuantize."""

import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from fxquant.custom_quantizer.backends import Backend
from fxquant.deploy.markers import STORED_DOMAIN, MarkedModel
from fxquant.deploy.passes.barriers import OptimizerBarrierPass
from fxquant.deploy.passes.fake_quantize import FakeQuantizePass
from fxquant.deploy.passes.integer_products import IntegerProductsPass
from fxquant.deploy.passes.lookups import LookupPass
from fxquant.deploy.passes.nbits import NBitsPass
from fxquant.deploy.passes.qdq import QdqPass
from fxquant.deploy.passes.recurrent import RecurrentPass
from fxquant.deploy.writers.job import Job, register_writer
from fxquant.runtime.onnx_files import save_model
from fxquant.runtime.runners.on_onnxruntime import save_fused
from fxquant.runtime.unsigned_codes import UnsignedCodesPass

_DYNAMIC_QUANTIZATION = (
    "On some CPUs, OpenVINO rounds the inputs of weights in blocks to 8 bits, which was not simulated. "
    "Compile the model with DYNAMIC_QUANTIZATION_GROUP_SIZE set to 0, as create_runner does."
)


def qdq_graph(marked: MarkedModel, backend: Backend) -> ir.Model:
    """Return the Q/DQ graph, which every backend gets and which is verified, in the form that its runtime needs."""
    model = marked.model.clone()
    if backend.block_weight:
        NBitsPass(marked.markers, pads_inputs="openvino" in backend.writers)(model)
    QdqPass(marked.markers, backend.float_weights)(model)
    if backend.integer_products:
        IntegerProductsPass()(model)
    if backend.rounds_float_layers:
        OptimizerBarrierPass()(model)
    if backend.unsigned_codes:
        UnsignedCodesPass()(model)
    RemoveUnusedNodesPass()(model)
    return _with_stored_weights(model, marked)


def _with_stored_weights(model: ir.Model, marked: MarkedModel) -> ir.Model:
    """Write the embeddings and recurrent layers. That comes last, so that a table finds the constants of its head."""
    RecurrentPass(marked.markers)(model)
    LookupPass(marked.markers)(model)
    model.opset_imports.pop(STORED_DOMAIN, None)
    return model


@register_writer("qlinear")
def write_qlinear(job: Job) -> None:
    """Let ONNX Runtime itself make the model from the Q/DQ graph."""
    save_fused(job.path("_qdq.onnx"), job.path(".onnx"))


@register_writer("openvino")
def write_openvino(job: Job) -> None:
    if (packed := NBitsPass(job.marked.markers, pads_inputs=True)(job.marked.model.clone())).modified:
        job.notes.append(_DYNAMIC_QUANTIZATION)
    model = FakeQuantizePass(job.marked.markers)(packed.model).model
    save_model(_with_stored_weights(model, job.marked), job.path("_deploy_model.onnx"))
