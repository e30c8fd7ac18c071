"""COCO's mean average precision, by the evaluator of faster-coco-eval."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from faster_coco_eval import COCO, COCOeval_faster

from fxquant.analysis.tasks.decoders import MOST_BOXES
from fxquant.analysis.tasks.detections import Detections


def mean_average_precision(
    truths: Sequence[Detections], found: Sequence[Detections], masks: bool = False
) -> tuple[float, float] | None:
    """Return mAP50-95 and mAP50 in per cent, or None if nothing is true.

    The evaluator wants a dict for each box. So it gets one class at a time, which gives the same mean.
    """
    images = defaultdict(set)
    for number, pair in enumerate(zip(truths, found, strict=True)):
        for label in np.concatenate([each.classes for each in pair]).tolist():
            images[label].add(number)
    precisions = []
    for label in sorted({label for each in truths for label in each.classes[~each.crowds].tolist()}):
        sides = [_dataset({n: side[n] for n in sorted(images[label])}, label, masks) for side in (truths, found)]
        evaluator = COCOeval_faster(*sides, "segm" if masks else "bbox", print_function=lambda *_: None)
        evaluator.params.maxDets, evaluator.params.areaRng = [MOST_BOXES], [[0, 1e10]]
        evaluator.params.areaRngLbl = ["all"]
        evaluator.evaluate()
        evaluator.accumulate()
        precisions.append(evaluator.eval["precision"].reshape(len(evaluator.params.iouThrs), -1).mean(1))
    if not precisions:
        return None
    by_overlap = 100 * np.mean(precisions, 0)
    return float(by_overlap.mean()), float(by_overlap[0])


def _dataset(images: dict[int, Detections], label: int, masks: bool) -> COCO:
    annotations: list[dict[str, object]] = []
    entries = {number: {"id": number, "height": 1, "width": 1} for number in images}  # Encoded masks know their size.
    for number, each in images.items():
        for row in np.flatnonzero(each.classes == label):
            left, top, right, bottom = each.boxes[row].tolist()
            annotations.append(
                {
                    "id": len(annotations) + 1,
                    "image_id": number,
                    "category_id": 1,
                    "bbox": [left, top, right - left, bottom - top],
                    "area": (right - left) * (bottom - top),
                    "score": float(each.scores[row]),
                    "iscrowd": int(each.crowds[row]),
                }
                | ({"segmentation": dict(each.masks[row])} if masks and each.masks is not None else {})
            )
    return COCO({"images": list(entries.values()), "annotations": annotations, "categories": [{"id": 1}]})
