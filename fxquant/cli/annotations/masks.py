"""A segmenter's labels: a PNG file for each image, whose pixels are class indices."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from fxquant.analysis.tasks.scenes import IGNORED
from fxquant.cli.annotations.frame import Frame
from fxquant.cli.images import open_upright
from fxquant.errors import ConfigError


class MaskLabels:
    """Has a file for each image, or None. For two classes, white is the second unless some mask has a 1."""

    def __init__(self, files: Sequence[Path | None], classes: int | None) -> None:
        self._files, self._classes = files, classes
        self._white_counts = classes == 2 and not any((_read(file) == 1).any() for file in files if file)

    def target(self, index: int, frame: Frame) -> dict[str, object]:
        if (file := self._files[index]) is None:
            return {}
        values = _read(file)
        values = np.where(values == IGNORED, 1, values) if self._white_counts else values
        if self._classes and (wrong := values[(values >= self._classes) & (values != IGNORED)]).size:
            raise ConfigError(
                f"'{file}' has the value {wrong.max()}, and the model has {self._classes} classes. Save each pixel's "
                f"class index from 0, or {IGNORED} where it does not count, with no smoothing."
            )
        frame = frame.labelled_at(values.shape[1], values.shape[0], f"'{file}'")
        return {"pixel_labels": torch.from_numpy(frame.pixels(values, -1))}


def _read(file: Path) -> np.ndarray:
    """Return the grey levels, or the indices of an image with a palette."""
    image = open_upright(file)[0]
    values = np.array(image).astype(np.int32)
    if values.ndim == 2:
        return values
    if image.mode.startswith("RGB") and (values[..., :3] != values[..., :1]).any():
        raise ConfigError(f"'{file}' has colours, which name no class. Save class indices, in grey or with a palette.")
    return values[..., 0]
