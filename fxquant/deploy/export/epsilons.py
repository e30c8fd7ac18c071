"""Optimizes an exported graph without losing its epsilons.

onnxscript's optimizer takes x + 1e-8 for x + 0 and x * 1.00001 for x * 1, and removes them. A division that the
epsilon guarded then gives NaN. Such nodes are hidden from it in a domain that it does not know.
"""

import onnx_ir as ir
from torch.onnx import ONNXProgram

from fxquant.kinds import ARITHMETIC
from fxquant.runtime.operators import kind_of

_HIDDEN = "fxquant.hidden"


def optimize(program: ONNXProgram, fuses: bool = True) -> None:
    """Run the exporter's optimizer on a program that was exported without it.

    Unless it ``fuses``, it makes none of opset 23's operators. Its RotaryEmbedding fails if a batch shares its angles.
    """
    from onnxscript.optimizer import fold_constants, optimize_ir  # Only an export should wait for onnxscript's import.

    graph = program.model.graph
    if any(_is_nearly_neutral(each) for node in graph.all_nodes() for each in node.inputs):
        fold_constants(program.model)  # A number reaches its node through a Cast.
        for node in graph.all_nodes():
            if kind_of(node) in ARITHMETIC and any(map(_is_nearly_neutral, node.inputs)):
                node.domain = _HIDDEN
    program.model.opset_imports[_HIDDEN] = 1
    if fuses:
        program.optimize()
    else:
        optimize_ir(program.model)
    program.model.opset_imports.pop(_HIDDEN, None)
    for node in program.model.graph.all_nodes():
        node.domain = "" if node.domain == _HIDDEN else node.domain


def _is_nearly_neutral(value: ir.Value | None) -> bool:
    """Return whether a value is a constant near 0 or 1, and is neither."""
    tensor = None if value is None else ir.convenience.get_const_tensor(value)
    if tensor is None or tensor.size != 1 or not tensor.dtype.is_floating_point():
        return False
    number = tensor.numpy().item()
    return 0 < abs(number) < 1e-7 or 0 < abs(number - 1) < 1e-4
