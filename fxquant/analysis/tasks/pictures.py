"""The images that changed most, as small JPEGs with masks painted in, and the boxes that the page draws over them."""

import base64
import colorsys
import io
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from faster_coco_eval import mask as run_lengths
from PIL import Image
from torch import Tensor

from fxquant.analysis.tasks.detections import Detections
from fxquant.analysis.tasks.scenes import Scene

_PICTURES, _SIDE, _MOST_BOXES, _LEGEND = 6, 512, 40, 6
_CHANGED = (255, 32, 32)


class Box(NamedTuple):
    place: tuple[float, ...]  # Left, top, width and height, in per cent of the picture.
    text: str
    kind: str  # "lost", "new", empty, or "float" for an outline under the quantized model's boxes.


class Panel(NamedTuple):
    title: str
    url: str
    boxes: Sequence[Box] = ()
    legend: Sequence[tuple[str, str]] = ()  # Colours and names.


class Picture(NamedTuple):
    name: str
    caption: str
    panels: Sequence[Panel]


class Gallery:
    """Keeps the few pictures with the largest change, and draws no others."""

    def __init__(self, names: Mapping[int, str]) -> None:
        self.names = names
        self._kept: list[tuple[float, Picture]] = []

    def offer(self, change: float, draw: Callable[[], Picture]) -> None:
        if change > (self._kept[-1][0] if len(self._kept) == _PICTURES else 0):
            self._kept = sorted([*self._kept, (change, draw())], key=lambda entry: -entry[0])[:_PICTURES]

    @property
    def pictures(self) -> list[Picture]:
        return [picture for _, picture in self._kept]


def box_panel(title: str, groups: Sequence[tuple[Detections, str]], scene: Scene, names: Mapping[int, str]) -> Panel:
    """Return the image with groups of boxes, each of one kind. Of a crowded group, the surest are drawn."""
    pixels, boxes = _photo(scene), []
    origin, sides = scene.window[:2].numpy(), (scene.window[2:] - scene.window[:2]).numpy()
    for found, kind in groups:
        for row in reversed(range(min(len(found), _MOST_BOXES))):
            start, end = 100 * (found.boxes[row].reshape(2, 2) - origin) / sides
            label = int(found.classes[row])
            text = f"{names.get(label, f'class {label}')} {found.scores[row]:.2f}"
            boxes.append(Box(tuple(round(float(x), 2) for x in (*start, *(end - start))), text, kind))
            if found.masks is not None:
                mask = scene.inside(torch.from_numpy(run_lengths.decode(found.masks[row]))).bool().numpy()
                pixels[mask] = (pixels[mask] + _colour(label)) / 2
    hidden = sum(len(found) for found, _ in groups) - len(boxes)
    return Panel(title + f", without {hidden} more boxes" * bool(hidden), _url(pixels), boxes)


def map_panels(scene: Scene, before: Tensor, after: Tensor, names: Mapping[int, str]) -> list[Panel]:
    """Return the image with each of two maps of classes, and with the pixels in which they differ."""
    pixels, panels = _photo(scene), []
    grey = pixels.mean(2, keepdims=True)
    for title, classes in (("Float", before), ("Quantized", after)):
        labels, indices, counts = classes.unique(return_inverse=True, return_counts=True)
        colours = np.array([_colour(label) for label in labels.tolist()])
        largest = labels[counts.argsort(descending=True)[:_LEGEND]].tolist()
        legend = [("#" + bytes(_colour(label)).hex(), names.get(label, f"class {label}")) for label in largest]
        panels.append(Panel(title, _url(0.45 * grey + 0.55 * colours[indices.numpy()]), legend=legend))
    return [*panels, Panel("Changed", _url(np.where((before != after).numpy()[..., None], _CHANGED, 0.7 * pixels)))]


def _colour(label: int) -> tuple[int, ...]:
    """Return a class's colour. Steps of the golden ratio keep the hues of near classes apart."""
    return tuple(round(255 * x) for x in colorsys.hsv_to_rgb((0.6 + 0.618034 * label) % 1, 0.8, 1 - label % 3 / 6))


def _photo(scene: Scene) -> np.ndarray:
    """Return the window as RGB in 0..255. A normalized input is stretched to that, channel by channel."""
    channels = scene.image if len(scene.image) >= 3 else scene.image[:1].expand(3, -1, -1)
    x = torch.stack([scene.inside(each) for each in channels[:3].float().cpu()], 2).nan_to_num(0, 0, 0)
    low, high = x.amin((0, 1)), x.amax((0, 1))
    if low.min() < 0 or high.max() > 1:
        x = (x - low) / (high - low).clamp(min=1e-12)
    return (255 * x).numpy()


def _url(pixels: np.ndarray) -> str:
    image = Image.fromarray(pixels.round().astype(np.uint8))
    image.thumbnail((_SIDE, _SIDE))
    image.save(data := io.BytesIO(), "JPEG", quality=85)
    return "data:image/jpeg;base64," + base64.b64encode(data.getvalue()).decode()
