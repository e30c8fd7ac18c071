"""The TorchScript exporter, which ``convert_deploy`` uses for torchvision's detectors alone.

``torch.export`` cannot follow their post-processing. A TorchScript trace can, since torchvision has written that code
for it. Of any other code a trace would keep one path and say nothing, so such code is refused where it takes one.
"""

import functools
import io
import sys
import traceback
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir
import torch
import torch.nn.functional as F
from onnx_ir.passes.common import RemoveUnusedNodesPass, ShapeInferencePass
from torch import Tensor, nn

from fxquant.deploy.export.dynamic_axes import Size
from fxquant.deploy.markers import replace_stand_ins
from fxquant.deploy.traced_nodes import SafeSpellings
from fxquant.errors import ExportError
from fxquant.nn.interception import overriding
from fxquant.utils.modules import user_class

_DETECTION = "torchvision.models.detection"
_FIXING = ("Converting a tensor", "Iterating over a tensor", "Using len")  # How the warnings of the tracer start.


def runs_detector(flat: nn.Module, run: Callable[[], object]) -> bool:
    """Return whether ``run`` calls one of torchvision's detectors in ``flat``, with its post-processing."""
    package = sys.modules.get(_DETECTION)
    classes = (
        (package.generalized_rcnn.GeneralizedRCNN, package.RetinaNet, package.FCOS, package.ssd.SSD) if package else ()
    )
    calls: list[nn.Module] = []
    with ExitStack() as hooks:
        for module in (detectors := [each for each in flat.modules() if isinstance(each, classes)]):
            hooks.enter_context(module.register_forward_pre_hook(lambda each, _: calls.append(each)))
        if detectors:
            run()
    return bool(calls)


def trace_detector(flat: nn.Module, inputs: Mapping[str, Tensor], sizes: Sequence[Size], version: int) -> ir.Model:
    """Return the graph of a model that `runs_detector`."""
    axes: dict[str, dict[int, str]] = defaultdict(dict)
    for size in sizes:
        for name, axis in size.places:
            if axis == 0:
                raise ExportError(
                    f"torchvision's detectors loop over their images, which fixes axis 0 of {name!r}. "
                    "Leave it out of dynamic_axes."
                )
            axes[name][axis] = size.label
    with _refusing_constants(), _exact_resizing(flat), SafeSpellings():
        torch.onnx.export(
            flat,
            tuple(x.clone() for x in inputs.values()),
            file := io.BytesIO(),  # type: ignore[arg-type]
            dynamo=False,
            input_names=list(inputs),
            dynamic_axes=dict(axes),
            opset_version=version,
        )
    model = ir.from_proto(onnx.load_from_string(file.getvalue()))
    for value in model.graph.outputs:  # The exporter may have given them the sizes of the example's results.
        value.shape = None if value.shape is None else ir.Shape([None] * len(value.shape))
    ShapeInferencePass(check_type=False, strict_mode=False)(model)
    _forget_inferred_names(model)
    replace_stand_ins(model)
    RemoveUnusedNodesPass()(model)
    return model


def _forget_inferred_names(model: ir.Model) -> None:
    """Take their names from the axes that count boxes.

    Given such a name, ONNX Runtime rewrites a Reshape to [0, -1], which fails on an image with no detections.
    """
    for value in (each for node in model.graph.all_nodes() for each in node.outputs):
        if value.shape is not None:
            value.shape = ir.Shape([None if str(each).startswith("unk__") else each for each in value.shape])


@contextmanager
def _exact_resizing(flat: nn.Module) -> Iterator[None]:
    """Have images resized as in Python. torchvision's traced code works in float32, and can be off by a pixel."""
    resize = sys.modules[_DETECTION].transform.GeneralizedRCNNTransform.resize
    with ExitStack() as stack:
        for module in flat.modules():
            if getattr(user_class(module), "resize", None) is resize and module.fixed_size is None:
                stack.enter_context(overriding(module, "resize", functools.partial(_resized, module)))
        yield


def _resized(transform: Any, image: Tensor, target: None = None) -> tuple[Tensor, None]:
    sides = torch.stack([image.size(-2), image.size(-1)]).double()  # type: ignore[list-item]
    wanted = torch.tensor([transform.min_size[-1], transform.max_size], dtype=torch.float64)
    scale = (wanted / torch.stack([sides.min(), sides.max()])).amin(0, keepdim=True)
    size: Any = (sides * scale).long().unbind()  # In a trace, sizes are tensors.
    return F.interpolate(image[None], size, mode="bilinear")[0], target


@contextmanager
def _refusing_constants() -> Iterator[None]:
    """Raise afterwards if other code than torchvision's has made a Python value of a tensor, which a trace fixes."""
    places: list[str] = []
    own, core, vision = (Path(str(sys.modules[name].__file__)).parent for name in ("fxquant", "torch", "torchvision"))
    trusted = (core / "nn", vision)  # torch's layers only check their operands in this way.

    def passes_on(file: Path) -> bool:
        return "warnings" in file.name or file.is_relative_to(own) or file.parent == core

    def note(message: Warning | str, category: type[Warning], *details: object, **more: object) -> None:
        if issubclass(category, torch.jit.TracerWarning) and str(message).startswith(_FIXING):
            frames = [(Path(each.filename), each.lineno) for each in traceback.extract_stack()]
            file, line = [each for each in frames if not passes_on(each[0])][-1]
            places.extend([] if any(map(file.is_relative_to, trusted)) else [f"{file.name}:{line}"])

    with warnings.catch_warnings():
        warnings.simplefilter("always")
        warnings.showwarning = note
        yield
    if places:
        raise ExportError(
            f"The code at {places[0]} turns a tensor or a size into a Python value, and the file would have only the "
            "example's. Write that step in tensor operations, or export the detector without it."
        )
