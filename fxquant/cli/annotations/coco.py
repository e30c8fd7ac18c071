"""COCO's labels: one JSON file with the images, the categories, and a box and perhaps a mask for each object."""

import json
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from faster_coco_eval import mask as run_lengths

from fxquant.cli.annotations.classes import class_indices
from fxquant.cli.annotations.folders import match
from fxquant.cli.annotations.frame import Frame
from fxquant.errors import ConfigError, FxquantError

Entry = Mapping[str, Any]


class CocoLabels:
    """Keeps the entries of the given images. One that the file does not list has no labels."""

    def __init__(self, path: Path, images: Sequence[Path], names: Mapping[int, str], classes: int | None) -> None:
        self._path = path
        with self._reading("the file"):
            content = json.loads(path.read_bytes())
            listed, objects = content["images"], defaultdict(list)
            for each in content["annotations"]:
                objects[_key(each["image_id"])].append(each)
            ids = {_key(each["id"]) for each in listed}
            if len(ids) < len(listed) or objects.keys() - ids:
                raise ValueError("an image's id is repeated, or an annotation's image is not listed")
            entries = [each["file_name"] for each in listed]
            positions = match(images, entries, path, "are left out of the figures against labels")
            self._images = [None if n is None else (listed[n], objects[_key(listed[n]["id"])]) for n in positions]
            categories = {int(each["id"]): str(each["name"]) for each in content["categories"]}
            used = {int(each["category_id"]) for image in self._images if image for each in image[1]}
            if used - categories.keys():
                raise ValueError(f"the category {min(used - categories.keys())} is used and not listed")
        self._indices = class_indices(categories, used, names, classes, path)

    @contextmanager
    def _reading(self, what: str) -> Iterator[None]:
        try:
            yield
        except FxquantError:
            raise
        except (OSError, ValueError, TypeError, LookupError, AttributeError, RuntimeError) as error:
            cause = f"the key {error} is missing" if isinstance(error, KeyError) else error
            raise ConfigError(
                f"Cannot read {what} of the labels '{self._path}': {cause}. Give COCO's JSON for detection, with "
                "images, categories, and annotations that each have an image_id, a category_id and a bbox."
            ) from error

    def target(self, index: int, frame: Frame) -> dict[str, object]:
        if (found := self._images[index]) is None:
            return {}
        image, objects = found
        with self._reading(f"the entry {image['file_name']!r}"):
            sides = np.array([image.get("width") or frame.sides[0], image.get("height") or frame.sides[1]], float)
            frame = frame.labelled_at(sides[0], sides[1], f"The entry in '{self._path}'")
            boxes = [frame.box(_corners(each["bbox"]) / sides) for each in objects]
            target: dict[str, object] = {
                "boxes": torch.tensor(np.array(boxes)).float().reshape(-1, 4),
                "labels": torch.tensor([self._indices[int(each["category_id"])] for each in objects]).long(),
                "iscrowd": torch.tensor([int(each.get("iscrowd") or 0) for each in objects]).bool(),
            }
            masks = [_mask(each.get("segmentation"), sides, frame) for each in objects]
        return target | ({"masks": masks} if all(masks) else {})


def _key(identifier: object) -> str:
    """Return an image's id as text, since tools write it as 7, 7.0 or "7"."""
    return str(identifier).removesuffix(".0")


def _corners(bbox: Sequence[float]) -> np.ndarray:
    box = np.array(bbox, float)
    if box.shape != (4,) or not np.isfinite(box).all() or box[2:].min() < 0 or 0 < box.max() < 1:
        raise ValueError(f"the bbox {bbox} is not x, y, width and height in pixels")
    return box.reshape(2, 2).cumsum(0)


def _mask(shape: Entry | Sequence[Sequence[float]] | None, sides: np.ndarray, frame: Frame) -> dict[str, object] | None:
    """Return a ``segmentation`` as run lengths at the input's size."""
    if isinstance(shape, Mapping):
        size, packed = [int(side) for side in shape["size"]], shape
        if isinstance(shape["counts"], list):
            counts = [int(count) for count in shape["counts"]]
            if sum(counts) != size[0] * size[1]:
                raise ValueError(f"a mask's counts do not add up to its size {size}")
            packed = run_lengths.frPyObjects({"size": size, "counts": counts}, *size)
        return run_lengths.encode(np.asfortranarray(frame.pixels(run_lengths.decode(packed), 0), np.uint8))
    outlines = [shape] if shape and np.isscalar(shape[0]) else shape or []
    polygons = [np.array(each, float).reshape(-1, 2) / sides for each in outlines]
    polygons = [each for each in polygons if len(each) > 2]
    return frame.filled(polygons) if polygons else None
