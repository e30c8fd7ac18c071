"""TensorRT for transformers: a linear layer takes a residual sum too, and no table is written."""

from dataclasses import replace

from fxquant.custom_quantizer.backends import tensorrt
from fxquant.kinds import LAYERS

BACKEND = replace(tensorrt.BACKEND, name="Tensorrt_NLP", residual=LAYERS, table=False, writers=())
