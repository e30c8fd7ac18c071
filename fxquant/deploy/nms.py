"""The stage of an export that appends non-maximum suppression to each of its ONNX files."""

from pathlib import Path

import onnx_ir as ir
from torch import nn

from fxquant.custom_quantizer.backends import Backend
from fxquant.deploy.export.example import ExampleCall
from fxquant.deploy.export.flat_model import Flat, unquantized_copy
from fxquant.deploy.markers import MarkedModel
from fxquant.errors import ConfigError
from fxquant.runtime.nms import NMS, AppendNmsPass
from fxquant.runtime.onnx_files import open_model, save_model
from fxquant.runtime.releases import Release

_WRITERS_OF_ONNX = ("tensorrt", "openvino", "qlinear")  # The runtimes of the other writers have no such operator.


def check_nms(nms: NMS | None, backend: Backend) -> None:
    if nms is not None and not isinstance(nms, NMS):
        raise ConfigError(f"nms must be a fxquant.NMS(...), not {nms!r}.")
    if nms and not all(each.startswith(_WRITERS_OF_ONNX) for each in backend.writers):
        raise ConfigError(f"The files for {backend.name} cannot hold NMS. Leave out nms, and run it on their outputs.")


def check_layout(nms: NMS, model: nn.Module, call: ExampleCall, marked: MarkedModel) -> None:
    """Raise unless the model's outputs for the example are what ``nms`` takes them for."""
    results = Flat(unquantized_copy(model), call).run(call.inputs)
    nms.check({str(value.name): x.numpy() for value, x in zip(marked.model.graph.outputs, results, strict=True)})


def append_nms(nms: NMS, folder: Path, release: Release) -> None:
    for path in folder.glob("*.onnx"):
        model = ir.external_data.load_to_model(open_model(path))
        save_model(AppendNmsPass(nms, as_loop=not release.has_nms)(model).model, path)
