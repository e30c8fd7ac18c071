"""The built-in backends."""

from dataclasses import replace
from typing import Any

from fxquant.config import QuantizerSettings
from fxquant.custom_quantizer.backends import Backend, Limits
from fxquant.kinds import PRODUCTS, Kind
from fxquant.scheme import QuantizeScheme

_REARRANGES = frozenset({Kind.MAX_POOL, Kind.RESHAPE, Kind.UPSAMPLE, Kind.DROPOUT, Kind.DROP_PATH})
_CONVOLUTIONS = frozenset({Kind.CONV, Kind.DECONV})
# MQBench's base set, and all that an integer-only accelerator runs.
_BASE = PRODUCTS | {Kind.ADD, Kind.MUL, Kind.AVG_POOL, Kind.MAX_POOL, Kind.UPSAMPLE, Kind.RESIZE, Kind.BATCH_NORM}
_EVERYTHING = _BASE | {Kind.ACTIVATION, Kind.CONCAT}

_WEIGHT = QuantizerSettings(
    QuantizeScheme(per_channel=True, symmetric_range=True), "MinMaxObserver", "TrackingFakeQuantize"
)
_SIGNED = QuantizerSettings(QuantizeScheme(), "HistogramMSEObserver", "LearnableFakeQuantize")
_ASYMMETRIC = replace(_SIGNED, scheme=QuantizeScheme(symmetry=False))
_ASYMMETRIC_WEIGHT = replace(_WEIGHT, scheme=_ASYMMETRIC.scheme)
_NARROW = QuantizeScheme(symmetric_range=True)
_LOGARITHMIC = QuantizerSettings(QuantizeScheme(number="log"), "MinMaxObserver", "NNIEFakeQuantize")

_INT8 = Limits(max_bit=8, asymmetric=False, unsigned=False)
_INT8_TENSOR = replace(_INT8, per_channel=False)
_ANY_8_TENSOR = Limits(max_bit=8, per_channel=False)
_UINT8_TENSOR = replace(_ANY_8_TENSOR, fixed=("symmetry",))
_VITIS = replace(_INT8_TENSOR, fixed=("pot_scale",))
_NNIE = replace(_INT8_TENSOR, numbers=("log",))

_TENSORRT = Backend(
    "Tensorrt",
    _WEIGHT,
    _SIGNED,
    weight_limits=replace(_INT8, lowest_code=False, numbers=("int", "fp8"), blocks=True),
    activation_limits=replace(_INT8_TENSOR, numbers=("int", "fp8")),
    shares_scale=_REARRANGES | {Kind.CONCAT},
    residual=_CONVOLUTIONS,
    table=True,
    writers=("tensorrt",),
    float_weights=True,
)
_ONNXRUNTIME = Backend(
    "ONNXRuntime",
    replace(_WEIGHT, scheme=replace(_WEIGHT.scheme, bounded_pairs=True)),
    _ASYMMETRIC,
    weight_limits=Limits(max_bit=8),
    activation_limits=_ANY_8_TENSOR,
    outputs=frozenset({Kind.CONV}),
    propagates=frozenset({Kind.ADD, Kind.MUL, Kind.CONCAT, Kind.AVG_POOL, Kind.ACTIVATION}),
    shares_scale=_REARRANGES,
    bias_bit=32,
    patch_products=True,
    rounds_float_layers=True,
    opset=20,  # It has Gelu.
)
_ACADEMIC = Backend(
    "Academic",
    QuantizerSettings(QuantizeScheme(), "MSEObserver", "LearnableFakeQuantize"),
    _SIGNED,
    folds=False,
    edge_bit=8,
)


def _accelerator(
    name: str, weight: QuantizerSettings, activation: QuantizerSettings, limits: Limits, writer: str, **others: Any
) -> Backend:
    """A runtime that keeps the inputs and the results of all its operations in integers."""
    kinds = others.pop("kinds", _BASE)
    table = Backend(name, weight, activation, limits, replace(limits, per_channel=False), kinds, kinds)
    return replace(table, **{"shares_scale": _REARRANGES, "writers": (writer,), **others})


BUILT_IN = (
    _TENSORRT,
    replace(
        _TENSORRT,
        name="Tensorrt_DLA",
        weight_limits=replace(_INT8, lowest_code=False),
        activation_limits=_INT8_TENSOR,
        inputs=_EVERYTHING,
        outputs=_EVERYTHING,
        residual=frozenset(),
    ),
    replace(_TENSORRT, name="Tensorrt_NLP", residual=_CONVOLUTIONS | {Kind.LINEAR}, table=False, writers=()),
    _ONNXRUNTIME,
    replace(
        _ONNXRUNTIME,
        name="ONNX_QNN",
        # Its uint8 weights do not saturate. The bound applies if a config makes them symmetric.
        weight=replace(_WEIGHT, scheme=QuantizeScheme(symmetry=False, bounded_pairs=True)),
        writers=("qlinear",),
        qdq_suffix="_qdq",
    ),
    Backend(
        "OPENVINO",
        # On x86 without VNNI, products of 8-bit weights overflow a 16-bit sum.
        replace(_WEIGHT, scheme=replace(_WEIGHT.scheme, bit=7)),
        _SIGNED,
        weight_limits=_INT8,
        activation_limits=_ANY_8_TENSOR,
        shares_scale=_REARRANGES | {Kind.CONCAT},
        residual=_CONVOLUTIONS,
        unsigned_after_relu=True,
        writers=("openvino",),
    ),
    Backend("QDQ", _WEIGHT, _SIGNED, shares_scale=_REARRANGES, residual=_CONVOLUTIONS, float_weights=True),
    _ACADEMIC,
    replace(_ACADEMIC, name="Academic_NLP", edge_bit=None),
    _accelerator("SNPE", _ASYMMETRIC_WEIGHT, _ASYMMETRIC, Limits(), "snpe", kinds=_EVERYTHING, bias_bit=32),
    _accelerator(
        "PPLW8A16", _ASYMMETRIC_WEIGHT, replace(_SIGNED, scheme=QuantizeScheme(symmetry=False, bit=16)), Limits(), "ppl"
    ),
    _accelerator("PPLCUDA", _WEIGHT, _SIGNED, _INT8, "ppl-cuda"),
    _accelerator(
        "Vitis",
        QuantizerSettings(QuantizeScheme(pot_scale=True), "MinMaxFloorObserver", "TqtFakeQuantize"),
        QuantizerSettings(QuantizeScheme(pot_scale=True, ties_up=True), "PoTModeObserver", "TqtFakeQuantize"),
        _VITIS,
        "vitis",
        kinds=_BASE | {Kind.CONCAT},
        bias_bit=8,
    ),
    _accelerator(
        "Tengine_u8", _ASYMMETRIC_WEIGHT, _ASYMMETRIC, _UINT8_TENSOR, "tengine", kinds=_EVERYTHING, bias_bit=32
    ),
    _accelerator("NNIE", _LOGARITHMIC, _LOGARITHMIC, _NNIE, "nnie", outputs=frozenset()),
    _accelerator(
        "STPU",
        replace(_WEIGHT, scheme=_NARROW),
        replace(_SIGNED, scheme=_NARROW),
        replace(_INT8_TENSOR, lowest_code=False),
        "stpu",
        shares_scale=_REARRANGES | {Kind.CONCAT},
        bias_bit=32,
    ),
)
