"""Writes each product with an integer weight in blocks as one MatMulNBits node, which ONNX Runtime and OpenVINO read.

    x @ marker(w) + bias          =>  MatMulNBits(x, codes, scales, zero points, bias)        in float
    marker(x) @ marker(w) + bias  =>  the same with accuracy_level 4                          in integers

The second form is for an input whose grid is dynamic, in the weight's blocks: at that level the kernel itself rounds
its input so. From DQ and MatMul nodes, ONNX Runtime would make the second form whatever was simulated.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import onnx_ir as ir
from torch import Tensor

from fxquant.deploy.markers import DOMAIN, Marker, Role, call_name
from fxquant.deploy.passes.base import MarkerPass
from fxquant.deploy.passes.dynamic import keep_unrounded
from fxquant.runtime.editor import Declined
from fxquant.runtime.operators import constant, operand, readers
from fxquant.scheme import Grid

CONTRIB = "com.microsoft"
IN_FLOAT, IN_INTEGERS = 1, 4  # The accuracy levels.
SUFFIXES = ("", ".scale", ".zero_point")  # After a weight's name, they name the parts of `Packed`.


class Packed(NamedTuple):
    """A weight as MatMulNBits reads it. Codes are unsigned, and two of 4 bits share a byte, low half first."""

    codes: np.ndarray  # [outputs, blocks, bytes]
    scale: np.ndarray  # [outputs, blocks]
    zero_point: np.ndarray | None  # [outputs, bytes], or None if it is the middle code.


def stored_bits(grid: Grid) -> int:
    return 4 if grid.quant_max - grid.quant_min < 16 else 8


def pack(grid: Grid, weight: Tensor) -> Packed:
    """Return the arrays for a matrix that lies on ``grid``. A short last block is filled up with codes for zero."""
    bits, size = stored_bits(grid), grid.block_size
    middle = 2 ** (bits - 1) * (grid.quant_min < 0)
    codes, scale, zero_point = (
        each.movedim(grid.axis or 0, 1).numpy() for each in (grid.codes(weight), grid.scale, grid.zero_point)
    )
    zero_point = (zero_point + middle).astype(np.uint8)
    filled = zero_point.repeat(size, 1)
    filled[:, : codes.shape[1]] = codes + middle
    codes = _in_bytes(filled, bits).reshape(*scale.shape, -1)
    return Packed(codes, scale, None if middle else _in_bytes(zero_point, bits))


def _in_bytes(codes: np.ndarray, bits: int) -> np.ndarray:
    if bits == 8:
        return codes
    codes = np.pad(codes, ((0, 0), (0, codes.shape[1] % 2)))
    return codes[:, 0::2] | codes[:, 1::2] << 4


def is_nbits(node: ir.Node) -> bool:
    return (node.domain, node.op_type) == (CONTRIB, "MatMulNBits")


class NBitsPass(MarkerPass):
    """Requires a graph that has been cleaned up. Removes the markers that only its new nodes would have read.

    With ``pads_inputs``, zeros fill an input up to whole blocks. OpenVINO would otherwise make its weight float.
    """

    def __init__(self, markers: list[Marker], pads_inputs: bool) -> None:
        super().__init__(markers)
        self.pads_inputs = pads_inputs

    def select(self, graph: ir.Graph) -> Iterable[ir.Node]:
        self._packed: dict[Marker, list[ir.Value | None]] = {}
        self._unrounded: dict[ir.Node, ir.Value] = {}  # By the node of an activation's marker.
        return (node for node in graph if node.op_type in ("MatMul", "Gemm") and not node.domain)

    def rewrite(self, node: ir.Node) -> None:
        marker, grid = self._weight(node)
        if node.attributes.get_int("transA", 0):
            raise Declined("its input is transposed")
        x, rounds = self._input(node, grid.block_size)
        last, bias = _bias(node, outputs := len(grid.scale.movedim(grid.axis or 0, 1)))
        is_plain = bias is not None or len(node.inputs) < 3
        factor = node.attributes.get_float("alpha", 1)
        assert marker.value is not None
        width = marker.value.numel() // outputs
        if missing := -width % grid.block_size * self.pads_inputs:
            pads = np.array([0] * (2 * len(x.shape or ()) - 1) + [missing], np.int64)
            x = self.editor.add(
                node, f"{x.name}_padded", "Pad", x, self.editor.constant(f"pads_{len(pads)}_{missing}", pads)
            )
        sizes = {"K": width + missing, "N": outputs, "block_size": grid.block_size}
        attributes = {**sizes, "bits": stored_bits(grid), "accuracy_level": IN_INTEGERS if rounds else IN_FLOAT}
        inputs = [x, *self.packed(marker), None, bias]
        while inputs[-1] is None:
            inputs.pop()
        y = ir.val(self.editor.fresh(f"{marker.name}_product"), ir.DataType.FLOAT, node.outputs[0].shape)
        last.prepend(ir.node("MatMulNBits", inputs, attributes, domain=CONTRIB, outputs=[y], name=node.name))
        self.editor.model.opset_imports[CONTRIB] = 1
        y = self._times(last, y, factor)
        if not is_plain:
            addend = self._times(last, operand(node, 2), node.attributes.get_float("beta", 1))
            y = self.editor.add(last, f"{y.name}_added", "Add", y, addend)
        earlier = [each.producer() for each in last.inputs if each is not None]
        self.editor.replace(last, y)
        _remove_unread(earlier)

    def packed(self, marker: Marker) -> list[ir.Value | None]:
        """Return the initializers of a weight, in the order of `Packed`. All its products share them."""
        if marker not in self._packed:
            assert marker.grid is not None and marker.value is not None
            parts = zip(SUFFIXES, pack(marker.grid, marker.value), strict=True)
            self._packed[marker] = [x if x is None else self.editor.constant(marker.name + end, x) for end, x in parts]
        return self._packed[marker]

    def _weight(self, product: ir.Node) -> tuple[Marker, Grid]:
        """Return the marker and the grid of a product's second operand, or raise `Declined`."""
        source, axis = operand(product, 1).producer(), product.attributes.get_int("transB", 0)
        while source and source.op_type == "Transpose" and tuple(source.attributes.get_ints("perm", (1, 0))) == (1, 0):
            source, axis = operand(source).producer(), 1 - axis
        if source is None or source.domain != DOMAIN or (marker := self.marker(source)).role is not Role.WEIGHT:
            raise Declined("it has no quantized weight")
        grid = self.grid(source)
        if not (grid.block_size and grid.format.is_integer and grid.axis == axis):
            raise Declined("its weight has no integers in blocks along the axis that is summed")
        return marker, grid

    def _input(self, product: ir.Node, block_size: int) -> tuple[ir.Value, bool]:
        """Return the tensor for the kernel, and whether the kernel is to round it."""
        source = operand(product).producer()
        scheme = self.grid(source).dynamic if source and source.domain == DOMAIN else None
        if source is None or scheme is None or scheme.block_size != block_size:
            return operand(product), False
        if source not in self._unrounded:
            call = call_name(self.marker(source).name, source.attributes.get_int("call", 0))
            self._unrounded[source] = keep_unrounded(self.editor, source, call)
        return self._unrounded[source], True

    def _times(self, before: ir.Node, x: ir.Value, factor: float) -> ir.Value:
        if factor == 1:
            return x
        return self.editor.add(
            before, f"{x.name}_scaled", "Mul", x, self.editor.constant(str(factor), np.float32(factor))
        )


def _bias(product: ir.Node, outputs: int) -> tuple[ir.Node, ir.Value | None]:
    """Return the node that adds a bias to a product, and that bias; or else the product and None."""
    result, attributes = product.outputs[0], product.attributes
    if attributes.get_float("alpha", 1) != 1 or attributes.get_float("beta", 1) != 1:
        return product, None
    node, addends = product, product.inputs[2:]
    if not addends and not result.is_graph_output() and [each.op_type for each in result.consumers()] == ["Add"]:
        node = readers(result)[0]
        addends = [each for each in node.inputs if each is not result]
    is_vector = addends and (array := constant(addends[0])) is not None and array.shape == (outputs,)
    return (node, addends[0]) if is_vector else (product, None)


def _remove_unread(nodes: Iterable[ir.Node | None]) -> None:
    """Remove those of ``nodes`` that nothing reads, and then those that only they read."""
    for node in nodes:
        if node and node.graph is not None and not any(x.uses() or x.is_graph_output() for x in node.outputs):
            earlier = [each.producer() for each in node.inputs if each is not None]
            node.graph.remove(node, safe=True)
            _remove_unread(earlier)
