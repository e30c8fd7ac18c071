"""The Q/DQ graph, which every backend gets and which verification checks."""

from pathlib import Path

from fxquant.custom_quantizer.backends import Backend
from fxquant.deploy.markers import MarkedModel
from fxquant.deploy.passes.barriers import OptimizerBarrierPass
from fxquant.deploy.passes.half import HalfPrecisionPass
from fxquant.deploy.passes.qdq import QdqPass
from fxquant.runtime.onnx_files import save_model


def write_qdq(marked: MarkedModel, backend: Backend, path: Path, fp16: bool = False) -> None:
    """Write the Q/DQ graph in the form that the runtime of ``backend`` needs."""
    model = QdqPass(marked.markers, backend.float_weights)(marked.model.clone()).model
    if backend.rounds_float_layers:
        OptimizerBarrierPass()(model)
    if fp16:
        HalfPrecisionPass()(model)
    save_model(model, path)
