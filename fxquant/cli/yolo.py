"""The commands that take a model, for a checkpoint of Ultralytics."""

import dataclasses
import re
from pathlib import Path
from typing import Any

import torch

from fxquant.analysis.comparison import Comparison
from fxquant.api.pickles import to_float
from fxquant.api.quantize import with_ptq_defaults
from fxquant.cli import commands
from fxquant.cli.memory import check_batch
from fxquant.cli.options import Bench, Command, ImageOptions, Plan, Quantize, Verify, refuse
from fxquant.cli.output import Result
from fxquant.cli.settings import read_config
from fxquant.custom_quantizer.preparation import is_prepared
from fxquant.errors import ConfigError
from fxquant.integrations.ultralytics import workflow
from fxquant.integrations.ultralytics.checkpoints import open_model
from fxquant.integrations.ultralytics.datasets import evaluation_images, open_dataset
from fxquant.integrations.ultralytics.detections import task_for
from fxquant.integrations.ultralytics.metadata import export_settings
from fxquant.integrations.ultralytics.ptq import with_head_settings
from fxquant.prepare_by_platform import prepare_by_platform

# What the checkpoint and its dataset state themselves.
_STATED = ("weights", "classes", *(each.name for each in dataclasses.fields(ImageOptions) if each.name != "size"))
_PASSED_ON = (
    *("out", "name", "end2end", "nms", "calibration", "evaluation"),
    *("fp16", "opset", "tensorrt_version", "proof"),
)


def quantize(options: Quantize) -> Result:
    refuse(options, ("packed",), "is not for an Ultralytics checkpoint")
    _refuse(options, _STATED)
    settings = {name: getattr(options, name) for name in _PASSED_ON}
    settings |= {"size": _size(options.size), "batch": options.batch or 1}
    config, model = read_config(options), open_model(options.model, options.run_code)
    if options.batch:
        check_batch(model, _blank_image(model, options.size), options.batch)
    done = workflow.quantize(model, options.data, options.backend, config, **settings)
    files = [str(each) for each in done.files]
    return commands.quantize_result(options, done.model, done.exported, done.summary, files, done.calibration_examples)


def plan(options: Plan) -> Result:
    _refuse(options, _STATED)
    config = read_config(options)
    model = workflow.deployable(open_model(options.model, options.run_code), options.end2end)
    backend, example = workflow.backend_for(model, options.backend, config), _blank_image(model, options.size)
    if not is_prepared(model):
        config = with_ptq_defaults(with_head_settings(model, config))
        model = prepare_by_platform(model, backend, config, example_inputs=example)
    return commands.plan_result(model)


def verify(options: Verify) -> Result:
    _refuse(options, _STATED)
    return commands.verify_result(options, _float_model(options.model, options.onnx, options.run_code))


def bench(options: Bench) -> Result:
    _refuse(options, (*_STATED, "size"))
    model, images = _float_model(options.model, options.onnx, options.run_code), None
    if options.data:
        size, _, has_nms = export_settings(options.onnx)
        if has_nms:
            raise ConfigError("This file's NMS drops boxes that mAP needs. Leave --data out, or export without --nms.")
        images = evaluation_images(open_dataset(options.data, model), model, size).some(options.evaluation)
    comparison = Comparison(model, task=task_for(model), names=list(model.names.values()))
    return commands.bench_result(options, model, images, comparison)


def _float_model(checkpoint: str, onnx: Path, run_code: bool) -> Any:
    """Return the float network with the head that the exported file has."""
    model = workflow.deployable(open_model(checkpoint, run_code), export_settings(onnx).end2end)
    return to_float(model) if is_prepared(model) else model


def _blank_image(model: Any, size: str | None) -> torch.Tensor:
    return torch.zeros(1, model.yaml.get("channels", 3), *workflow.input_size(model, _size(size)))


def _size(text: str | None) -> list[int] | None:
    if text is not None and not re.fullmatch(r"\d+(x\d+)?", text.strip().lower()):
        raise ConfigError(f"--size {text!r} must be like 640 or 384x640.")
    return None if text is None else [int(each) for each in text.lower().split("x")]


def _refuse(options: Command, names: tuple[str, ...]) -> None:
    refuse(options, names, "is not for an Ultralytics checkpoint, whose files state that")
