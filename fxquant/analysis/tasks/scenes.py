"""The images of a batch, each with what the batch says of it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fxquant.analysis.tasks.task import Size
from fxquant.errors import ConfigError
from fxquant.utils.batches import arguments, targets_of
from fxquant.utils.modules import unwrap
from fxquant.utils.trees import float_tensors, named_tensors

IGNORED = 255  # The label of a pixel that does not count. Negative ones do not either.


@dataclass(frozen=True)
class Scene:
    """One input of the shape [channels, height, width], and its target as docs/report.md describes it."""

    image: Tensor
    name: str
    extent: Size  # Without the padding that a ``pixel_mask`` marks.
    target: Mapping[str, Any] = field(default_factory=dict)

    @property
    def size(self) -> Size:
        return self.image.shape[1], self.image.shape[2]

    @property
    def window(self) -> Tensor:
        """The corners of the part of the input that shows the image."""
        height, width = self.extent
        return torch.as_tensor(self.target.get("window", (0, 0, width, height))).float().cpu()

    @property
    def pixel_labels(self) -> Tensor | None:
        labels = self.target.get("pixel_labels")
        return None if labels is None else torch.as_tensor(labels).long().cpu()

    def inside(self, pixels: Tensor) -> Tensor:
        """Return the window's part of a map [height, width] that covers the input at any resolution."""
        if pixels.shape != self.size:
            pixels = F.interpolate(pixels[None, None].float(), self.size, mode="nearest-exact")[0, 0].to(pixels.dtype)
        left, top, right, bottom = self.window.round().clamp(min=0).long().tolist()
        return pixels[top:bottom, left:right]


def scenes_of(model: nn.Module, batch: object, first: int = 0) -> list[Scene]:
    """Return the scenes of a batch, numbered from ``first``. There are none unless the first input holds images."""
    args, kwargs = arguments(unwrap(model).forward, batch)
    inputs = [torch.as_tensor(args[0]), *args[1:]] if args and hasattr(args[0], "__array__") else args
    tensors = float_tensors((inputs, kwargs)) or list(named_tensors((inputs, kwargs)).values())
    if tensors and tensors[0].dim() == 4:
        images = list(tensors[0])
    else:
        given = next(iter([*args, *kwargs.values()]), None)
        is_list = isinstance(given, list | tuple) and all(isinstance(x, Tensor) and x.dim() == 3 for x in given)
        images = list(given) if is_list else []  # type: ignore[arg-type]
    # A second input may look like a mask of labels.
    targets = targets_of(batch) if images and not any(each is batch[-1] for each in args[1:]) else None  # type: ignore[index]
    if targets is not None and len(targets) != len(images):
        raise ConfigError(f"A batch has {len(images)} images and {len(targets)} targets. Give one for each image.")
    scenes, masks = [], kwargs.get("pixel_mask")
    for number, (image, target) in enumerate(zip(images, targets or [{}] * len(images), strict=True)):
        image = image.permute(2, 0, 1) if image.shape[2] in (1, 3) and image.shape[0] > 4 else image
        extent = image.shape[1], image.shape[2]
        if isinstance(masks, Tensor) and masks.shape[1:] == extent:
            extent = int(masks[number].any(1).sum()), int(masks[number].any(0).sum())
        scenes.append(Scene(image.detach(), str(target.get("name", f"Image {first + number}")), extent, target))
    return scenes
