"""From the coordinates in which an image was labelled to those of the model's input."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Protocol

import numpy as np
from faster_coco_eval import mask as run_lengths

from fxquant.cli.images import Preprocessing, open_upright
from fxquant.errors import ConfigError
from fxquant.utils.logger import logger

# For each EXIF orientation: whether the stored x and y are swapped, and then whether each of them is mirrored.
_TURNS = {
    1: (False, False, False),
    2: (False, True, False),
    3: (False, True, True),
    4: (False, False, True),
    5: (True, False, False),
    6: (True, True, False),
    7: (True, True, True),
    8: (True, False, True),
}


@dataclass(frozen=True)
class Frame:
    """Places what is given in fractions of an image's sides. Those are the upright image's, unless ``stored``."""

    path: Path
    sides: tuple[int, int]  # The width and height of the upright image.
    orientation: int
    corners: np.ndarray  # Of the upright image, in the input.
    size: tuple[int, int]  # The height and width of the input.
    stored: bool = False

    @classmethod
    def of(cls, path: Path, prepare: Preprocessing) -> "Frame":
        image, orientation = open_upright(path)
        size = prepare.shape[1], prepare.shape[2]
        return cls(path, image.size, orientation, prepare.corners(image.height, image.width), size)

    @property
    def window(self) -> list[float]:
        """The corners of the part of the input that is not padding."""
        return self.corners.clip(0, self.size[::-1]).flatten().tolist()

    def labelled_at(self, width: float, height: float, source: str) -> "Frame":
        """Return the frame of labels that were made at this size: on the upright image, or on its stored pixels."""
        upright = _are_similar((width, height), self.sides)
        stored = _are_similar((width, height), self.sides[::-1] if _TURNS[self.orientation][0] else self.sides)
        if not upright and not stored:
            raise ConfigError(
                f"{source} is for an image of {width:g}x{height:g} pixels, and '{self.path}' has "
                f"{self.sides[0]}x{self.sides[1]}. Check that they belong together."
            )
        if upright and stored and self.orientation != 1:
            logger.warning("'%s' is turned by its EXIF tag. Its labels are taken to be upright.", self.path)
        return replace(self, stored=not upright)

    def points(self, fractions: np.ndarray) -> np.ndarray:
        """Return points [..., 2] in the input's pixels."""
        swapped, *mirrored = _TURNS[self.orientation if self.stored else 1]
        fractions = fractions[..., ::-1] if swapped else fractions
        return self.corners[0] + np.where(mirrored, 1 - fractions, fractions) * (self.corners[1] - self.corners[0])

    def box(self, fractions: np.ndarray) -> np.ndarray:
        """Return the corners of the box around some points."""
        points = self.points(fractions)
        return np.concatenate([points.min(0), points.max(0)])

    def pixels(self, values: np.ndarray, outside: int) -> np.ndarray:
        """Return a map that covers the image at the input's size, with the value nearest to each pixel's centre."""
        swapped, *mirrored = _TURNS[self.orientation if self.stored else 1]
        values = np.flip(values.T if swapped else values, tuple(n for n in (0, 1) if mirrored[1 - n]))
        starts, ends = self.corners[:, ::-1]
        rows, columns = (
            (np.arange(side) + 0.5 - start) / (end - start) * length
            for side, start, end, length in zip(self.size, starts, ends, values.shape, strict=True)
        )
        inside = np.outer((rows >= 0) & (rows < len(values)), (columns >= 0) & (columns < values.shape[1]))
        nearest = values.take(rows.astype(int), 0, mode="clip").take(columns.astype(int), 1, mode="clip")
        return np.where(inside, nearest, outside)

    def filled(self, polygons: Sequence[np.ndarray]) -> dict[str, object]:
        """Return the run lengths of the area inside ``polygons``, at the input's size."""
        outlines = [self.points(each).flatten().tolist() for each in polygons]
        return run_lengths.merge(run_lengths.frPyObjects(outlines, *self.size))


def _are_similar(first: tuple[float, float], second: tuple[float, float]) -> bool:
    """Return whether one size is the other one scaled, but for rounding."""
    return abs(first[0] * second[1] - first[1] * second[0]) <= max(*first, *second)


class Annotations(Protocol):
    def target(self, index: int, frame: Frame) -> dict[str, object]:
        """Return the labels of the image with this index, in the input's pixels. It is empty if there are none."""
