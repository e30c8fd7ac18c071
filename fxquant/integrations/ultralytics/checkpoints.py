"""The model in an Ultralytics checkpoint, which is read without running code unless that is asked for."""

import os
from pathlib import Path
from typing import Any

import torch
from torch import nn
from ultralytics.engine.model import Model
from ultralytics.nn import tasks
from ultralytics.nn.autobackend import check_class_names
from ultralytics.utils.checks import check_yolov5u_filename
from ultralytics.utils.torch_utils import is_qat

from fxquant.api.pickles import unpickle_model
from fxquant.errors import CheckpointError
from fxquant.integrations.ultralytics.modules import CLASSES
from fxquant.utils.modules import copy_model

Source = str | os.PathLike[str] | nn.Module  # A checkpoint, a ``YOLO`` or the network in one.
TASKS = ("detect", "segment", "pose", "obb")
_OTHER_DETECTORS = {tasks.RTDETRDetectionModel: "RT-DETR", tasks.WorldModel: "YOLO-World", tasks.YOLOEModel: "YOLOE"}


def open_model(source: Source, run_code: bool = False) -> Any:
    """Return a copy of the network in ``source``, in FP32 and eval mode. That of a QAT run is prepared.

    It has Ultralytics' attributes ``task`` and ``names``, and ``args`` with the arguments of its training.
    """
    given: Any = source.model if isinstance(source, Model) else source  # That of an exported file is its path.
    model: Any = copy_model(given) if isinstance(given, nn.Module) else _read(Path(given), run_code)
    check_supported(model)
    arguments = getattr(model, "args", {})
    model.args, model.task, model.names = dict(arguments), task_of(model), check_class_names(model.names)
    return model.float().eval()


def task_of(model: nn.Module) -> str:
    return tasks.guess_model_task(getattr(model, "yaml", model))


def check_supported(model: nn.Module) -> None:
    """Raise unless ``model`` is a YOLO network for one of the four tasks."""
    if not isinstance(model, tasks.BaseModel):
        raise CheckpointError(f"This {type(model).__name__} is not a YOLO model. Use fxquant.quantize for it.")
    kind = next((name for cls, name in _OTHER_DETECTORS.items() if isinstance(model, cls)), task_of(model))
    if kind not in TASKS:
        raise CheckpointError(
            f"This is a model of the kind {kind!r}, and the Ultralytics integration takes only YOLO models for "
            f"{', '.join(TASKS)}. Pass the network to fxquant.quantize, and export it with fxquant.convert_deploy."
        )
    if is_qat(model):
        raise CheckpointError("This model has Ultralytics' own quantizers, from quantize=8. Give the float checkpoint.")


def _read(path: Path, run_code: bool) -> Any:
    if path.suffix.lower() != ".pt" or not path.is_file():  # Ultralytics would try to download it.
        raise CheckpointError(f"There is no .pt checkpoint at '{path}'. Check the path.")
    if check_yolov5u_filename(name := str(path.absolute()), verbose=False) != name:
        raise CheckpointError(f"Ultralytics takes the name '{path.name}' for one of its own models. Rename the file.")
    try:
        with torch.serialization.safe_globals([*CLASSES, unpickle_model]):
            content, _ = tasks.torch_safe_load(name, safe_only=not run_code)
    except Exception as error:  # Unpickling can raise anything.
        raise _unreadable(path, error, run_code) from error
    model = content.get("ema") or content.get("model")
    model = getattr(model, "student_model", model)
    if not isinstance(model, nn.Module):
        raise CheckpointError(
            f"'{path}' holds no Ultralytics model. If it is a state dict, name its model and pass it as --weights."
        )
    vars(model).update(args=content.get("train_args") or getattr(model, "args", {}), pt_path=str(path))
    return model


def _unreadable(path: Path, error: Exception, run_code: bool) -> CheckpointError:
    try:
        named = [] if run_code else torch.serialization.get_unsafe_globals_in_checkpoint(path)
    except Exception:  # It is no archive of torch's.
        named = []
    known = ("ultralytics.", "torch.", "fxquant.", "numpy.", "pathlib.", "builtins.getattr")
    if foreign := sorted(name for name in named if not name.startswith(known)):
        return CheckpointError(
            f"'{path}' holds objects that are not Ultralytics' ({', '.join(foreign[:3])}), and loading those runs code "
            "from the file. If you trust it, pass --run-code, or run_code=True in Python."
        )
    return CheckpointError(
        f"Cannot read '{path}' as an Ultralytics checkpoint: {' '.join(str(error.__cause__ or error).split())[:300]}\n"
        "Check that YOLO() opens it" + (". " if run_code else ", and if so pass --run-code, which runs code from it.")
    )
