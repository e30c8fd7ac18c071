"""A segmenter's class for each pixel against that of the float model, and both against labels."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field

import torch
from torch import Tensor

from fxquant.analysis.tasks.pictures import Gallery, Picture, map_panels
from fxquant.analysis.tasks.scenes import IGNORED, Scene
from fxquant.analysis.tasks.task import Task
from fxquant.errors import ConfigError


@dataclass
class _Overlap:
    """For each class, how many pixels it has in both of two maps, and in each of them added up."""

    both: Counter[int] = field(default_factory=Counter)
    each: Counter[int] = field(default_factory=Counter)

    def add(self, true: Tensor, found: Tensor) -> None:
        for counts, pixels in ((self.both, true[true == found]), (self.each, true), (self.each, found)):
            counts.update({label: n for label, n in enumerate(pixels.flatten().bincount().tolist()) if n})

    @property
    def mean_iou(self) -> float:
        """In per cent, over the classes that occur in either."""
        return 100 * sum(self.both[c] / (n - self.both[c]) for c, n in self.each.items()) / len(self.each)


class PixelScores:
    """Keeps only counts by class."""

    def __init__(self, task: Task, gallery: Gallery) -> None:
        self._task, self._gallery = task, gallery
        self._overlaps: dict[str, _Overlap] = defaultdict(_Overlap)
        self._labelled, self._values = 0, set[int]()

    def add(self, scene: Scene, exact: Tensor, quantized: Tensor) -> None:
        before, after = (scene.inside(self._checked(each)) for each in (exact, quantized))
        self._overlaps["miou_vs_float"].add(before, after)
        if (labels := scene.pixel_labels) is not None:
            labels, classes = scene.inside(labels), self._task.classes or torch.inf
            counted = (labels >= 0) & ((labels != IGNORED) | ((self._task.classes or 0) > IGNORED))
            if (labels[counted] >= classes).any():
                raise ConfigError(
                    f"The mask of {scene.name!r} has the class {labels[counted].max()}, and the model has {classes} "
                    f"classes. Number them from 0, with {IGNORED} for pixels that do not count."
                )
            self._overlaps["float_miou"].add(labels[counted], before[counted])
            self._overlaps["quantized_miou"].add(labels[counted], after[counted])
            self._labelled, self._values = self._labelled + 1, self._values | set(labels.unique().tolist())
        changed = float((before != after).float().mean())

        def draw() -> Picture:
            panels = map_panels(scene, before, after, self._gallery.names)
            return Picture(scene.name, f"{100 * changed:.2g} % of the pixels changed their class", panels)

        self._gallery.offer(changed, draw)

    def _checked(self, classes: Tensor) -> Tensor:
        if classes.dim() != 2 or classes.is_floating_point() or (classes.long() < 0).any():
            raise ConfigError(
                f"The task {self._task.name!r} gave a {classes.dtype} tensor of the shape {list(classes.shape)} for an "
                "image. It must give class indices [height, width], or a dict of boxes, scores and labels."
            )
        return classes.long().cpu()

    def figures(self) -> dict[str, object]:
        if self._task.classes == 2 and IGNORED in self._values and 1 not in self._values:
            raise ConfigError(f"The masks have no class 1, and pixels of {IGNORED} do not count. Divide them by 255.")
        found: dict[str, object] = {key: each.mean_iou for key, each in self._overlaps.items() if each.each}
        if (same := self._overlaps["miou_vs_float"]).each:
            found["pixel_agreement"] = 200 * same.both.total() / same.each.total()
        return found | ({"labelled_examples": self._labelled} if self._labelled else {})
