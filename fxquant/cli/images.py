"""From an image file to a model's input."""

import re
import warnings
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TypedDict

import numpy as np
import torch
import torch.nn.functional as F
from PIL import ExifTags, Image, ImageOps
from torch import Tensor

from fxquant.cli.options import ImageOptions
from fxquant.errors import CalibrationError, ConfigError

SUFFIXES = {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".tif", ".tiff", ".webp", ".avif", ".pgm", ".ppm"}
_MOST_PIXELS = 120_000_000
_SIZE = re.compile(r"([13]\W*[x,*\xd7]\s*)?[1-9]\d{0,3}(\s*[x,*\xd7]\s*[1-9]\d{0,3})?")
_GREY = 114  # The padding of YOLO's letterbox.


class InputSettings(TypedDict, total=False):
    """The preprocessing that a model states, under timm's keys."""

    input_size: tuple[int, ...]
    mean: Sequence[float]
    std: Sequence[float]
    crop_pct: float
    interpolation: str
    letterbox: bool
    names: Sequence[str]  # Of the classes, where the model itself does not have them.


def open_upright(path: Path) -> tuple[Image.Image, int]:
    """Return the image as a viewer shows it, and the EXIF orientation by which it was turned: 1 if it was not."""
    try:
        with warnings.catch_warnings(), Image.open(path) as image:
            warnings.simplefilter("ignore")
            if image.width * image.height > _MOST_PIXELS:
                raise Image.DecompressionBombError
            orientation = 1
            with suppress(SyntaxError):  # The EXIF block is damaged, so viewers do not turn the image either.
                orientation = image.getexif().get(ExifTags.Base.Orientation, 1)  # Loading a TIFF removes it.
            image.load()
            with suppress(SyntaxError):
                ImageOps.exif_transpose(image, in_place=True)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise CalibrationError(
            f"'{path}' is damaged, is no image, or has over {_MOST_PIXELS // 10**6} megapixels. Remove or replace it."
        ) from error
    return image, orientation if orientation in range(1, 9) else 1


def read_image(path: Path) -> np.ndarray:
    """Return the image upright, as 8-bit RGB of shape [height, width, 3]."""
    image = open_upright(path)[0]
    with warnings.catch_warnings(action="ignore"):
        pixels = np.array(image if image.mode[0] in "IF" else image.convert("RGB"))
    if pixels.ndim == 3:
        return pixels
    if not (image.mode.startswith("I;16") or (image.mode == "I" and image.format == "PPM")):
        raise CalibrationError(f"'{path}' has signed or float pixels. Save the model's inputs in a .npy file instead.")
    return np.dstack([(pixels >> 8).astype(np.uint8)] * 3)  # Pillow's own conversion would clip 16-bit grey to 255.


@dataclass(frozen=True)
class Preprocessing:
    """Resize the short side to the size over ``crop``, cut out the centre, scale to 0..1 and normalize."""

    shape: tuple[int, ...]
    mean: Tensor
    std: Tensor
    crop: float
    interpolation: str
    letterbox: bool
    stretch: bool = False

    @classmethod
    def choose(cls, defaults: InputSettings, options: ImageOptions) -> "Preprocessing":
        """Return the model's own settings, with flags laid over them."""
        shape = tuple(defaults.get("input_size", (3,)))
        if options.size:
            if not _SIZE.fullmatch(options.size.strip().lower()):
                raise ConfigError(f"--size {options.size!r} must be like 224, 480x640 or 1x28x28.")
            sizes = [int(each) for each in re.findall(r"\d+", options.size)]
            shape = (*shape[:1], *sizes, *sizes)[:3] if len(sizes) < 3 else tuple(sizes)
        if len(shape) < 3:
            raise ConfigError("The model does not state its input. Pass --size, and --mean and --std if it needs them.")
        mean = _per_channel("mean", options.mean, defaults.get("mean", [0]), shape[0])
        std = _per_channel("std", options.std, defaults.get("std", [1]), shape[0])
        interpolation = "bicubic" if defaults.get("interpolation") == "bicubic" else "bilinear"
        if options.letterbox and options.stretch:
            raise ConfigError(
                "--letterbox and --stretch exclude each other. Give the one that the model was trained with."
            )
        letterbox = options.letterbox or defaults.get("letterbox", False)
        return cls(shape, mean, std, defaults.get("crop_pct") or 1, interpolation, letterbox, options.stretch)

    def _sizes(self, sides: Sequence[int]) -> tuple[list[int], list[int]]:
        """Return the height and width of the middle part of an image that is resized, before and after."""
        wanted = self.shape[1:]
        if self.stretch:
            return list(sides), list(wanted)
        ratios = wanted[0] / sides[0], wanted[1] / sides[1]
        factor = min(ratios) if self.letterbox else max(ratios) * int(wanted[0] / min(self.crop, 1)) / wanted[0]
        # Of a long strip, only the middle is needed.
        kept = [min(n, round(4 * side / factor) + 2) for n, side in zip(sides, wanted, strict=True)]
        return kept, [max(1, int(n * factor + 1e-6)) for n in kept]

    def corners(self, height: int, width: int) -> np.ndarray:
        """Return where the top left and the bottom right of an image land in the input, as rows of x and y."""
        sides, (kept, sizes) = np.array([height, width]), np.array(self._sizes((height, width)))
        start = _margin(sides, kept) * sizes / kept + _margin(sizes, np.array(self.shape[1:]))
        return np.stack([start, start + sides * sizes / kept])[:, ::-1]

    def __call__(self, image: np.ndarray) -> Tensor:
        pixels, (channels, height, width) = torch.from_numpy(image).permute(2, 0, 1), self.shape
        kept, sizes = self._sizes(pixels.shape[1:])
        pixels = _centre(pixels, kept)
        resized = F.interpolate(pixels[None], sizes, mode=self.interpolation, antialias=True)[0]
        pixels = _centre(resized, [height, width]) / 255
        if channels == 1:
            pixels = (pixels * torch.tensor([0.299, 0.587, 0.114]).view(3, 1, 1)).sum(0, keepdim=True)
        return (pixels - self.mean) / self.std


def _centre(pixels: Tensor, sizes: list[int]) -> Tensor:
    """Crop or pad to ``sizes``."""
    top, left = _margin(np.array(pixels.shape[1:]), np.array(sizes)).tolist()
    rows, columns = (size - n for size, n in zip(sizes, pixels.shape[1:], strict=True))
    return F.pad(pixels, [left, columns - left, top, rows - top], value=_GREY)


def _margin(before: np.ndarray, after: np.ndarray) -> np.ndarray:
    """Return the pixels that centring adds above and to the left. They are negative where it crops."""
    return np.round((after - before) / 2).astype(int)


def _per_channel(name: str, flag: str | None, default: Sequence[float], channels: int) -> Tensor:
    try:
        numbers = default if flag is None else [float(x) for x in flag.strip("[]() ").replace(",", " ").split()]
    except ValueError:
        numbers = []
    values, lowest = torch.tensor(numbers), 1e-9 if name == "std" else -1
    if values.numel() not in (1, channels) or not ((values >= lowest) & (values <= 1)).all():
        raise ConfigError(
            f"--{name} needs one number or {channels}, for pixels in 0..1, like 0.485,0.456,0.406. "
            "Divide values that are meant for 0..255 by 255."
        )
    return values.float().reshape(-1, 1, 1)
