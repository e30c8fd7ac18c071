"""How much the model's output depends on each position of each layer's result.

Most of a detector's feature map is background, where an error changes no score. A fit that weighs all positions alike
spends its freedom there. So each position is weighted by the size of the output's gradient, from one backward pass.
"""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor, nn

from fxquant.ptq.core.error_estimates import Projection
from fxquant.ptq.core.inspection import RunningProduct, intercepting_products, unrounded_activations
from fxquant.ptq.core.recorded_batch import RecordedBatch
from fxquant.utils.progress import with_progress

Importances = dict[str, Tensor]  # By the name of a layer: a weight for each position of its first call, flattened.
_FLOOR = 0.1  # What a position counts for that has no gradient in the sample. The mean is 1 before it is added.
_EVEN = 0.5  # If weighting leaves a layer more than this share of its effective positions, it would change little.


def position_importances(model: nn.Module, batches: Sequence[RecordedBatch], progress: bool) -> list[Importances]:
    """Return the importances for each batch. A layer is left out unless a finite gradient reaches it.

    Return an empty list if the first batch shows that most layers' positions matter about alike, as in a classifier.
    """
    found: list[Importances] = []
    projection, called = Projection(), set[str]()

    def note(name: str, channel_axis: int, gradient: Tensor) -> None:
        # The squared size would rest the fit on a few hundred positions.
        found[-1][name] = gradient.float().square().sum(channel_axis).sqrt_().flatten()

    def track(product: RunningProduct) -> Tensor:
        y, call = product.run(), product.call
        if call.name not in called and (y := projection.track(y)).requires_grad:
            y.register_hook(partial(note, call.name, 1 - call.weight.dim()))
        called.add(call.name)
        return y

    with torch.inference_mode(False), unrounded_activations(model):
        for batch in with_progress(batches, "Weighing positions", progress):
            found.append({})
            called.clear()
            with torch.enable_grad(), intercepting_products(model, track):
                projection.backward(batch.run(model))
            if len(found) == 1 and not _is_concentrated(found[0]):
                return []
    for name in {name for each in found for name in each}:
        mean = torch.cat([each[name] for each in found if name in each]).mean()
        is_usable = bool(mean.isfinite() & (mean > 0))
        for each in found:
            if (weights := each.pop(name, None)) is not None and is_usable:
                each[name] = weights / mean + _FLOOR
    return found


def _is_concentrated(importances: Importances) -> bool:
    """Return whether in most layers a small part of the positions has most of the weight."""
    shares = [float(each.mean().square() / each.square().mean()) for each in importances.values()]
    return 2 * sum(share < _EVEN for share in shares) > len(shares)
