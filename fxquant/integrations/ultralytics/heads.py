"""What a YOLO model returns: to `fxquant.quantize`, which measures it, and in a file, which Ultralytics reads."""

from typing import Any

from torch import Tensor

from fxquant.errors import ConfigError
from fxquant.utils.modules import plain_attributes

_FOR_EXPORT = {"export": True, "format": "onnx", "shape": None}  # Without a shape, the head makes its anchors anew.


def select_head(model: Any, end2end: bool) -> None:
    """Choose the one-to-one head, which needs no NMS, or else the usual one if the model still has it."""
    if end2end and getattr(model.model[-1], "one2one_cv2", None) is None:
        raise ConfigError("This model has no end-to-end head, as YOLO26 has. Leave end2end out.")
    if end2end or getattr(model.model[-1], "cv2", None) is not None:
        model.end2end = end2end


def set_for_export(model: Any) -> None:
    """Make the model return only what an exported file does."""
    vars(model.model[-1]).update(_FOR_EXPORT)


def set_for_measuring(model: Any) -> None:
    """Make the model return a prediction for every anchor, and nothing that only training needs.

    An end-to-end head sorts its boxes by score, so that two models' outputs could not be compared row by row.
    """
    vars(model.model[-1]).update(_FOR_EXPORT, postprocess=_unsorted)


def set_like(model: Any, other: Any) -> None:
    """Undo `set_for_measuring`, and make the model return what ``other`` does."""
    state, wanted = vars(model.model[-1]), plain_attributes(other.model[-1])
    for name in (*_FOR_EXPORT, "postprocess"):
        state.pop(name, None)
    state.update({name: wanted[name] for name in ("export", "format") if name in wanted})


def _unsorted(predictions: Tensor) -> Tensor:
    return predictions.transpose(1, 2)
