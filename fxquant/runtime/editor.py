"""What every rewrite of an ONNX model is made of: an onnx-ir pass, and an editor that adds named nodes and constants.

Tables and verification find tensors by name, so each new tensor is given its name by the pass that adds it.
"""

from abc import abstractmethod
from collections.abc import Iterable, Sequence

import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike

from fxquant.runtime.operators import activations, label
from fxquant.utils.logger import logger


class Editor:
    """Adds to one model, and keeps the names of its tensors unique."""

    def __init__(self, model: ir.Model) -> None:
        self.model, self.graph = model, model.graph
        self._names = {each.name for g in model.graphs() for each in (*activations(g), *g.initializers.values())}
        self._constants: dict[str, ir.Value] = {}

    def fresh(self, name: str) -> str:
        """Reserve and return ``name``, with a number after it if it is taken."""
        unique, count = name, 0
        while unique in self._names:
            count += 1
            unique = f"{name}_{count}"
        self._names.add(unique)
        return unique

    def initializer(self, name: str, tensor: ir.TensorProtocol, graph: ir.Graph | None = None) -> ir.Value:
        """Add ``tensor`` to ``graph``, or else to the main graph, and return its value."""
        tensor.name = self.fresh(name)
        value = ir.val(tensor.name, tensor.dtype, tensor.shape.numpy(), const_value=tensor)
        (self.graph if graph is None else graph).register_initializer(value)
        return value

    def constant(self, name: str, array: ArrayLike) -> ir.Value:
        """Return an initializer of the main graph. Asking for a name again gives the same one."""
        if name not in self._constants:
            self._constants[name] = self.initializer(name, ir.tensor(np.asarray(array, order="C")))
        return self._constants[name]

    def add(
        self, before: ir.Node, name: str, op: str, *inputs: ir.Value, **attributes: int | Sequence[int]
    ) -> ir.Value:
        """Insert a node before another, and return its result, called ``name``. ``op`` may be "domain::Op"."""
        result = ir.val(self.fresh(name))
        domain, _, op_type = op.rpartition("::")
        node = ir.node(op_type, inputs, attributes, domain=domain, outputs=[result], name=f"{op_type}_{result.name}")
        before.prepend(node)
        return result

    def add_elementwise(self, before: ir.Node, name: str, op: str, x: ir.Value, *others: ir.Value) -> ir.Value:
        """Insert a node whose result has the type and shape of ``x``, and return that result."""
        y = self.add(before, name, op, x, *others)
        y.type, y.shape = x.type, x.shape
        return y

    def add_after(self, x: ir.Value, name: str, op: str, *others: ir.Value) -> ir.Node:
        """Insert a node that reads a computed ``x``, and give the other readers of ``x`` its result instead."""
        source, uses, y = x.producer(), list(x.uses()), ir.val(self.fresh(name), x.dtype, x.shape)
        assert source is not None
        domain, _, op_type = op.rpartition("::")
        source.append(node := ir.node(op_type, [x, *others], domain=domain, outputs=[y], name=f"{op_type}_{y.name}"))
        for reader, index in uses:
            reader.replace_input_with(index, y)
        return node

    def add_qdq(self, before: ir.Node, prefix: str, x: ir.Value, grid: Sequence[ir.Value], **layout: int) -> ir.Value:
        """Insert a Q/DQ pair, and return ``x`` rounded. ``grid`` is the scale and the zero point."""
        codes = self.add(before, f"{prefix}quantized", "QuantizeLinear", x, *grid, **layout)
        return self.add(before, f"{prefix}dequantized", "DequantizeLinear", codes, *grid, **layout)

    def replace(self, node: ir.Node, value: ir.Value) -> ir.Value:
        """Remove ``node``, give its readers ``value``, and return the value that they now read."""
        old = node.outputs[0]
        name = old.name
        if old.is_graph_output():  # It must keep its name.
            if value.producer() is None or value.is_graph_output():
                value = self.add(node, f"{name}_copy", "Identity", value)
            old.name, value.name = None, name
        value.type, value.shape = value.type or old.type, old.shape if value.shape is None else value.shape
        ir.convenience.replace_all_uses_with(old, value, replace_graph_outputs=True)
        self.graph.remove(node, safe=True)
        return value


class Declined(Exception):
    """Raised by `NodePass.rewrite` with the reason why it does not rewrite a node."""


class NodePass(ir.passes.InPlacePass):
    """A pass that rewrites some nodes one by one. After a call, ``declined`` has the reason for each that it left."""

    @abstractmethod
    def select(self, graph: ir.Graph) -> Iterable[ir.Node]:
        """Return the nodes to try. They are all found before the first is rewritten."""

    @abstractmethod
    def rewrite(self, node: ir.Node) -> None:
        """Rewrite one node with ``self.editor``, or raise `Declined`."""

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        self.editor, modified = Editor(model), False
        self.declined: dict[ir.Node, str] = {}
        for node in list(self.select(model.graph)):
            try:
                self.rewrite(node)
                modified = True
            except Declined as reason:
                self.decline(node, reason)
        return ir.passes.PassResult(model, modified)

    def decline(self, node: ir.Node, reason: Declined) -> None:
        """Record and log why a node is not rewritten."""
        self.declined[node] = str(reason)
        logger.debug("%s declines %s, as %s.", type(self).__name__, label(node), reason)
