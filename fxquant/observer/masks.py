"""Finding the sentinels of a mask (-inf, finfo.min, -1e9, -1e4) among a tensor's values."""

import enum

import torch
from torch import Tensor

from fxquant.utils.lowering import lowerable

SENTINEL = 1e4  # The least magnitude that code writes to mask a position.
_HUGE = 1e8
_SCALED = 500.0  # Attention divides its scores, and so a mask, by up to 20.
MILDEST = 90.0  # No sentinel is smaller in magnitude. Swin adds -100 to its scores.
_GAP = 8  # Sentinels are at least so many times larger than every real value.


class Masks(enum.Enum):
    """What an activation quantizer does about sentinels. A sentinel never sets a range."""

    ABSENT = "absent"  # The graph proves that there are none.
    UNLIKELY = "unlikely"  # A layer computes on the values, so only an unmistakable, finite sentinel counts.
    CLIPPED = "clipped"  # The lowest code masks as well as a sentinel, as it does before a max pool.
    POSSIBLE = "possible"  # The tensor stays in float if the data shows a mask.
    KEPT = "kept"  # The tensor stays in float, since no code is low enough, as before a softmax.


@lowerable
def find_sentinels(x: Tensor, masks: Masks) -> Tensor | None:
    """Return where ``x`` holds sentinels, or None if it is known to hold none. It never waits for a device.

    Sentinels are negative values that a wide gap parts from all others. Large values with no such gap are data.
    Positive ones, which mask a minimum, count only where finding them leaves the tensor in float.
    """
    if masks is Masks.ABSENT or not x.numel():
        return None
    x = x.float()
    if masks is Masks.UNLIKELY:
        return _beyond_gap(x, ((x <= -_HUGE) & (x > -torch.inf)) | (x == -SENTINEL))
    found = x == -torch.inf
    for threshold in (_HUGE, SENTINEL / 2, _SCALED, MILDEST):
        found |= _beyond_gap(x, x <= -threshold)
    if masks is Masks.POSSIBLE:
        for threshold in (_HUGE, SENTINEL / 2):
            found |= _beyond_gap(-x, (x >= threshold) & (x < torch.inf))
    return found


def _beyond_gap(x: Tensor, suspects: Tensor) -> Tensor:
    """Return ``suspects`` if they all lie far below every other value of ``x``, and else nowhere."""
    largest_other = x.masked_fill(suspects, 0).abs_().amax()
    return suspects & (torch.where(suspects, x, -torch.inf).amax() <= -_GAP * largest_other)
