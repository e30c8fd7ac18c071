"""Boxes and masks from label files: a folder of YOLO's text files, COCO's JSON, or a folder of PNG masks."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from fxquant.cli.annotations.coco import CocoLabels
from fxquant.cli.annotations.folders import files_for
from fxquant.cli.annotations.frame import Annotations, Frame
from fxquant.cli.annotations.masks import MaskLabels
from fxquant.cli.annotations.yolo import YoloLabels, open_yolo
from fxquant.errors import ConfigError

__all__ = ["Annotations", "Frame", "YoloLabels", "is_annotation_source", "open_annotations"]


def is_annotation_source(source: str) -> bool:
    """Return whether ``--labels`` names boxes or masks, and not a class for each image."""
    return source != "folders" and (Path(source).is_dir() or source.lower().endswith(".json"))


def open_annotations(
    source: Path, images: Sequence[Path], names: Mapping[int, str], classes: int | None, pixels: bool = False
) -> Annotations:
    """Return the labels of ``images``, in the classes of a model that has these ``names`` and so many ``classes``.

    With ``pixels``, they are a class for each pixel, and otherwise boxes.
    """
    if not source.is_dir():
        if pixels:
            raise ConfigError(f"A segmenter's labels are a folder of PNG masks, which '{source}' is not.")
        return CocoLabels(source, images, names, classes)
    if pixels:
        return MaskLabels(files_for(images, source, ".png", "are left out of the figures against labels"), classes)
    return open_yolo(source, files_for(images, source, ".txt", "count as showing no object"), names, classes)
