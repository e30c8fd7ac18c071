"""The passes that run once on the exported graph, before any format is written from it."""

from collections import defaultdict
from collections.abc import Callable, Mapping

import onnx_ir as ir
from onnx_ir.passes.common import ClearMetadataAndDocStringPass

from fxquant.custom_quantizer.backends import Backend
from fxquant.deploy.markers import MarkedModel, Marker, rounds_alike
from fxquant.deploy.passes.attention import AttentionPass
from fxquant.deploy.passes.base import MarkerPass
from fxquant.deploy.passes.dla import DlaPass
from fxquant.deploy.passes.grouped_keys import GroupedKeysPass
from fxquant.deploy.passes.merged_heads import MergedHeadsPass
from fxquant.deploy.passes.residual_sums import ResidualSumsPass
from fxquant.deploy.passes.smoothing import SmoothingPass
from fxquant.errors import unknown
from fxquant.runtime.editor import Declined
from fxquant.runtime.operators import activations

REWRITES: dict[str, Callable[[list[Marker]], ir.passes.PassBase]] = {
    "attention": AttentionPass,
    "attention_operator": lambda _: ir.passes.Sequential(GroupedKeysPass(), MergedHeadsPass()),
    "residual_sums": lambda _: ResidualSumsPass(),
    "dla": lambda _: DlaPass(),
}
"""The passes that a backend can list among its ``rewrites``. Each is made from the model's markers."""


def clean_up(marked: MarkedModel, labels: Mapping[tuple[str, int], str], backend: Backend | None = None) -> None:
    """Simplify the graph, run the backend's ``rewrites``, and give the axes of inputs and outputs their ``labels``."""
    from fxquant.deploy.passes.patterns import rewrite_patterns  # Only an export should wait for onnxscript's import.

    model = marked.model
    RemoveIdleMarkersPass(marked.markers)(model)
    rewrite_patterns()(model)
    for name in backend.rewrites if backend else ():
        if name not in REWRITES:
            raise unknown("rewrite", name, REWRITES)
        REWRITES[name](marked.markers)(model)
    SmoothingPass(marked.markers, keeps_clips=backend is not None and backend.table)(model)
    NameAxesPass(labels)(model)
    ClearMetadataAndDocStringPass()(model)  # The exporter's notes hold paths and source lines of the user's machine.
    for value in (*activations(model.graph), *model.graph.initializers.values()):
        value.metadata_props.clear()
    model.producer_name, model.producer_version = "fxquant", None


class RemoveIdleMarkersPass(MarkerPass):
    """Ensures that every marker has a grid, and rounds a tensor at most once.

        marker of a float weight => its value          m(m(x)) => m(x)          m(x), m(x) => one m(x)

    A quantizer reads its own result where the exporter has removed a dropout between two of its calls. Two quantizers
    of one tensor count as the same if they round alike.
    """

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        self._results: dict[ir.Value | None, dict[Marker, ir.Value]] = defaultdict(dict)  # By the marker's input.
        return super().call(model)

    def rewrite(self, node: ir.Node) -> None:
        marker, result = self.marker(node), node.outputs[0]
        if marker.value is not None:
            if marker.grid is not None:
                raise Declined("its constant is quantized")
            self.editor.replace(node, self.unrounded(node))
            return
        for other, rounded in self._results[node.inputs[0]].items():
            if other is marker or (rounded is not node.inputs[0] and rounds_alike(other, marker)):
                self.editor.replace(node, rounded)
                return
        self._results[node.inputs[0]][marker] = self._results[result][marker] = result
        raise Declined("it is the first to round its input")


class NameAxesPass(ir.passes.InPlacePass):
    """Renames the exporter's symbols, as in [s77, 3] => [batch, 3]. ``labels`` has a name for (tensor, axis)."""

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
