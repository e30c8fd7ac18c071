"""The passes that run once on the exported graph, before any format is written from it."""

from collections.abc import Mapping

from onnx_ir.passes.common import ClearMetadataAndDocStringPass

from fxquant.deploy.markers import MarkedModel
from fxquant.deploy.passes.axis_names import NameAxesPass
from fxquant.deploy.passes.idle_markers import RemoveIdleMarkersPass
from fxquant.deploy.passes.smoothing import SmoothingPass
from fxquant.runtime.queries import activations


def clean_up(marked: MarkedModel, labels: Mapping[tuple[str, int], str]) -> None:
    """Simplify the graph, and give the axes of its inputs and outputs their ``labels``."""
    from fxquant.deploy.passes.patterns import rewrite_patterns  # Only an export should wait for onnxscript's import.

    model = marked.model
    for each in (
        RemoveIdleMarkersPass(marked.markers),
        rewrite_patterns(),
        SmoothingPass(marked.markers),
        NameAxesPass(labels),
        ClearMetadataAndDocStringPass(),  # The exporter's notes hold the paths and source lines of the user's machine.
    ):
        each(model)
    for value in (*activations(model.graph), *model.graph.initializers.values()):
        value.metadata_props.clear()
    model.producer_name, model.producer_version = "fxquant", None
