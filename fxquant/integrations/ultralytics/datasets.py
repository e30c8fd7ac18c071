"""A dataset as Ultralytics reads it for validation: letterboxed images, with labels in the form of the report."""

import os
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from ultralytics.cfg import get_cfg
from ultralytics.data import YOLODataset
from ultralytics.data.utils import check_det_dataset
from ultralytics.utils.ops import xywh2xyxy

from fxquant.errors import CalibrationError, ConfigError
from fxquant.integrations.ultralytics.detections import upright_boxes
from fxquant.utils.logger import logger

_BATCH = 8
Size = tuple[int, int]  # The height and the width of the model's input.


@dataclass(frozen=True)
class Images:
    """Some images of a dataset. Iterating gives batches, with a target for each image if ``with_targets`` is set."""

    dataset: Any
    indices: Sequence[int]
    with_targets: bool = False
    labelled: bool = False

    @property
    def count(self) -> int:
        return len(self.indices)

    @property
    def files(self) -> list[str]:
        return [os.path.realpath(self.dataset.im_files[index]) for index in self.indices]

    def __len__(self) -> int:
        return -(-self.count // _BATCH)

    def __iter__(self) -> Iterator[Any]:
        for start in range(0, self.count, _BATCH):
            items = [self._read(index) for index in self.indices[start : start + _BATCH]]
            yield (_pixels(items), [self._target(each) for each in items]) if self.with_targets else _pixels(items)

    def inputs(self, count: int, start: int = 0) -> Tensor:
        """Return one batch of ``count`` images, which repeat if there are too few."""
        return _pixels([self._read(self.indices[n % self.count]) for n in range(start, start + count)])

    def some(self, most: int) -> "Images":
        """Return a random choice, the same in every run."""
        return replace(self, indices=random.Random(0).sample(self.indices, min(most, self.count)))

    def without(self, other: "Images") -> "Images":
        taken = set(other.files)
        return replace(self, indices=[n for n, file in zip(self.indices, self.files, strict=True) if file not in taken])

    def _read(self, index: int) -> dict[str, Any]:
        return _explained(f"Cannot read '{self.dataset.im_files[index]}'", lambda: self.dataset[index])

    def _target(self, item: dict[str, Any]) -> dict[str, object]:
        (height, width), (left, top) = item["img"].shape[1:], item["ratio_pad"][1]
        target: dict[str, object] = {"name": Path(item["im_file"]).name}
        target["window"] = torch.tensor([left, top, width - left, height - top])
        if not self.labelled:
            return target
        boxes = item["bboxes"].clone()
        boxes[:, :4] *= torch.tensor([width, height, width, height])
        target["boxes"] = upright_boxes(boxes) if self.dataset.use_obb else xywh2xyxy(boxes)
        target["labels"] = item["cls"].reshape(-1).long()
        if self.dataset.use_segments:
            target["masks"] = item["masks"][: len(boxes)].bool()
        return target


def _pixels(items: list[dict[str, Any]]) -> Tensor:
    return torch.stack([each["img"] for each in items]).float() / 255


def open_dataset(path: str | os.PathLike[str], model: Any) -> dict[str, Any]:
    """Return the description in a data.yaml, or that of a folder of images. Nothing is downloaded or run."""
    channels = model.yaml.get("channels", 3)
    own = {"names": model.names, "nc": len(model.names), "channels": channels}
    if model.task == "pose":
        own["kpt_shape"] = list(model.model[-1].kpt_shape)
    if Path(path).is_dir():
        return own | dict.fromkeys(("train", "val"), str(Path(path).absolute()))
    if Path(path).suffix.lower() not in (".yaml", ".yml") or not Path(path).is_file():
        raise ConfigError(f"There is no data.yaml, nor a folder of images, at '{path}'. Check the path.")
    data = _explained(f"Cannot use '{path}'", lambda: check_det_dataset(Path(path).absolute(), autodownload=False))
    if data["channels"] != channels:
        raise ConfigError(f"'{path}' has images of {data['channels']} channels, and the model takes {channels}.")
    return own | data


def images_of(data: dict[str, Any], split: str, size: Size, task: str, one_class: bool) -> Images:
    """Return all images of a split, without augmentation."""
    if not data.get(split):
        raise ConfigError(f"The dataset names no images under '{split}:'. Give it a folder or a list of files.")
    options = {"imgsz": size[0] if size[0] == size[1] else size, "single_cls": one_class, "prefix": f"{split}: "}
    dataset = _explained(
        f"Cannot read the dataset's {split!r} images",
        lambda: YOLODataset(
            data[split], data=data, task=task, augment=False, hyp=get_cfg(overrides={"mask_ratio": 1}), **options
        ),
    )
    return Images(dataset, range(len(dataset)))


def evaluation_images(data: dict[str, Any], model: Any, size: Size) -> Images:
    """Return the validation images with their targets, which have labels only if those are of the model's classes."""
    images = images_of(data, "val", size, model.task, one_class := bool(model.args.get("single_cls")))
    labelled = any(len(each["cls"]) for each in images.dataset.labels)
    if labelled and not one_class and (difference := class_difference(model.names, data["names"])):
        logger.warning("%s So the dataset's labels are not used.", difference)
        labelled = False
    return replace(images, with_targets=True, labelled=labelled)


def class_difference(ours: Mapping[int, str], theirs: Mapping[int, str]) -> str | None:
    """Return a sentence that says how a dataset numbers its classes otherwise than a model. Renaming them is fine."""
    if len(ours) != len(theirs):
        return f"The model has {len(ours)} classes, and the dataset {len(theirs)}."
    moved = (index for index, name in theirs.items() if name != ours[index] and name in ours.values())
    return next((f"Class {n} is {ours[n]!r} in the model, and {theirs[n]!r} in the dataset." for n in moved), None)


def split_images(training: Images, validation: Images, calibration: int, evaluation: int) -> tuple[Images, Images]:
    """Return images to calibrate on, and others to measure on. If the splits are the same, a fifth is kept back."""
    apart = validation.without(training)
    measured = apart.some(evaluation) if apart.count else validation.some(min(evaluation, validation.count // 5 or 1))
    if not (rest := training.without(measured)).count:
        raise CalibrationError("One image is too few: some must be left to measure on. Give a hundred or more.")
    return rest.some(calibration), measured


def _explained[T](what: str, read: Callable[[], T]) -> T:
    try:
        return read()
    except Exception as error:  # Ultralytics reports faults of the data as all kinds of error.
        cause = f" {error.__cause__}" if error.__cause__ else ""
        raise ConfigError(f"{what}: {' '.join(f'{error}{cause}'.split())}") from error
