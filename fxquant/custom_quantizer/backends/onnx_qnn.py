"""ONNX Runtime with QLinear operators and uint8 weights."""

from dataclasses import replace

from fxquant.custom_quantizer.backends import onnxruntime
from fxquant.custom_quantizer.backends.base import WEIGHT
from fxquant.scheme import QuantizeScheme

# Products of uint8 weights do not saturate. The bound applies if a config makes the weights symmetric.
_WEIGHT = replace(WEIGHT, scheme=QuantizeScheme(symmetry=False, bounded_pairs=True))
BACKEND = replace(onnxruntime.BACKEND, name="ONNX_QNN", weight=_WEIGHT, writers=("qlinear",), qdq_suffix="_qdq")
