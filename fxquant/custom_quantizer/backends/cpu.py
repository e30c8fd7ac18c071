"""The CPU runtimes. ONNX Runtime's integer kernels need their results quantized; OpenVINO fuses as TensorRT does."""

from dataclasses import replace

from fxquant.custom_quantizer.backends import base
from fxquant.custom_quantizer.backends.base import WEIGHT, Backend, Limits
from fxquant.custom_quantizer.backends.tensorrt import TENSORRT
from fxquant.fusion_rules import REARRANGING
from fxquant.kinds import Kind
from fxquant.scheme import QuantizeScheme

ONNXRUNTIME = Backend(
    "ONNXRuntime",
    replace(WEIGHT, scheme=replace(WEIGHT.scheme, bounded_pairs=True)),
    base.UINT8_ACTIVATION,
    weight_limits=Limits(max_bit=8),
    activation_limits=replace(base.ANY8_PER_TENSOR, dynamic=True),
    outputs=frozenset({Kind.CONV}),
    propagates=frozenset({Kind.ADD, Kind.MUL, Kind.CONCAT, Kind.AVG_POOL, Kind.ACTIVATION}),
    shares_scale=REARRANGING,
    bias_bit=32,
    patch_products=True,
    integer_lstm=True,
    stores_weights=True,
    rounds_float_layers=True,
    opset=20,  # It has Gelu.
    rewrites=("attention_operator", "residual_sums"),
    integer_products=True,
    block_weight=base.BLOCK_WEIGHT,
)
# Products of uint8 weights do not saturate. The bound applies if a config makes the weights symmetric.
_QNN_WEIGHT = replace(WEIGHT, scheme=QuantizeScheme(symmetry=False, bounded_pairs=True))
ONNX_QNN = replace(
    ONNXRUNTIME,
    name="ONNX_QNN",
    weight=_QNN_WEIGHT,
    activation_limits=base.ANY8_PER_TENSOR,
    writers=("qlinear",),
    qdq_suffix="_qdq",
    rewrites=(),
    integer_products=False,
)

OPENVINO = Backend(
    "OPENVINO",
    # On x86 without VNNI, products of 8-bit weights overflow a 16-bit sum.
    replace(WEIGHT, scheme=replace(WEIGHT.scheme, bit=7)),
    base.ACTIVATION,
    weight_limits=base.INT8,
    activation_limits=base.ANY8_PER_TENSOR,
    shares_scale=TENSORRT.shares_scale,
    residual=TENSORRT.residual,
    stores_weights=True,
    unsigned_after_relu=True,
    writers=("openvino",),
    unsigned_codes=True,
    block_weight=base.BLOCK_WEIGHT,
)
