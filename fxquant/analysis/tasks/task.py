"""What a model's outputs mean, and what its classes are called."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

Size = tuple[int, int]  # Height and width.
Result = Mapping[str, Tensor] | Tensor
Decode = Callable[[Any, Size], Iterable[Result]]
Names = Mapping[int, str] | Sequence[str]


@dataclass(frozen=True)
class Task:
    """A way to read outputs. ``decode(outputs, size)`` gives a result for each image of a batch.

    A result is a dict of "boxes" (x1, y1, x2, y2 in the input's pixels), "scores", "labels" and perhaps "masks", or
    else an integer map of each pixel's class.
    """

    name: str
    decode: Decode
    confidence: float = 0.25  # From this score on, a box of the float model counts as true.
    classes: int | None = None
    relative: bool = False  # Whether boxes are fractions of the image's sides, without what ``pixel_mask`` hides.
    ranked: bool = False  # Whether the first output's rows are sorted by score, so that two cannot be subtracted.
    recognized: bool = False  # Whether it was found from the model, and not named by the user.


def class_names(model: nn.Module, names: Names | None = None) -> dict[int, str]:
    """Return ``names`` by index, or else those of an Ultralytics or Hugging Face model, but for dummies."""
    if names is not None:
        return {int(n): str(name) for n, name in (names.items() if isinstance(names, Mapping) else enumerate(names))}
    own = getattr(model, "names", None) or getattr(getattr(model, "config", None), "id2label", None)
    if not isinstance(own, Mapping | list | tuple) or (isinstance(own, Mapping) and not all(map(_is_index, own))):
        return {}
    found = class_names(model, own)
    return {} if all(re.fullmatch(rf"(LABEL_|class)?{n}", name) for n, name in found.items()) else found


def _is_index(key: object) -> bool:
    return str(key).isdecimal()
