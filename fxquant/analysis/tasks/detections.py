"""The boxes of one image, from a decoder or from labels, checked and cut to the image."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from faster_coco_eval import mask as run_lengths
from torch import Tensor

from fxquant.analysis.tasks.decoders import LEAST_SCORE, MOST_BOXES
from fxquant.analysis.tasks.scenes import Scene
from fxquant.analysis.tasks.task import Task
from fxquant.errors import ConfigError

Mask = dict[str, object]  # In COCO's run-length encoding.
_MOST_MASKS = 100


@dataclass(frozen=True)
class Detections:
    """Arrays with a row for each box. Boxes are two corners, and masks have the input's size."""

    boxes: np.ndarray
    scores: np.ndarray
    classes: np.ndarray
    crowds: np.ndarray
    masks: np.ndarray | None

    def __len__(self) -> int:
        return len(self.boxes)

    def __getitem__(self, rows: np.ndarray) -> "Detections":
        masks = None if self.masks is None else self.masks[rows]
        return Detections(self.boxes[rows], self.scores[rows], self.classes[rows], self.crowds[rows], masks)

    def above(self, score: float) -> "Detections":
        return self[self.scores >= score]

    @classmethod
    def predicted(cls, result: Mapping[str, Any], scene: Scene, task: Task) -> "Detections":
        """Return the best boxes of a decoder's result. Those that are not finite or have no area are no boxes."""
        boxes, classes, scores = _columns(result, f"The result of the task {task.name!r}", "labels", "scores")
        if task.relative:
            boxes = boxes * torch.tensor(scene.extent).flip(0).repeat(2)
        boxes, rows = _visible(boxes, scene)
        rows = rows[(scores[rows] >= LEAST_SCORE) & classes[rows].isfinite()]
        most = MOST_BOXES if result.get("masks") is None else _MOST_MASKS
        rows = rows[scores[rows].argsort(descending=True, stable=True)[:most]]
        return cls._of(rows, boxes, scores, classes, torch.zeros(len(boxes)), result.get("masks"), scene)

    @classmethod
    def labelled(cls, scene: Scene, task: Task, with_masks: bool) -> "Detections | None":
        """Return the labels that lie in the input, or None if the image has not been labelled."""
        if "boxes" not in scene.target:
            return None
        count, where = len(scene.target["boxes"]), f"The target of {scene.name!r}"
        boxes, classes, crowds = _columns({"iscrowd": [0] * count, **scene.target}, where, "labels", "iscrowd")
        if count and (classes.min() < 0 or classes.max() >= (task.classes or torch.inf) or (classes % 1).any()):
            known = f" to {task.classes - 1}" if task.classes else ""
            raise ConfigError(f"{where} must have class indices from 0{known}, not {classes.unique().tolist()}.")
        if (
            not boxes.isfinite().all()
            or (boxes[:, 2:] < boxes[:, :2]).any()
            or (count and 0 < boxes.max() <= 1 and boxes.min() >= 0 and "window" not in scene.target)
        ):
            raise ConfigError(f"{where} must have boxes as x1, y1, x2, y2 in the pixels of the model's input.")
        boxes, rows = _visible(boxes, scene)
        masks = (scene.target.get("masks") if count else []) if with_masks else None
        return cls._of(rows, boxes, torch.ones(count), classes, crowds, masks, scene)

    @classmethod
    def _of(
        cls,
        rows: Tensor,
        boxes: Tensor,
        scores: Tensor,
        classes: Tensor,
        crowds: Tensor,
        masks: Tensor | Sequence[Tensor | Mask] | None,
        scene: Scene,
    ) -> "Detections":
        if masks is not None and len(masks) != len(boxes):
            raise ConfigError(f"{scene.name!r} has {len(boxes)} boxes and {len(masks)} masks. Give one for each box.")
        encoded = None if masks is None else np.array([_encoded(masks[row], scene) for row in rows.tolist()], object)
        columns = (boxes, scores, classes.long(), crowds.bool())
        boxes_, scores_, classes_, crowds_ = (each[rows].numpy().copy() for each in columns)
        return cls(boxes_, scores_, classes_, crowds_, encoded)


def _columns(given: Mapping[str, Any], where: str, *keys: str) -> list[Tensor]:
    """Return the boxes and the vectors under ``keys``, on the CPU."""
    if missing := [key for key in ("boxes", *keys) if key not in given]:
        raise ConfigError(f"{where} has no {missing[0]!r}, only {list(given)}. Add that key.")
    boxes, *others = (
        torch.as_tensor(given[key]).detach().as_subclass(Tensor).float().cpu() for key in ("boxes", *keys)
    )
    boxes = boxes if boxes.numel() else boxes.reshape(0, 4)
    if boxes.shape[1:] != (4,) or any(each.numel() != len(boxes) for each in others):
        shapes = [list(each.shape) for each in (boxes, *others)]
        raise ConfigError(f"{where} must have boxes [N, 4], and {' and '.join(keys)} [N]. Their shapes are {shapes}.")
    return [boxes, *(each.flatten() for each in others)]


def _visible(boxes: Tensor, scene: Scene) -> tuple[Tensor, Tensor]:
    """Return the boxes cut to the window, and the rows of those that still have an area."""
    cut = boxes.clamp(scene.window[:2].repeat(2), scene.window[2:].repeat(2))
    return cut, ((cut[:, 2:] > cut[:, :2]).all(1) & boxes.isfinite().all(1)).nonzero()[:, 0]


def _encoded(mask: Tensor | Mask, scene: Scene) -> Mask:
    if isinstance(mask, dict):
        return mask
    pixels = torch.as_tensor(mask).detach().as_subclass(Tensor)
    pixels = pixels.reshape(pixels.shape[-2:])
    pixels = pixels if pixels.is_floating_point() else pixels != 0
    if pixels.shape != scene.size:
        pixels = F.interpolate(pixels[None, None].float(), scene.size, mode="bilinear")[0, 0]
    whole = torch.zeros(scene.size[::-1], dtype=torch.uint8).T  # The encoding goes down the columns.
    scene.inside(whole).copy_(scene.inside(pixels) > 0.5)
    return run_lengths.encode(whole.numpy())
