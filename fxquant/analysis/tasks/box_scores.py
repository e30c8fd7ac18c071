"""A detector's boxes against those of the float model, and both against labels."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor
from torchvision.ops import box_iou

from fxquant.analysis.tasks.average_precision import mean_average_precision
from fxquant.analysis.tasks.detections import Detections
from fxquant.analysis.tasks.pictures import Gallery, Picture, box_panel
from fxquant.analysis.tasks.scenes import Scene
from fxquant.analysis.tasks.task import Task

_SAME_BOX = 0.5  # The least IoU.
_SLACK = 0.5  # A box is still there with this part of the confidence, so that one at the threshold does not flicker.


class BoxScores:
    """Keeps the boxes of each image, and its masks as run lengths."""

    def __init__(self, task: Task, gallery: Gallery) -> None:
        self._task, self._gallery = task, gallery
        self._pairs: list[tuple[Detections, Detections]] = []  # Float's confident boxes, and all of the other model.
        self._labelled: list[tuple[Detections, Detections, Detections]] = []  # The labels, float and quantized.
        self._kept = self._new = 0

    def add(self, scene: Scene, exact: Mapping[str, Tensor], quantized: Mapping[str, Tensor]) -> None:
        before, after = (Detections.predicted(each, scene, self._task) for each in (exact, quantized))
        confidence = self._task.confidence
        true, claimed = before.above(confidence), after.above(confidence)
        self._pairs.append((true, after))
        if (labels := Detections.labelled(scene, self._task, before.masks is not None)) is not None:
            self._labelled.append((labels, before, after))
        overlaps = _overlaps(true, after.above(_SLACK * confidence))
        lost, new = overlaps == 0, _overlaps(claimed, before.above(_SLACK * confidence)) == 0
        self._kept, self._new = self._kept + int((~lost).sum()), self._new + int(new.sum())

        def draw() -> Picture:
            caption = f"{lost.sum()} of {len(true)} boxes lost, and {new.sum()} new"
            if not lost.all():
                caption += f"; those kept have a mean IoU of {overlaps[~lost].mean():.2f}"
            shown = after.above(_SLACK * confidence)
            faint = shown[(shown.scores < confidence) & (_overlaps(shown, true) > 0)]  # Kept, though less sure.
            sides = {
                "Float": [(true[~lost], ""), (true[lost], "lost")],
                "Quantized": [
                    (replace(true, masks=None), "float"),
                    (faint, ""),
                    (claimed[~new], ""),
                    (claimed[new], "new"),
                ],
            }
            return Picture(
                scene.name, caption, [box_panel(*side, scene, self._gallery.names) for side in sides.items()]
            )

        self._gallery.offer(float((1 - overlaps).sum() + new.sum()), draw)

    def figures(self) -> dict[str, object]:
        count = sum(len(true) for true, _ in self._pairs)
        found: dict[str, object] = {"confidence": self._task.confidence, "float_boxes": count, "new_boxes": self._new}
        if count:
            found["kept_boxes"] = 100 * self._kept / count
        if self._labelled:
            found["labelled_examples"] = len(self._labelled)
        jobs = {"{}map_vs_float": self._pairs}
        jobs["float_{}map"] = [(labels, before) for labels, before, _ in self._labelled]
        jobs["quantized_{}map"] = [(labels, after) for labels, _, after in self._labelled]
        for key, pairs in jobs.items():
            sides = [true for true, _ in pairs], [other for _, other in pairs]
            if boxes := mean_average_precision(*sides):
                found[key.format("")] = boxes[0]
                if pairs is not self._pairs:
                    found[key.format("") + "50"] = boxes[1]
            has_masks = all(each.masks is not None for side in sides for each in side)
            if has_masks and (masks := mean_average_precision(*sides, masks=True)):
                found[key.format("mask_")] = masks[0]
        return found


def _overlaps(wanted: Detections, offered: Detections) -> np.ndarray:
    """Pair boxes of one class one to one, as many as can be. Return the IoU of each that is ``wanted``, or 0."""
    table = box_iou(torch.from_numpy(wanted.boxes), torch.from_numpy(offered.boxes)).numpy()
    table = np.where((table >= _SAME_BOX) & (wanted.classes[:, None] == offered.classes), table, 0)
    rows, columns = linear_sum_assignment(table + len(wanted) * (table > 0), maximize=True)
    overlaps = np.zeros(len(wanted))
    overlaps[rows] = table[rows, columns]
    return overlaps
