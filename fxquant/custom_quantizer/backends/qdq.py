"""A Q/DQ graph for no runtime in particular. It takes any scheme."""

from fxquant.custom_quantizer.backends import tensorrt
from fxquant.custom_quantizer.backends.base import ACTIVATION, WEIGHT, Backend
from fxquant.fusion_rules import REARRANGING

BACKEND = Backend(
    "QDQ", WEIGHT, ACTIVATION, shares_scale=REARRANGING, residual=tensorrt.BACKEND.residual, float_weights=True
)
