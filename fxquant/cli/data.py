"""Examples from a folder of images or from arrays, read a batch at a time."""

import inspect
import os
import random
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import default_collate

from fxquant.cli.annotations import Annotations, Frame, is_annotation_source
from fxquant.cli.images import SUFFIXES, InputSettings, Preprocessing, read_image
from fxquant.cli.labels import read_labels, visible_files
from fxquant.cli.options import ImageOptions
from fxquant.errors import CalibrationError, ConfigError
from fxquant.utils.logger import logger
from fxquant.utils.progress import with_progress
from fxquant.utils.trees import float_tensors

_OTHER_IMAGES = {".heic", ".heif", ".gif", ".jxl", ".jp2", ".dcm", ".dng", ".cr2", ".nef", ".exr"}


@dataclass(frozen=True)
class Examples:
    """Iterating gives batches of inputs, or (inputs, labels) pairs."""

    read: Callable[[int], object]
    indices: Sequence[int]
    labels: Sequence[int] | np.ndarray | None
    target: Callable[[int], dict[str, object]] | None = None  # An image's name and window, and its boxes or masks.
    images: tuple[Sequence[Path], Preprocessing] | None = None  # What ``read`` reads, if that is files.
    collate: Callable[[list[Any]], object] = default_collate
    batch: int = 8

    @property
    def count(self) -> int:
        return len(self.indices)

    def __len__(self) -> int:
        return -(-self.count // self.batch)

    def __iter__(self) -> Iterator[object]:
        for start in range(0, self.count, self.batch):
            part = self.indices[start : start + self.batch]
            inputs = self.collate([self.read(index) for index in part])
            if self.target is not None:
                yield inputs, [self.target(index) for index in part]
            elif self.labels is not None:
                yield inputs, torch.tensor([int(self.labels[index]) for index in part])
            else:
                yield inputs

    def inputs(self, count: int) -> object:
        """Return one batch of ``count`` inputs, in which the examples repeat if there are too few."""
        read = [self.read(index) for index in self.indices[:count]]
        return self.collate([read[n % len(read)] for n in range(count)])

    def batches(self, size: int, count: int) -> list[object]:
        """Return batches of ``size`` inputs each, which together hold the first ``count``."""
        starts = range(0, min(count, self.count), size)
        return [replace(self, indices=self.indices[start:]).inputs(size) for start in starts]

    def some(self, most: int) -> "Examples":
        """Return a random choice, the same in every run."""
        return replace(self, indices=random.Random(0).sample(self.indices, min(most, self.count)))

    def split(self, calibration: int, evaluation: int) -> tuple["Examples", "Examples"]:
        """Return two parts with no example in common. If there are too few for both, a fifth is kept to evaluate."""
        if self.count < 2:
            raise CalibrationError("One example is too few: some must be left to measure on. Give a hundred or more.")
        chosen = self.some(calibration + evaluation).indices
        first = min(calibration, len(chosen) - min(evaluation, max(1, len(chosen) // 5)))
        return replace(self, indices=chosen[:first]), replace(self, indices=chosen[first:])

    def check_labels(self, output: object, required: bool) -> None:
        """Raise unless the labels, if there are any, are indices into the class scores of the model's ``output``.

        An array file may hold labels that nobody has asked to use, so only ``required`` ones need class scores.
        """
        if self.labels is None:
            return
        shape = next((list(each.shape) for each in float_tensors(output)), [])
        has_scores = len(shape) == 2 and shape[1] > 1
        if required and not has_scores:
            raise ConfigError(
                f"--labels needs class scores of the shape [N, classes], and the model's first output has {shape}. "
                "Leave it out."
            )
        low, high = int(min(self.labels)), int(max(self.labels))
        if has_scores and (low < 0 or high >= shape[1]):
            raise ConfigError(f"The labels must be class indices from 0 to {shape[1] - 1}, not {low} to {high}.")

    def check(self) -> None:
        """Read them all, so that a damaged one stops the job before its long part."""
        for _ in with_progress(self, "Checking the data"):
            pass


def open_data(path: Path, options: ImageOptions, model: nn.Module, defaults: InputSettings) -> Examples:
    """Return the examples at ``path``. Images are prepared by ``options``, or else by the model's ``defaults``."""
    check_labels_exist(options)
    if path.is_dir():
        files, prepare = image_files(path), Preprocessing.choose(defaults, options)
        found = None
        if options.labels is not None and not is_annotation_source(options.labels):
            found = read_labels(options.labels, path, files)
        elif options.labels is not None:  # Masks may lie below the folder of images.
            inner = Path(options.labels).resolve()
            files = [file for file in files if not file.parent.resolve().is_relative_to(inner)] or files
        return replace(image_examples(files, prepare), labels=found, target=None)
    if not path.exists() or path.suffix.lower() not in (".npy", ".npz"):
        raise ConfigError(f"There is no folder of images, nor a .npy or .npz file, at '{path}'. Check --data.")
    if options.labels is not None:
        raise ConfigError("--labels is for images. Put the labels of arrays into a .npz file, under 'labels'.")
    return _arrays(path, options, model, defaults)


def check_labels_exist(options: ImageOptions) -> None:
    if options.labels and options.labels != "folders" and not Path(options.labels).exists():
        raise ConfigError(f"There is no file or folder '{options.labels}'. Check --labels.")


def image_examples(files: Sequence[Path], prepare: Preprocessing, labels: Annotations | None = None) -> Examples:
    """Return the examples for a detector or a segmenter, whose batches have a target for each image."""
    folder = os.path.commonpath([file.absolute().parent for file in files])

    def target(index: int) -> dict[str, object]:
        frame, name = Frame.of(files[index], prepare), str(files[index].absolute().relative_to(folder))
        return {"name": name, "window": frame.window} | (labels.target(index, frame) if labels else {})

    return Examples(lambda index: prepare(read_image(files[index])), range(len(files)), None, target, (files, prepare))


def image_files(folder: Path) -> list[Path]:
    files, others = [], set()
    for file in visible_files(folder):
        files.append(file) if file.suffix.lower() in SUFFIXES else others.add(file.suffix.lower())
    if not files:
        found = f" It has only {', '.join(sorted(others))} files." if others - {""} else ""
        raise CalibrationError(f"There are no images in '{folder}'.{found} Give JPEG, PNG, BMP, TIFF or WebP files.")
    if unread := sorted(others & _OTHER_IMAGES):
        logger.warning("The %s files in '%s' are skipped. Convert them to JPEG or PNG.", ", ".join(unread), folder)
    return sorted(files, key=lambda file: (unicodedata.normalize("NFC", str(file.with_suffix(""))).casefold(), file))


def _arrays(path: Path, options: ImageOptions, model: nn.Module, defaults: InputSettings) -> Examples:
    try:
        content = np.load(path, mmap_mode="r")
        arrays: dict[str, np.ndarray] = {"x": content} if isinstance(content, np.ndarray) else dict(content)
    except (ValueError, EOFError, BadZipFile) as error:
        raise CalibrationError(f"'{path}' is damaged or holds Python objects. Save plain arrays with numpy.") from error
    parameters = inspect.signature(model.forward).parameters
    keys = [key for key in ("labels", "y") if key in arrays and key not in parameters and len(arrays) > 1]
    labels = arrays.pop(keys[0]).reshape(-1) if keys else None
    lengths = {each.shape[:1] for each in (*arrays.values(), *([] if labels is None else [labels]))}
    if len(lengths) != 1 or lengths & {(), (0,)} or any(each.dtype.kind not in "fiub" for each in arrays.values()):
        raise CalibrationError(f"The arrays in '{path}' must be numeric, with the same number of examples on axis 0.")
    if labels is not None and (labels.dtype.kind not in "fiub" or (labels % 1 != 0).any()):
        raise CalibrationError(f"The array {keys[0]!r} in '{path}' must hold class indices. Leave other targets out.")
    if len(arrays) > 1 and not arrays.keys() <= parameters.keys():
        raise CalibrationError(
            f"'{path}' holds {list(arrays)}. Name the arrays after the model's inputs: {list(parameters)}."
        )
    pictures = [name for name, x in arrays.items() if x.dtype == np.uint8 and x.shape[3:] == (3,)]
    prepare = {name: Preprocessing.choose(defaults, options) for name in pictures}
    image_flags = [name for name in ("size", "mean", "std", "letterbox", "stretch") if getattr(options, name)]
    if image_flags and not pictures:
        raise ConfigError(
            f"--{image_flags[0]} is for images, and the arrays in '{path}' go to the model as they are. "
            "Leave it out, or save uint8 pixels of the shape [N, H, W, 3]."
        )

    def tensor(name: str, index: int) -> Tensor:
        x = np.array(arrays[name][index], np.float32 if arrays[name].dtype.kind == "f" else None)
        return prepare[name](x) if name in pictures else torch.from_numpy(x)

    def read(index: int) -> Tensor | dict[str, Tensor]:
        return {name: tensor(name, index) for name in arrays} if len(arrays) > 1 else tensor(next(iter(arrays)), index)

    return Examples(read, range(lengths.pop()[0]), labels)
