"""The usual forms of output, read as boxes or as maps of classes.

Each function takes the outputs of a model, or the flat list of its exported file, and the size of the input.
"""

from collections.abc import Iterator, Mapping

import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.ops import batched_nms, box_convert

from fxquant.analysis.tasks.task import Result, Size
from fxquant.errors import ConfigError
from fxquant.utils.trees import float_tensors, named_outputs

# As detectors are usually validated.
LEAST_SCORE, MOST_BOXES, _OVERLAP, _MOST_CANDIDATES = 0.001, 300, 0.7, 30_000


def main_output(outputs: object, *keys: str) -> Tensor:
    """Return the output that has one of ``keys`` as its name, or else the first that is floating point."""
    named = named_outputs(outputs)
    found = [named[key] for key in keys if key in named] + [x for x in named.values() if x.is_floating_point()]
    return (found[0] if found else torch.empty(0)).detach().float()


def shapes_of(outputs: object) -> str:
    return ", ".join(str(list(x.shape)) for x in list(named_outputs(outputs).values())[:4]) or "no tensor"


def _best_pairs(scores: Tensor, most: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return the row, the class and the value of the highest ``scores``."""
    rows, classes = (scores >= LEAST_SCORE).nonzero(as_tuple=True)
    values, order = scores[rows, classes].topk(min(most, len(rows)))
    return rows[order], classes[order], values


def suppress(boxes: Tensor, scores: Tensor) -> tuple[dict[str, Tensor], Tensor]:
    """Run NMS by class on one image's boxes [N, 4] and scores [N, classes]. Return the result, and each box's row."""
    rows, classes, values = _best_pairs(scores, _MOST_CANDIDATES)
    kept = batched_nms(boxes[rows].nan_to_num(0, 0, 0), values, classes, _OVERLAP)[:MOST_BOXES]
    return {"boxes": boxes[rows[kept]], "scores": values[kept], "labels": classes[kept]}, rows[kept]


def are_shares(x: Tensor) -> bool:
    return not ((x < 0) | (x > 1)).any()


def yolo(outputs: object, size: Size) -> Iterator[Result]:
    """Read [batch, 4 + classes, boxes]: a centre and a size in pixels, and each class's probability."""
    for rows in main_output(outputs).transpose(1, 2):
        yield suppress(box_convert(rows[:, :4], "cxcywh", "xyxy"), rows[:, 4:])[0]


def has_rows_of_boxes(y: Tensor) -> bool:
    if y.dim() != 3 or y.shape[2] != 6:
        return False
    found = y[y[..., 4] > 0]  # The other rows are padding.
    whole = bool(((found[:, 5] >= 0) & (found[:, 5] % 1 == 0)).all())
    return whole and are_shares(found[:, 4]) and not (len(found) and found[:, :4].abs().max() <= 2)


def end_to_end(outputs: object, size: Size) -> Iterator[Result]:
    """Read [batch, boxes, 6]: two corners in pixels, a score and a class."""
    for rows in main_output(outputs):
        yield {"boxes": rows[:, :4], "scores": rows[:, 4], "labels": rows[:, 5].round()}


def queries_of(outputs: object) -> tuple[Tensor, Tensor] | None:
    """Return a DETR's logits and boxes: by their names, or else as the first two outputs."""
    named = named_outputs(outputs)
    found = [named[key] for key in ("logits", "pred_logits", "pred_boxes") if key in named]
    found = found if len(found) == 2 and "pred_boxes" in named else float_tensors(outputs)[:2]
    if len(found) < 2 or found[0].dim() != 3 or found[1].shape != (*found[0].shape[:2], 4):
        return None
    return found[0].detach().float(), found[1].detach().float()


def _queries(outputs: object) -> Iterator[tuple[Tensor, Tensor]]:
    if (found := queries_of(outputs)) is None:
        raise ConfigError(f"The outputs of the shapes {shapes_of(outputs)} are no logits and boxes. Check the file.")
    return zip(found[0], box_convert(found[1], "cxcywh", "xyxy"), strict=True)


def detr(outputs: object, size: Size) -> Iterator[Result]:
    """Read logits for a softmax whose last class is "no object", and relative boxes."""
    for logits, boxes in _queries(outputs):
        scores, classes = logits.softmax(1)[:, :-1].max(1)
        yield {"boxes": boxes, "scores": scores, "labels": classes}


def detr_sigmoid(outputs: object, size: Size) -> Iterator[Result]:
    """Read logits for a sigmoid, and relative boxes."""
    for logits, boxes in _queries(outputs):
        rows, classes, scores = _best_pairs(logits.sigmoid(), MOST_BOXES)
        yield {"boxes": boxes[rows], "scores": scores, "labels": classes}


def is_list_of_detections(outputs: object) -> bool:
    if not isinstance(outputs, list | tuple) or not outputs:
        return False
    return all(isinstance(each, Mapping) and {"boxes", "scores", "labels"} <= each.keys() for each in outputs)


def torchvision(outputs: list[Result], size: Size) -> list[Result]:
    """Read a dict for each image, which is a result as it is."""
    return outputs


def maps_of(outputs: object) -> Tensor:
    """Return a segmenter's scores as [batch, classes, height, width], where the second axis may have been left out."""
    y = main_output(outputs, "out", "logits")
    return y[:, None] if y.dim() == 3 else y


def semantic(outputs: object, size: Size, threshold: float = 0.0) -> Iterator[Result]:
    """Read a score for each class and pixel, at any resolution. A single channel says "class 1" above ``threshold``."""
    for scores in maps_of(outputs):
        if scores.shape[1:] != size:
            scores = F.interpolate(scores[None], size, mode="bilinear")[0]
        yield (scores[0] > threshold).long() if len(scores) == 1 else scores.max(0).indices
