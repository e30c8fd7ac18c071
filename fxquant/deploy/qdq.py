from fxquant.custom_quantizer.backends import Backend
from fxquant.deploy.edit import Editor
from fxquant.deploy.markers import MarkedModel
from fxquant.deploy.passes.barriers import OptimizerBarrierPass
from fxquant.deploy.passes.qdq import QdqPass


def to_qdq(marked: MarkedModel, backend: Backend) -> Editor:
    model = QdqPass(marked.markers, backend.float_weights)(marked.model.clone()).model
    return Editor(OptimizerBarrierPass()(model).model if backend.rounds_float_layers else model)
