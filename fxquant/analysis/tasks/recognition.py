"""The task of a model: the one that the user names, checked against the outputs, or one that is sure from them."""

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from fxquant.analysis.tasks import decoders
from fxquant.analysis.tasks.scenes import IGNORED, Scene
from fxquant.analysis.tasks.task import Decode, Size, Task
from fxquant.errors import ConfigError, unknown

Choice = Task | Decode | str | None
FORMS = {
    "yolo": "[batch, 4 + classes, boxes], with boxes in pixels and a score in 0..1 for each of the model's classes",
    "end-to-end": "[batch, boxes, 6], with two corners in pixels, a score in 0..1 and a class",
    "detr": "logits [batch, queries, classes + 1] and boxes [batch, queries, 4] in 0..1",
    "detr-sigmoid": "logits [batch, queries, classes] and boxes [batch, queries, 4] in 0..1",
    "torchvision": "a list of dicts with boxes, scores and labels",
    "semantic": "scores of the shape [batch, classes, height, width]",
}
_STRIDES = ((8, 16, 32), (8, 16, 32, 64), (4, 8, 16, 32), (16, 32))


def check_choice(choice: Choice) -> None:
    """Raise unless ``choice`` is a task's name, a function or None."""
    if not (choice is None or isinstance(choice, Task) or callable(choice) or choice in (*FORMS, "none")):
        raise unknown("task", choice, [*FORMS, "none"])


def choose_task(choice: Choice, model: nn.Module, outputs: object, scenes: Sequence[Scene]) -> Task | None:
    """Return the task for the float ``model``, from its ``outputs`` for one batch of ``scenes``."""
    check_choice(choice)
    if choice == "none" or (choice is None and not scenes):
        return None
    if not scenes:
        raise ConfigError(
            "Boxes and masks are measured on images, and the model's input has none. "
            "Give a tensor [batch, channels, height, width], or a list of images."
        )
    if choice is None:
        sure = (task for task in fitting_tasks(model, outputs) if _is_sure(task, model, outputs, scenes))
        return next((replace(task, recognized=True) for task in sure), None)
    if isinstance(choice, Task):
        return choice
    if not isinstance(choice, str):
        return Task(getattr(choice, "__name__", type(choice).__name__), choice)
    if (task := next((task for task in fitting_tasks(model, outputs) if task.name == choice), None)) is None:
        raise ConfigError(
            f"The task {choice!r} reads {FORMS[choice]}. The model's outputs, of the shapes "
            f"{decoders.shapes_of(outputs)}, are not that. Name another task, or give a function that decodes them."
        )
    return task


def fitting_tasks(model: nn.Module, outputs: object) -> list[Task]:
    """Return the tasks whose form ``outputs`` have."""
    if decoders.is_list_of_detections(outputs):
        return [Task("torchvision", decoders.torchvision, 0.5, ranked=True)]
    tasks, y, maps = [], decoders.main_output(outputs), decoders.maps_of(outputs)
    if (queries := decoders.queries_of(outputs)) and decoders.are_shares(queries[1]):
        classes = queries[0].shape[2]
        tasks += [Task("detr", decoders.detr, 0.9, classes - 1, relative=True)] * (classes > 1)
        tasks += [Task("detr-sigmoid", decoders.detr_sigmoid, 0.5, classes, relative=True)]
    if decoders.has_rows_of_boxes(y):
        tasks.append(Task("end-to-end", decoders.end_to_end, ranked=True))
    if _has_columns_of_boxes(y, getattr(model, "names", None)):
        tasks.append(Task("yolo", decoders.yolo, classes=y.shape[1] - 4))
    if maps.dim() == 4:
        decode = functools.partial(decoders.semantic, threshold=0.5 * decoders.are_shares(maps))
        tasks.append(Task("semantic", decode, classes=max(2, maps.shape[1])))
    return tasks


def _has_columns_of_boxes(y: Tensor, names: object) -> bool:
    if y.dim() != 3 or y.shape[1] <= 4:
        return False
    if isinstance(names, dict | list) and len(names) != y.shape[1] - 4:  # An angle may lie in 0..1 as a score does.
        return False
    return decoders.are_shares(y[:, 4:]) and not decoders.are_shares(y[:, :2])


def _is_sure(task: Task, model: nn.Module, outputs: object, scenes: Sequence[Scene]) -> bool:
    if task.name == "torchvision":
        return len(outputs) == len(scenes)  # type: ignore[arg-type]
    if task.name == "semantic":
        return _is_segmenter(task, model, outputs, scenes)
    if task.relative:  # Only a Hugging Face config says whether there is a class for "no object".
        stated = getattr(getattr(model, "config", None), "num_labels", None)
        return stated == task.classes and hasattr(outputs, "pred_boxes") and not hasattr(outputs, "text_embeds")
    y = decoders.main_output(outputs)
    if len(y) != len(scenes):
        return False
    if task.name == "end-to-end":
        found = y[y[..., 4] > 0]
        return len(found) > 0 and bool((found[:, 2:4] > found[:, :2]).float().mean() > 0.95)
    return _covers_a_grid(y, scenes[0].size)


def _covers_a_grid(y: Tensor, size: Size) -> bool:
    """Return whether there are one or three boxes for each cell of the usual levels, as centres and sizes."""
    cells = [sum(math.prod(-(-side // stride) for side in size) for stride in strides) for strides in _STRIDES]
    counts = map(math.prod, itertools.product(cells, (1, 3)))
    # Two corners are in order, and the points halfway between them are spread around the middle of the image.
    first, second, middle = y[:, :2], y[:, 2:4], y.new_tensor(size[::-1]) / 2
    offsets = [(each.mean((0, 2)) - middle).norm() for each in (first, (first + second) / 2)]
    are_corners = (second > first).float().mean() > 0.95 and offsets[1] < offsets[0]
    return y.shape[2] in counts and not are_corners


def _is_segmenter(task: Task, model: nn.Module, outputs: object, scenes: Sequence[Scene]) -> bool:
    """Return whether the model's library or the labels say so. The shape alone fits any net that makes images."""
    if type(outputs).__name__ == "SemanticSegmenterOutput":
        return True
    if any(each.__module__.startswith("torchvision.models.segmentation") for each in type(model).__mro__):
        return True
    masks = [torch.as_tensor(scene.target["pixel_labels"]) for scene in scenes if "pixel_labels" in scene.target]
    highest = max((label for x in masks for label in x.unique().tolist() if label != IGNORED), default=0)
    return 0 < highest < (task.classes or 0) and not any(x.is_floating_point() for x in masks)


def hint(model: nn.Module, outputs: object, scenes: Sequence[Scene]) -> str | None:
    """Return a sentence that names the tasks which could be meant, where none was sure."""
    is_map = decoders.main_output(outputs, "out", "logits").dim() == 4
    names = [task.name for task in fitting_tasks(model, outputs) if scenes and (task.name != "semantic" or is_map)]
    if not names:
        return None
    what = "a segmenter" if names == ["semantic"] else "a detector"
    return (
        f"The outputs were compared as plain numbers. If the model is {what}, name the task "
        f"{' or '.join(map(repr, names))}, with task= or --task. The task 'none' says that it is not."
    )
