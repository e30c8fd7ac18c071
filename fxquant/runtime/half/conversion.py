"""Writes FP16 into a graph, for builds that take every type from it, and takes it out again.

    DQ -> Conv -> Relu -> Q   =>   the same nodes, with weights, biases and scales in FP16

This is the form that NVIDIA's own tools write. A Cast stands only where FP16 meets FP32. Each scale is rounded, by
0.05 % at most unless it is subnormal, and weights keep their codes.

NVFP4 and MXFP8 quantize a tensor of either type. NVFP4's scales are too small for FP16, so its DQ nodes stay in FP32
before a Cast, which TensorRT takes into the product. MXFP8's DQ is told to give FP16.
"""

from collections.abc import Container, Iterator, Mapping

import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike
from onnx_ir.passes.common import ShapeInferencePass

from fxquant.kinds import Kind
from fxquant.runtime.block_formats import gives_values, is_block_dequantize, is_dynamic_quantize
from fxquant.runtime.editor import Editor
from fxquant.runtime.half.choice import HalfChoice
from fxquant.runtime.onnx_files import ModelSource, fits_protobuf, open_model
from fxquant.runtime.operators import COPYING, activations, constant, is_dequantize, is_quantize, kind_of, operand

_FLOAT, _HALF = ir.DataType.FLOAT, ir.DataType.FLOAT16
_MARK = "fxquant.fp16"  # In the metadata of a model that has been converted.
_OUTPUT_TYPE = "output_dtype"
LOWEST_OPSET = 19
"""The first opset whose Q/DQ nodes take FP16."""


def holds_half(model: ir.Model) -> bool:
    """Return whether `HalfPrecisionPass` has written FP16 into a model."""
    return _MARK in model.metadata_props


def widened(source: ModelSource) -> ModelSource:
    """Return a model for a CPU runtime: in FP32 if it `holds_half` and then fits one protobuf, and else as it is."""
    model = open_model(source)
    if not holds_half(model) or not fits_protobuf(model, growth=2):
        return source
    return ir.to_proto(ir.external_data.load_to_model(WidenPass()(model).model))


def half_scale(scale: ArrayLike) -> np.ndarray:
    """Return the nearest positive FP16 value to each scale."""
    return np.maximum(np.asarray(scale).astype(np.float16), np.finfo(np.float16).smallest_subnormal)


def infer_types(model: ir.Model) -> None:
    """Give every tensor its type, as far as ONNX can tell it."""
    ShapeInferencePass(strict_mode=False)(model)


class HalfPrecisionPass(ir.passes.InPlacePass):
    """Ensures that inputs and outputs stay FP32. A model that has FP16 of its own is left alone.

    ``seen`` is as for `HalfChoice`, and the nodes whose names are ``excluded`` stay in FP32.
    """

    def __init__(self, seen: Mapping[str, float] | None = None, excluded: Container[str | None] = ()) -> None:
        self.seen, self.excluded = seen or {}, excluded

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        infer_types(model)
        self.editor, graph = Editor(model), model.graph
        chosen = HalfChoice(graph, self.seen).nodes(self.excluded)
        if not chosen or any(value.dtype == _HALF for value in activations(graph)):
            return ir.passes.PassResult(model, False)
        self._casts: dict[tuple[ir.Value, bool], ir.Value] = {}
        for node in list(graph):
            if node in chosen and is_block_dequantize(node) and _OUTPUT_TYPE in node.attributes:
                _set_output_type(node, _HALF)
            elif kind_of(node) is not Kind.METADATA and not _keeps_types(node):
                self._convert(node, node in chosen)
        self._restore_names()
        for index, value in enumerate(graph.outputs):
            if value.dtype == _HALF:
                name, value.name = value.name, self.editor.fresh(f"{value.name}_f16")
                graph.outputs[index] = result = ir.val(name, _FLOAT, value.shape)
                graph.append(ir.node("Cast", [value], {"to": _FLOAT}, outputs=[result], name=f"Cast_{name}"))
        model.metadata_props[_MARK] = "1"
        return ir.passes.PassResult(model, True)

    def _convert(self, node: ir.Node, in_half: bool) -> None:
        # The weight of a Q is converted before its scale, which it needs in FP32.
        for index, value in enumerate(node.inputs):
            wanted = _HALF if in_half and not (node.op_type == "Resize" and index) else _FLOAT  # Its scales are FP32.
            if value is not None and value.dtype in (_FLOAT, _HALF) and value.dtype != wanted:
                node.replace_input_with(index, self._cast(node, index, wanted))
        for value in node.outputs if in_half else ():
            if value.dtype == _FLOAT:
                value.type = ir.TensorType(_HALF)

    def _cast(self, reader: ir.Node, index: int, dtype: ir.DataType) -> ir.Value:
        """Return an input of ``reader`` in the other type."""
        value, rounds = operand(reader, index), is_quantize(reader) or is_dequantize(reader)
        array, name = constant(value), f"{value.name}_{dtype.short_name()}"
        if (key := (value, rounds and array is not None)) not in self._casts:
            if array is None:
                self._casts[key] = self.editor.add(reader, name, "Cast", value, to=dtype)
                self._casts[key].type, self._casts[key].shape = ir.TensorType(dtype), value.shape
            else:
                array = half_scale(array) if rounds and index else _on_half_grid(array, reader) if rounds else array
                self._casts[key] = self.editor.initializer(name, ir.tensor(array.astype(np.float16)))
        return self._casts[key]

    def _restore_names(self) -> None:
        """Give each constant that exists only in FP16 its name back."""
        initializers = self.editor.graph.initializers
        for (old, _), new in self._casts.items():
            if initializers.get(name := str(old.name)) is old and not old.uses() and not old.is_graph_output():
                del initializers[name]
                new.name = name


def _keeps_types(node: ir.Node) -> bool:
    """Return whether a node quantizes or dequantizes NVFP4 or MXFP8, or their scales."""
    gives_scales = is_dequantize(node) and any(map(is_block_dequantize, node.successors()))
    return gives_scales or is_dynamic_quantize(node) or is_block_dequantize(node)


def _set_output_type(dequantize: ir.Node, dtype: ir.DataType) -> None:
    dequantize.attributes[_OUTPUT_TYPE] = ir.AttrInt64(_OUTPUT_TYPE, int(dtype))
    dequantize.outputs[0].type = ir.TensorType(dtype)


def _on_half_grid(weight: np.ndarray, quantize: ir.Node) -> np.ndarray:
    """Return the weight that has the same codes once the scale of its Q is FP16."""
    scale = np.asarray(constant(quantize.inputs[1]))
    factor = half_scale(scale).astype(np.float32) / scale
    if factor.ndim:
        factor = factor.reshape(-1, *[1] * (weight.ndim - 1 - quantize.attributes.get_int("axis", 1) % weight.ndim))
    return weight * factor


class WidenPass(ir.passes.InPlacePass):
    """Makes a model that `holds_half` compute in FP32, for runtimes that have no use for FP16.

    With ``rounding``, each result that was FP16 is rounded to it, so that any runtime shows what FP16 costs.
    """

    def __init__(self, rounding: bool = False) -> None:
        self.rounding = rounding

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        if not holds_half(model):
            return ir.passes.PassResult(model, False)
        del model.metadata_props[_MARK]
        self.editor, graph = Editor(model), model.graph
        for value in graph.initializers.values():
            if value.dtype == _HALF and value.const_value is not None:
                value.const_value = ir.tensor(value.const_value.numpy().astype(np.float32), name=value.name)
                value.type = ir.TensorType(_FLOAT)
        casts = [node for node in graph if node.op_type == "Cast" and _HALF in _types(node)]
        for value in [each for each in activations(graph) if each.dtype == _HALF]:
            value.type, node = ir.TensorType(_FLOAT), value.producer()
            if node is not None and is_block_dequantize(node):
                _set_output_type(node, _FLOAT)
            # An integer kernel takes the codes themselves, so a DQ rounds nothing.
            if self.rounding and kind_of(node) not in COPYING and not gives_values(node):
                self._round(value)
        for node in casts:
            self.editor.replace(node, operand(node))
        return ir.passes.PassResult(model, True)

    def _round(self, value: ir.Value) -> None:
        uses, node = list(value.uses()), value.producer()
        assert node is not None
        narrow, wide = (ir.val(self.editor.fresh(f"{value.name}_rounded"), x, value.shape) for x in (_HALF, _FLOAT))
        node.append(ir.node("Cast", [x], {"to": y.dtype}, outputs=[y]) for x, y in ((value, narrow), (narrow, wide)))
        for reader, index in uses:
            reader.replace_input_with(index, wide)


def _types(node: ir.Node) -> Iterator[ir.DataType | None]:
    return (each.dtype for each in (*node.inputs, *node.outputs) if each is not None)
