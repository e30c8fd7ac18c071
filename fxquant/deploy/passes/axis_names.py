"""Gives dynamic axes the user's names in place of the exporter's symbols: [s77, 3] => [batch, 3]."""

from collections.abc import Mapping

import onnx_ir as ir

from fxquant.runtime.queries import activations


class NameAxesPass(ir.passes.InPlacePass):
    """``labels`` maps (input or output, axis) to a name. Ensures that all axes of the same symbol have that name."""

    def __init__(self, labels: Mapping[tuple[str, int], str]) -> None:
        self.labels = labels

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        names: dict[str, str] = {}
        for value in (*model.graph.inputs, *model.graph.outputs):
            for axis, size in enumerate(value.shape or ()):
                if not isinstance(size, int) and (label := self.labels.get((str(value.name), axis))):
                    names.setdefault(str(size), label)
        for value in activations(model.graph):
            if value.shape is not None:
                value.shape = ir.Shape([names.get(str(size), size) for size in value.shape])
        return ir.passes.PassResult(model, bool(names))
