"""A Q/DQ graph for no runtime in particular. It takes any scheme."""

from fxquant.custom_quantizer.backends.base import ACTIVATION, WEIGHT, Backend
from fxquant.custom_quantizer.backends.tensorrt import TENSORRT
from fxquant.fusion_rules import REARRANGING

QDQ = Backend("QDQ", WEIGHT, ACTIVATION, shares_scale=REARRANGING, residual=TENSORRT.residual, float_weights=True)
