"""The nodes that ``convert_deploy`` would write for one marker, repeated as calls that an exporter traces."""

from collections.abc import Callable

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from fxquant.custom_quantizer.backends import Backend
from fxquant.deploy.markers import DOMAIN, Marker, Role
from fxquant.deploy.passes.cleanup import RemoveIdleMarkersPass
from fxquant.deploy.passes.qdq import QdqPass
from fxquant.deploy.passes.smoothing import SmoothingPass
from fxquant.deploy.torch_onnx.barriers import Barriers
from fxquant.deploy.torch_onnx.nodes import LOWEST_OPSET, onnx_node
from fxquant.errors import ExportError
from fxquant.runtime.operators import is_dequantize, is_quantize, operand
from fxquant.runtime.unsigned_codes import UnsignedCodesPass
from fxquant.utils.trees import map_tensors

_IN_TORCH: dict[str, Callable[..., Tensor]] = {
    "Mul": torch.mul,
    "Add": torch.add,
    "Div": torch.div,
    "Floor": torch.floor,
    "Min": torch.minimum,
    "Max": torch.maximum,
    "Abs": torch.abs,
    "ReduceMax": lambda x: x.amax(-1, keepdim=True),
}


class Spelling:
    """The graph of one marker, whose tensor has ``rank`` axes. It must be made apart from the trace."""

    def __init__(self, marker: Marker, backend: Backend, rank: int, device: torch.device) -> None:
        grid, self.name = marker.grid, marker.name
        if grid is not None and (not grid.format.is_integer or (grid.dynamic or grid).block_size or _is_wide(marker)):
            raise ExportError(
                f"{marker.name!r} is not quantized to integers of at most 8 bits with a scale for each tensor or "
                "channel, and torch's exporters can be given nothing else. Use fxquant.convert_deploy."
            )
        marker, self.grid = map_tensors(Tensor.cpu, marker), grid
        self.graph = _graph(marker, backend, rank)
        with torch.inference_mode(False):
            arrays = ((x, np.array(x.const_value.numpy())) for x in self.graph.initializers.values() if x.const_value)
            self.constants = {value: torch.from_numpy(array).to(device) for value, array in arrays}

    def apply(self, x: Tensor | None, barriers: Barriers) -> Tensor:
        """Return the marker's result for the activation ``x``, or its weight or bias."""
        tensors = self.constants | ({} if x is None else {self.graph.inputs[0]: x})
        for node in self.graph:
            first, *others = (tensors[each] for each in node.inputs if each is not None)
            axis = node.attributes.get_int("axis")
            if node.op_type == "DynamicQuantizeLinear" and self.grid is not None:  # The exporters lack the operator.
                own = self.grid.in_blocks(first)
                others = [own.scale.reshape(()), own.zero_point.reshape(()).to(torch.uint8)]
                tensors |= dict(zip(node.outputs[1:], others, strict=True))
            if is_quantize(node) or node.op_type == "DynamicQuantizeLinear":
                result = onnx_node("QuantizeLinear", barriers.hidden(first, unless=self.name), *others, axis=axis)
            elif is_dequantize(node):
                result = barriers.note(onnx_node(node.op_type, first, *others, axis=axis), self.name)
            elif node.op_type == "Clip":
                result = first.clamp(*(_number(operand(node, index)) for index in (1, 2)))
            else:
                result = first if node.op_type == "Identity" else _IN_TORCH[node.op_type](first, *others)
            tensors[node.outputs[0]] = result
        return tensors[self.graph.outputs[0]]


def _is_wide(marker: Marker) -> bool:
    """Return whether a grid needs a later opset than any exporter is sure to write. A bias's int32 does not."""
    grid = marker.grid
    return grid is not None and marker.role is not Role.BIAS and grid.format.lowest_opset(grid) > LOWEST_OPSET


def _number(value: ir.Value) -> float:
    assert value.const_value is not None
    return value.const_value.numpy().item()


def _graph(marker: Marker, backend: Backend, rank: int) -> ir.Graph:
    x, y = (ir.val(name, ir.DataType.FLOAT, [None] * rank) for name in "xy")
    inputs = [x] if marker.value is None else []
    node = ir.node("Marker", inputs, {"number": 0}, domain=DOMAIN, outputs=[y])
    model = ir.Model(ir.Graph(inputs, [y], nodes=[node], opset_imports={"": LOWEST_OPSET}), ir_version=8)
    markers = [marker]
    for each in (RemoveIdleMarkersPass(markers), SmoothingPass(markers), QdqPass(markers, backend.float_weights)):
        each(model)
    if backend.unsigned_codes:
        UnsignedCodesPass()(model)
    return model.graph
