"""Writes each lookup in a quantized table so that only the rows that it takes become float.

    Lookup(ids)  =>  (Cast(Gather(codes, ids)) - Gather(zero_point, ids)) * Gather(scale, ids) * column_scale

Codes in blocks have the layout of MatMulNBits: unsigned, [rows, blocks, bytes], and at 4 bits two to a byte, low half
first. A Gather from the 256 pairs unpacks them. A tensor that the graph holds already, as it does for a tied head, is
read from there.
"""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np
import onnx_ir as ir

from fxquant.deploy.markers import LOOKUP, STORED_DOMAIN
from fxquant.deploy.passes.base import MarkerPass
from fxquant.deploy.passes.nbits import pack, stored_bits
from fxquant.nn.stored import StoredMatrix
from fxquant.runtime.operators import operand
from fxquant.scheme import Grid

# Keys in the metadata of nodes, by which verification finds a lookup. Each holds the table's name.
TAKES_IDS, GIVES_ROWS = "fxquant.ids", "fxquant.rows"
_PAIRS = np.stack([np.arange(256) % 16, np.arange(256) // 16], 1).astype(np.float32)


class LookupPass(MarkerPass):
    """Requires that all other markers have been written. Ensures that no lookup is left."""

    def select(self, graph: ir.Graph) -> Iterable[ir.Node]:
        return (node for node in graph if (node.domain, node.op_type) == (STORED_DOMAIN, LOOKUP))

    def rewrite(self, node: ir.Node) -> None:
        marker, ids = self.marker(node), operand(node)
        assert marker.stored is not None and ids.shape is not None
        self._node, self._name, self._rank = node, marker.name, len(ids.shape)
        (table,) = marker.stored
        rows = self._in_blocks(table) if table.block_size else self._by_row(table)
        if table.column_scale is not None:
            rows = self._add("Mul", rows, self._constant("column_scale", table.column_scale.numpy()))
        _tag(rows, GIVES_ROWS, marker.name)
        self.editor.replace(node, rows)

    def _by_row(self, table: StoredMatrix) -> ir.Value:
        rows = self._float(self._gather("codes", table.codes.numpy()))
        if table.zero_point.any():
            zero_point = self._float(self._gather("zero_point", table.zero_point.numpy()[:, 0]))
            rows = self._add("Sub", rows, self._column(zero_point))
        return self._add("Mul", rows, self._column(self._gather("scale", table.scale.numpy()[:, 0])))

    def _in_blocks(self, table: StoredMatrix) -> ir.Value:
        blocks, length, size = table.scale.shape[1], table.codes.shape[1], table.block_size
        zero_point = table.zero_point.float()
        grid = Grid(table.scale, zero_point, table.quant_min, table.quant_max, 1, block_size=size, length=length)
        packed, bits = pack(grid, replace(table, column_scale=None).values()), stored_bits(grid)
        rows = self._reshaped(self._unpacked("codes", packed.codes, bits), blocks, size)
        if packed.zero_point is None:
            shift = self._constant("zero_point", np.array(2 ** (bits - 1), np.float32))
        else:
            padded = packed.zero_point.shape[1] * 8 // bits
            shift = self._reshaped(self._unpacked("zero_point", packed.zero_point, bits), padded, 1)
            shift = self._first(shift, blocks, padded, axis=-2)
        rows = self._add("Mul", self._add("Sub", rows, shift), self._column(self._gather("scale", packed.scale)))
        return self._first(self._reshaped(rows, blocks * size), length, blocks * size, axis=-1)

    def _unpacked(self, part: str, packed: np.ndarray, bits: int) -> ir.Value:
        """Return in float the gathered rows of unsigned codes that have ``bits`` bits each."""
        rows = self._gather(part, packed)
        if bits == 8:
            return self._float(rows)
        indices = self._add("Cast", rows, to=ir.DataType.INT32)
        return self._add("Gather", self.editor.constant("nibble_pairs", _PAIRS), indices)

    def _gather(self, part: str, array: np.ndarray) -> ir.Value:
        """Return the rows of ``array`` that the lookup takes."""
        ids, stored = operand(self._node), self._existing(array)
        if stored is None and array.ndim == 2 and (transposed := self._existing(array.T)) is not None:
            columns = _tag(self._add("Gather", transposed, ids, axis=1), TAKES_IDS, self._name)
            return self._add("Transpose", columns, perm=[*range(1, self._rank + 1), 0]) if self._rank else columns
        return _tag(self._add("Gather", stored or self._constant(part, array), ids), TAKES_IDS, self._name)

    def _existing(self, array: np.ndarray) -> ir.Value | None:
        """Return an initializer that equals ``array``."""
        for value in self.editor.graph.initializers.values():
            tensor = value.const_value
            is_like = tensor is not None and tensor.shape == array.shape and tensor.dtype.numpy() == array.dtype
            if tensor is not None and is_like and np.array_equal(tensor.numpy(), array):
                return value
        return None

    def _add(self, op: str, *inputs: ir.Value, **attributes: Any) -> ir.Value:
        result = self.editor.add(self._node, f"{self._name}_{op.lower()}", op, *inputs, **attributes)
        result.type = ir.TensorType(attributes["to"]) if "to" in attributes else inputs[0].type
        return result

    def _constant(self, part: str, array: np.ndarray) -> ir.Value:
        return self.editor.constant(f"{self._name}.{part}", array)

    def _float(self, x: ir.Value) -> ir.Value:
        return self._add("Cast", x, to=ir.DataType.FLOAT)

    def _column(self, x: ir.Value) -> ir.Value:
        return self._add("Unsqueeze", x, self.editor.constant("index_-1", np.array([-1])))

    def _first(self, x: ir.Value, count: int, length: int, axis: int) -> ir.Value:
        """Return the first ``count`` entries along an axis of ``length``."""
        if count == length:
            return x
        return self._add("Slice", x, *(self.editor.constant(f"index_{n}", np.array([n])) for n in (0, count, axis)))

    def _reshaped(self, x: ir.Value, *sizes: int) -> ir.Value:
        """Return ``x`` with the axes of the ids, and then ``sizes``."""
        shape = [0] * self._rank + list(sizes)
        return self._add("Reshape", x, self.editor.constant(f"shape_{'_'.join(map(str, shape))}", np.array(shape)))


def _tag(value: ir.Value, key: str, name: str) -> ir.Value:
    node = value.producer()
    assert node is not None
    node.metadata_props[key] = name
    return value
