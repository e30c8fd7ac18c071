"""The nodes that TensorRT runs as one kernel: a weighted layer, then its bias, a residual sum, an activation and
a constant factor and offset.

Each step is optional, and joins only if nothing else reads the tensor before it. Those tensors never reach memory,
so they are not rounded, whatever a table says.
"""

from collections.abc import Container, Iterator
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

PRODUCTS = ("Conv", "ConvTranspose", "Gemm", "MatMul")
_ACTIVATIONS = ("Relu", "Clip", "HardSwish", "Swish", "LeakyRelu", "Sigmoid", "HardSigmoid", "Tanh")
_GATES = ("Sigmoid", "HardSigmoid")


@dataclass(frozen=True)
class Fusion:
    """One kernel: the weighted ``node``, which of its operands is the weight, and the tensors at and within it."""

    node: ir.Node
    weight_index: int
    weight: np.ndarray
    inputs: tuple[ir.Value, ...]
    inner: tuple[ir.Value, ...]
    output: ir.Value


def constant(value: ir.Value | None) -> np.ndarray | None:
    """The array behind ``value``, also through the nodes that exporters leave between a weight and its layer."""
    if value is None:
        return None
    if (tensor := ir.convenience.get_const_tensor(value)) is not None:
        return tensor.numpy()
    node = value.producer()
    if node is None or node.op_type not in ("Identity", "Transpose") or (array := constant(node.inputs[0])) is None:
        return None
    return array if node.op_type == "Identity" else array.transpose(node.attributes.get_ints("perm"))


def find_fusions(graph: ir.Graph, ranged: Container[str]) -> Iterator[Fusion]:
    """The kernel of every layer with a constant weight, in the graph's order. ``ranged`` names the table's tensors."""
    nodes = [(node, found) for node in graph if (found := _weight(node))]
    biased = {node: _through_bias(node.outputs[0]) for node, _ in nodes}
    ends = {chain[-1] for chain in biased.values()}
    for node, (index, weight) in nodes:
        chain = biased[node]
        inputs = [value for value in node.inputs if value is not None and constant(value) is None]
        skip = _residual(chain[-1], ends)
        # A sum that has no ranges runs in float after the layer, if the layer's own result has one.
        if skip is not None and (
            skip.name in ranged or chain[-1].name not in ranged or _sum_is_ranged(chain[-1], ranged)
        ):
            inputs.append(skip)
            chain.append(_readers(chain[-1])[0].outputs[0])
        chain += _activation(chain[-1])
        for op_type in ("Mul", "Add"):
            if (term := _only_reader(chain[-1], op_type)) is not None and constant(term.inputs[1]) is not None:
                chain.append(term.outputs[0])
        yield Fusion(node, index, weight, tuple(inputs), tuple(chain[:-1]), chain[-1])


def _weight(node: ir.Node) -> tuple[int, np.ndarray] | None:
    if node.op_type in PRODUCTS and node.domain == "":
        for index in (1,) if node.op_type.startswith("Conv") else (1, 0):
            if (array := constant(node.inputs[index])) is not None and array.dtype.kind == "f":
                return index, array
    return None


def _readers(value: ir.Value) -> list[ir.Node]:
    """Return the nodes that read the data of ``value``; none if it leaves its graph, and so has to be written out."""
    readers = [node for node in value.consumers() if node.op_type != "Shape"]
    return [] if value.is_graph_output() or any(node.graph is not value.graph for node in readers) else readers


def _only_reader(value: ir.Value, *op_types: str) -> ir.Node | None:
    readers = _readers(value)
    return readers[0] if len(readers) == 1 and readers[0].op_type in op_types else None


def _through_bias(value: ir.Value) -> list[ir.Value]:
    """``value`` and the tensors after it that differ by constants which fold into the layer."""
    chain = [value]
    while (node := _only_reader(chain[-1], "Add", "BatchNormalization")) is not None:
        if any(other is not chain[-1] and constant(other) is None for other in node.inputs):
            break
        chain.append(node.outputs[0])
    return chain


def _residual(value: ir.Value, ends: set[ir.Value]) -> ir.Value | None:
    """The other operand of a sum that ``value``'s kernel takes in. ``ends`` holds every layer's biased output."""
    if (node := _only_reader(value, "Add")) is None:
        return None
    first, second = node.inputs
    other = second if first is value else first
    if other is None or _broadcasts(value, other):
        return None
    # Of two layers that meet in a sum only one can take it. TensorRT does not document which: here, the first.
    return None if other is first and other in ends and _only_reader(other, "Add") else other


def _sum_is_ranged(value: ir.Value, ranged: Container[str]) -> bool:
    return _readers(value)[0].outputs[0].name in ranged


def _broadcasts(a: ir.Value, b: ir.Value) -> bool:
    if a.shape is None or b.shape is None:
        return False
    return len(a.shape) != len(b.shape) or any((m == 1) != (n == 1) for m, n in zip(a.shape, b.shape, strict=True))


def _activation(value: ir.Value) -> list[ir.Value]:
    """The tensors of the activation after ``value``. SiLU, and HardSwish before opset 14, are ``x * gate(x)``."""
    if (node := _only_reader(value, *_ACTIVATIONS)) is not None:
        return [node.outputs[0]]
    readers = _readers(value)
    for gate in readers:
        if len(readers) == 2 and gate.op_type in _GATES:
            product = _only_reader(gate.outputs[0], "Mul")
            if product is not None and product in readers:
                return [gate.outputs[0], product.outputs[0]]
    return []
