"""QuantizeLinear, DequantizeLinear and Sum as calls that both of torch's exporters write as these very nodes.

Under ``torch.export`` they are one operator, which computes in torch until an ONNX export takes it apart. So an
exported program gives the right results by itself, and ``torch.onnx.export`` still turns it into Q/DQ.
"""

from typing import Any

import torch
from torch import Tensor

from fxquant.deploy.torch_onnx.real_values import has_fake_tensors
from fxquant.deploy.traced_nodes import traced_as
from fxquant.errors import ExportError
from fxquant.scheme import along

LOWEST_OPSET = 13  # Before it, Q/DQ nodes have no axis.

torch.library.define("fxquant::onnx_node", "(str op_type, Tensor[] inputs, int? axis) -> Tensor")


def onnx_node(op_type: str, *inputs: Tensor, axis: int | None = None) -> Tensor:
    """Return the result of one of the three operators."""
    if not torch.jit.is_tracing():
        return torch.ops.fxquant.onnx_node(op_type, list(inputs), axis)

    def write(graph: Any, *values: object) -> object:
        if graph.opset < LOWEST_OPSET:
            raise ExportError(f"Q/DQ needs an opset_version of {LOWEST_OPSET} or more, not {graph.opset}.")
        return graph.op(op_type, *values, **{} if axis is None else {"axis_i": axis})

    return traced_as(write, lambda *tensors: _compute(op_type, tensors, axis), *inputs)


@torch.library.impl("fxquant::onnx_node", "CompositeImplicitAutograd")
def _decomposed(op_type: str, inputs: list[Tensor], axis: int | None) -> Tensor:
    if not (torch.onnx.is_in_onnx_export() and has_fake_tensors()):
        return _compute(op_type, tuple(inputs), axis)
    dtype = inputs[2].dtype if op_type == "QuantizeLinear" else torch.float32
    attributes: dict[str, Any] = {} if axis is None else {"axis": axis}
    return torch.onnx.ops.symbolic(op_type, inputs, attributes, dtype=dtype, shape=inputs[0].shape)


def _compute(op_type: str, inputs: tuple[Tensor, ...], axis: int | None) -> Tensor:
    x, *grid = inputs
    if op_type == "Sum":
        return x.clone()
    scale, zero_point = (each if axis is None else along(each, axis, x.dim()) for each in grid)
    if op_type == "DequantizeLinear":
        return (x.float() - zero_point.float()) * scale
    limits = torch.iinfo(zero_point.dtype)
    return ((x / scale).round() + zero_point).clamp(limits.min, limits.max).to(zero_point.dtype)
