"""From a checkpoint to the backend's files, which Ultralytics can run, with a report."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from torch import nn
from ultralytics.utils import PREDICT_IOU

from fxquant.analysis.summary import Summary
from fxquant.api.checkpoint import save
from fxquant.api.pickles import to_float
from fxquant.api.report import report
from fxquant.config import Config
from fxquant.convert_deploy import DeployResult, convert_deploy
from fxquant.custom_quantizer import Backend, BackendType, get_backend
from fxquant.custom_quantizer.preparation import backend_of, is_prepared
from fxquant.custom_quantizer.rules import function_name
from fxquant.deploy.file_set import earlier_files
from fxquant.errors import ConfigError
from fxquant.integrations.ultralytics.checkpoints import Source, open_model
from fxquant.integrations.ultralytics.datasets import Size, evaluation_images, images_of, open_dataset, split_images
from fxquant.integrations.ultralytics.detections import task_for
from fxquant.integrations.ultralytics.heads import select_head, set_for_export
from fxquant.integrations.ultralytics.metadata import metadata_of
from fxquant.integrations.ultralytics.modules import traceable
from fxquant.integrations.ultralytics.ptq import quantize_network
from fxquant.runtime.nms import NMS
from fxquant.runtime.releases import DEFAULT_VERSION, release_of
from fxquant.utils.files import check_file_name, staged

_PROOF_EXAMPLES = 6


@dataclass(frozen=True)
class Quantized:
    """What `quantize` made. It stands for the path of the ONNX file, so that ``YOLO(result)`` opens that."""

    model: nn.Module
    exported: DeployResult
    summary: Summary
    files: tuple[Path, ...]
    calibration_examples: int

    def __fspath__(self) -> str:
        return str(self.exported.onnx)

    __str__ = __fspath__


def quantize(
    checkpoint: Source,
    data: str | os.PathLike[str],
    backend: BackendType | Backend | str | None = None,
    config: Mapping[str, object] | None = None,
    *,
    out: str | os.PathLike[str] = "out",
    name: str = "model",
    size: int | Sequence[int] | None = None,
    batch: int = 1,
    end2end: bool = False,
    nms: bool | NMS = False,
    calibration: int = 256,
    evaluation: int = 200,
    fp16: bool | None = None,
    opset: int | None = None,
    tensorrt_version: str = DEFAULT_VERSION,
    proof: bool = False,
    run_code: bool = False,
    progress: bool = True,
) -> Quantized:
    """Quantize a .pt file or a ``YOLO``, and write the backend's files, a checkpoint and a report into ``out``.

    ``data`` is a data.yaml, or a folder of images. Up to ``calibration`` training images set the ranges, and up to
    ``evaluation`` validation images are for the report. A checkpoint of `QatTrainer` keeps its ranges and its backend;
    for others the backend is TensorRT by default. ``size`` is by default that of the training. ``end2end`` takes
    YOLO26's head that needs no NMS, and ``nms``, True or an `NMS`, puts NMS into the file. With ``run_code``, the
    checkpoint is unpickled freely, which runs any code in it. The other options are those of `convert_deploy`.
    """
    check_file_name(name)
    release_of(tensorrt_version)
    for option, count in (("batch", batch), ("calibration", calibration), ("evaluation", evaluation)):
        if type(count) is not int or count < 1:
            raise ConfigError(f"{option} is {count!r}. Give a whole number of 1 or more.")
    model = deployable(open_model(checkpoint, run_code), end2end)
    suppression = _nms_for(model, nms)
    target, shape, dataset = backend_for(model, backend, config), input_size(model, size), open_dataset(data, model)
    measured, fitted = evaluation_images(dataset, model, shape), None
    if is_prepared(model):
        measured = measured.some(evaluation)
    else:
        training = images_of(dataset, "train", shape, model.task, bool(model.args.get("single_cls")))
        fitted, measured = split_images(training, measured, calibration, evaluation)
    with staged(out, replacing=earlier_files(out, name)) as folder:
        quantized = model if fitted is None else quantize_network(model, fitted, target, config, progress=progress)
        reference = to_float(model) if fitted is None else model
        exported = convert_deploy(
            quantized,
            target,
            dummy_input=measured.inputs(batch),
            output_path=folder,
            model_name=name,
            input_names=["images"],
            output_names=["output0", "output1"] if model.task == "segment" else ["output0"],
            opset=opset,
            tensorrt_version=tensorrt_version,
            fp16=fp16,
            float_model=reference,
            proof=proof and [measured.inputs(batch, start) for start in range(batch, batch + _PROOF_EXAMPLES, batch)],
            nms=suppression,
            metadata=metadata_of(model, shape, batch, bool(nms)),
        )
        save(quantized, folder / f"{name}.safetensors")
        page, title = f"{name}_report.html", getattr(model, "pt_path", None) or name
        summary = report(
            reference,
            quantized,
            measured,
            folder / page,
            exported=exported,
            task=task_for(model),
            names=model.names,
            title=title,
            progress=progress,
        )
        files = tuple(Path(out, file.name) for file in sorted(folder.iterdir()))
    exported = replace(
        exported, onnx=Path(out, exported.onnx.name), files=tuple(Path(out, x.name) for x in exported.files)
    )
    summary = replace(summary, path=Path(out, page))
    return Quantized(quantized, exported, summary, files, fitted.count if fitted else 0)


def _nms_for(model: Any, nms: bool | NMS) -> NMS | None:
    if nms and model.task == "obb":
        raise ConfigError("NMS in the file takes only upright boxes. Leave nms out, and Ultralytics does it outside.")
    if nms and model.end2end:
        raise ConfigError("The end-to-end head needs no NMS. Leave nms out.")
    if isinstance(nms, NMS):
        return replace(nms, classes=len(model.names))
    return NMS(classes=len(model.names), iou_threshold=PREDICT_IOU) if nms else None


def deployable(model: Any, end2end: bool) -> Any:
    """Return the network as it is exported. A float one is fused first, as Ultralytics does; ``model`` is used up."""
    select_head(model, end2end)
    if not is_prepared(model):
        model = traceable(model.fuse(verbose=False))
    set_for_export(model)
    return model


def backend_for(
    model: nn.Module, backend: BackendType | Backend | str | None, config: Mapping[str, object] | None
) -> Backend:
    """Return the backend that is asked for. Raise if ``model`` was trained for another, or with another config."""
    settings = Config.parse(config, function_name).as_dict()
    if not is_prepared(model):
        return get_backend(backend or BackendType.Tensorrt)
    own = backend_of(model)
    if (backend and get_backend(backend).name != own.name) or settings != Config.parse(None, function_name).as_dict():
        raise ConfigError(
            f"This checkpoint was trained with the quantizers of {own.name}, and keeps those and their settings. "
            "Give it no other backend and no config, or start from the float checkpoint."
        )
    return own


def input_size(model: Any, size: int | Sequence[int] | None) -> Size:
    """Return the height and the width that ``size`` names, or else those of the model's training."""
    given = model.args.get("imgsz", 640) if size is None else size
    sides: list[Any] = list(given) if isinstance(given, list | tuple) else [given]
    stride = int(model.stride.max())
    if len(sides) not in (1, 2) or any(type(side) is not int or side < 1 or side % stride for side in sides):
        raise ConfigError(f"The size {given!r} does not fit the model. Give one or two multiples of {stride}.")
    return sides[0], sides[-1]
