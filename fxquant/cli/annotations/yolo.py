"""YOLO's labels: a text file for each image, with a class and then a box or a polygon in each row."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from fxquant.cli.annotations.classes import class_indices, read_names, read_yaml
from fxquant.cli.annotations.frame import Frame
from fxquant.errors import ConfigError
from fxquant.utils.logger import logger

_FORM = "Give a class index, and then a centre and a size, or the points of a polygon, as fractions of the image."
_OVERHANG = 0.5  # So far may a point lie outside the image, as the corner of a rotated box does.


@dataclass(frozen=True)
class YoloLabels:
    """Has a file for each image. Where that is None, missing or empty, the image shows no object.

    With ``keypoints``, all that follows a box is left out. ``indices`` gives the model's class for that of a row.
    """

    files: Sequence[Path | None]
    keypoints: bool = False
    indices: Mapping[int, int] | None = None

    def target(self, index: int, frame: Frame) -> dict[str, object]:
        rows = list(self.rows(index))
        target: dict[str, object] = {
            "boxes": torch.tensor(np.array([frame.box(points) for _, points in rows])).float().reshape(-1, 4),
            "labels": torch.tensor([self.indices[label] if self.indices else label for label, _ in rows]).long(),
        }
        if all(len(points) > 2 for _, points in rows):
            target["masks"] = [frame.filled([points]) for _, points in rows]
        return target

    def rows(self, index: int) -> Iterator[tuple[int, np.ndarray]]:
        """Yield the class of each object, and the two corners of its box or the points of its polygon."""
        if (file := self.files[index]) is None or not file.exists():
            return
        try:
            lines = file.read_text("utf-8-sig").splitlines()
        except (OSError, UnicodeError) as error:
            raise ConfigError(f"Cannot read '{file}' ({error}). Save it as UTF-8 text.") from error
        seen = set()
        for number, line in enumerate(lines, 1):
            try:
                row = tuple(map(float, line.split()))
                if row and row not in seen:  # A repeated row is one object, as it is in training.
                    yield _object(np.array(row), self.keypoints)
            except ValueError as error:
                raise ConfigError(f"Line {number} of '{file}' is {line.strip()[:60]!r}: {error}. {_FORM}") from error
            seen.add(row)


def _object(row: np.ndarray, keypoints: bool) -> tuple[int, np.ndarray]:
    label, numbers = row[0], row[1:]
    # A keypoint is x, y and whether it is visible: 0, 1 or 2.
    flags = numbers[6::3] if len(numbers) % 3 == 1 else numbers[:0]
    if keypoints or (len(flags) and np.isin(flags, (0, 1, 2)).all() and (len(numbers) % 2 or 2 in flags)):
        numbers = numbers[:4]
    if len(numbers) < 4 or len(numbers) % 2:
        raise ValueError(f"it has {len(row)} numbers")
    if not np.isfinite(row).all() or label < 0 or label % 1:
        raise ValueError("it has no class index, or a value that is no number")
    if (np.abs(numbers - 0.5) > 0.5 + _OVERHANG).any() or (len(numbers) == 4 and numbers[2:].min() < 0):
        raise ValueError("its values are not in 0..1")
    points = numbers.reshape(-1, 2)
    return int(label), points if len(points) > 2 else points[0] + np.outer((-0.5, 0.5), points[1])


def open_yolo(folder: Path, files: Sequence[Path | None], names: Mapping[int, str], classes: int | None) -> YoloLabels:
    """Return the labels, with their classes matched by name if both the model and the data set have names."""
    description = _description(folder)
    keypoints = (
        description is not None and description.suffix.lower() != ".txt" and "kpt_shape" in read_yaml(description)
    )
    labels = YoloLabels(files, keypoints)
    first_use = {label: files[n] for n in reversed(range(len(files))) for label, _ in labels.rows(n)}
    theirs = read_names(description) if description is not None and names else None
    for label, file in sorted(first_use.items()):
        if label not in theirs if theirs else label >= (classes or np.inf):
            known = f"'{description}' names {len(theirs)}" if theirs else f"the model has {classes}"
            raise ConfigError(f"'{file}' has the class {label}, and {known}. Number the classes from 0.")
    if description is None or not theirs:
        logger.info("The class indices in '%s' are taken as the model's.", folder)
        return labels
    logger.info("The classes of the labels are matched to the model's by their names in '%s'.", description)
    return YoloLabels(files, keypoints, class_indices(theirs, first_use, names, classes, description))


def _names_classes(file: Path) -> bool:
    if file.suffix.lower() in (".yaml", ".yml") and file.is_file() and file.name[0] != ".":
        return b"names" in file.read_bytes().replace(b"\0", b"") and "names" in read_yaml(file)  # It may be UTF-16.
    return file.name.lower() == "classes.txt"


def _description(folder: Path) -> Path | None:
    """Return the nearest file that names the classes: classes.txt or a YAML file, up to two folders above."""
    for place in (folder, *folder.resolve().parents[:2]):
        found = sorted(filter(_names_classes, place.glob("*")), key=lambda file: (file.suffix.lower(), file))
        if any(read_names(file) != read_names(found[0]) for file in found[1:]):
            raise ConfigError(
                f"{', '.join(file.name for file in found)} in '{place}' name different classes. "
                f"Put the names of the labels' classes into '{folder / 'classes.txt'}'."
            )
        if found:
            return found[-1]
    return None
