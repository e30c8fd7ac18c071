"""TensorRT on NVIDIA's DLA, which holds every tensor in INT8."""

from dataclasses import replace

from fxquant.custom_quantizer.backends import tensorrt
from fxquant.custom_quantizer.backends.base import EVERY_KIND, INT8, INT8_PER_TENSOR

BACKEND = replace(
    tensorrt.BACKEND,
    name="Tensorrt_DLA",
    weight_limits=replace(INT8, lowest_code=False),
    activation_limits=INT8_PER_TENSOR,
    inputs=EVERY_KIND,
    outputs=EVERY_KIND,
    residual=frozenset(),
)
