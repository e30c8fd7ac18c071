"""A YOLO model's outputs as boxes and masks, for the report."""

import functools
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from ultralytics.utils import ops
from ultralytics.utils.nms import non_max_suppression

from fxquant.analysis.tasks import Task
from fxquant.utils.trees import float_tensors

_TITLES = {"detect": "YOLO", "segment": "YOLO segmentation", "pose": "YOLO pose", "obb": "YOLO OBB, as upright boxes"}
_AS_IN_VALIDATION: dict[str, Any] = {"iou_thres": 0.7, "multi_label": True, "max_det": 300, "max_time_img": math.inf}
_MOST_MASKS = 100


def task_for(model: Any) -> Task:
    """Return how the report is to read the outputs of ``model``, and those of its export."""
    decode = functools.partial(_decode, model.task, len(model.names), model.end2end)
    return Task(_TITLES[model.task], decode, confidence=0.25, classes=len(model.names), ranked=model.end2end)


def upright_boxes(rotated: Tensor) -> Tensor:
    """Return the corners of the upright boxes around those that are given by centre, size and angle."""
    corners = ops.xywhr2xyxyxyxy(rotated)
    return torch.cat([corners.amin(1), corners.amax(1)], 1)


def _decode(
    task: str, classes: int, end2end: bool, outputs: object, size: tuple[int, int]
) -> Iterator[dict[str, Tensor]]:
    predictions, *prototypes = (each.float().cpu() for each in float_tensors(outputs))
    least = 0.01 if task == "obb" else 0.001
    found = non_max_suppression(
        predictions.clone(), least, nc=classes, rotated=task == "obb", end2end=end2end, **_AS_IN_VALIDATION
    )
    for index, rows in enumerate(found):
        rows = rows[:_MOST_MASKS] if prototypes else rows
        boxes = upright_boxes(rows[:, [0, 1, 2, 3, -1]]) if task == "obb" else rows[:, :4]
        result = {"boxes": boxes, "scores": rows[:, 4], "labels": rows[:, 5].long()}
        if prototypes:
            result["masks"] = ops.process_mask(prototypes[0][index], rows[:, 6:], boxes, size).bool()
        yield result
