"""Simplifications of the exported graph that every format shares."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common as passes

from fxquant.deploy.edit import Editor
from fxquant.deploy.markers import MarkedModel, Marker
from fxquant.deploy.smoothing import place_gains


def tidy(marked: MarkedModel, labels: Mapping[tuple[str, int], str]) -> None:
    """Simplify the graph, and give the axes of its inputs and outputs their ``labels``."""
    model, editor = marked.model, Editor(marked.model)
    made: dict[tuple[Marker, Any], ir.Value] = {}
    for node, marker in marked.marked_nodes():
        if marker.value is not None and marker.grid is None:
            editor.replace(node, editor.constant(marker.name, marker.value))
        elif node.inputs and (marker, node.inputs[0]) in made:
            editor.replace(node, made[marker, node.inputs[0]])
        elif node.inputs:  # Dropout is gone now, and has left some quantizers feeding themselves.
            made[marker, node.inputs[0]] = made[marker, node.outputs[0]] = node.outputs[0]
    for node in list(model.graph):
        if node.op_type == "BatchNormalization":
            _to_scale_and_shift(editor, node)
        elif node.op_type == "ReduceMean":
            _to_global_pool(editor, node)
    place_gains(marked, editor)
    _name_axes(model.graph, labels)
    # The exporter's notes hold the paths and source lines of the user's machine.
    passes.ClearMetadataAndDocStringPass()(model)
    for value in (
        *model.graph.inputs,
        *model.graph.initializers.values(),
        *(v for n in model.graph for v in n.outputs),
    ):
        value.metadata_props.clear()
    model.producer_name, model.producer_version = "fxquant", None


def _to_scale_and_shift(editor: Editor, node: ir.Node) -> None:
    x, *parameters = node.inputs
    tensors = [each and ir.convenience.get_const_tensor(each) for each in parameters]
    if (
        x is None
        or x.shape is None
        or any(each is None for each in tensors)
        or node.attributes.get_int("training_mode")
    ):
        return
    gamma, beta, mean, variance = (each.numpy().reshape(-1, *[1] * (len(x.shape) - 2)) for each in tensors)  # type: ignore[union-attr]
    scale = gamma / np.sqrt(variance + np.float32(node.attributes.get_float("epsilon", 1e-5)))
    name = node.outputs[0].name
    scaled = editor.add(node, f"{name}_scaled", "Mul", x, editor.constant(f"{name}.scale", scale))
    scaled.type, scaled.shape = x.type, x.shape
    editor.replace(
        node, editor.add(node, f"{name}_shifted", "Add", scaled, editor.constant(f"{name}.shift", beta - mean * scale))
    )


def _to_global_pool(editor: Editor, node: ir.Node) -> None:
    """Runtimes have integer kernels for this spelling of a mean over all positions, and not for torch's."""
    x, result = node.inputs[0], node.outputs[0]
    axes = node.inputs[1] and ir.convenience.get_const_tensor(node.inputs[1]) if len(node.inputs) > 1 else None
    if x is None or x.shape is None or len(x.shape) != 4 or not axes or sorted(axes.numpy().reshape(-1) % 4) != [2, 3]:
        return
    pooled = editor.add(node, f"{result.name}_pooled", "GlobalAveragePool", x)
    pooled.type, pooled.shape = x.type, ir.Shape([*x.shape[:2], 1, 1])
    keeps = node.attributes.get_int("keepdims", 1)
    editor.replace(node, pooled if keeps else editor.add(node, f"{result.name}_flat", "Flatten", pooled))


def _name_axes(graph: ir.Graph, labels: Mapping[tuple[str, int], str]) -> None:
    names: dict[str, str] = {}
    for value in (*graph.inputs, *graph.outputs):
        for axis, size in enumerate(value.shape or ()):
            if not isinstance(size, int) and (label := labels.get((str(value.name), axis))):
                names.setdefault(str(size), label)
    for value in (*graph.inputs, *(each for node in graph for each in node.outputs)):
        if value.shape is not None:
            value.shape = ir.Shape([names.get(str(size), size) for size in value.shape])
