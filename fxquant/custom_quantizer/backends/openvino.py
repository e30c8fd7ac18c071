"""OpenVINO on a CPU, which fuses as TensorRT does."""

from dataclasses import replace

from fxquant.custom_quantizer.backends.base import ACTIVATION, ANY8_PER_TENSOR, INT8, WEIGHT, Backend
from fxquant.custom_quantizer.backends.tensorrt import TENSORRT

OPENVINO = Backend(
    "OPENVINO",
    # On x86 without VNNI, products of 8-bit weights overflow a 16-bit sum.
    replace(WEIGHT, scheme=replace(WEIGHT.scheme, bit=7)),
    ACTIVATION,
    weight_limits=INT8,
    activation_limits=ANY8_PER_TENSOR,
    shares_scale=TENSORRT.shares_scale,
    residual=TENSORRT.residual,
    unsigned_after_relu=True,
    writers=("openvino",),
)
