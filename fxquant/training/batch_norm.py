"""Freezes, merges and re-estimates the batch norms of a prepared model, in place."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fxquant.custom_quantizer.preparation import preparation_of
from fxquant.errors import CalibrationError
from fxquant.graph.ops import module_op
from fxquant.kinds import Kind
from fxquant.nn import QuantizedLayer
from fxquant.nn.batch_norm import freeze, has_statistics
from fxquant.nn.ranges import gather
from fxquant.ptq.calibration import Forward, as_batches
from fxquant.utils.batches import run_batch
from fxquant.utils.modules import evaluating, unwrap, user_class
from fxquant.utils.optimizers import checking_optimizers
from fxquant.utils.progress import with_progress


def batch_norms(model: nn.Module) -> list[Any]:
    """Return the batch norms that keep running statistics, of whichever class the op table knows as one."""
    return [m for m in model.modules() if (op := module_op(m)) and op.kind is Kind.BATCH_NORM and has_statistics(m)]


def freeze_bn(model: nn.Module) -> None:
    """Have every BN use its running statistics from now on, in training too. Its weight and bias go on training."""
    replace(preparation_of(model), freeze_bn=True).attach_to(unwrap(model))
    for norm in batch_norms(model):
        freeze(norm)


def convert_merge_bn(model: nn.Module, **_: object) -> None:
    """Write each fused BN into its layer's weight and bias, and drop it. The model computes what it did in eval mode.

    A layer whose weight is tied or computed, or that untraced code can call, keeps its BN; export folds that anyway.
    Parameters come and go, so make the optimizer afterwards.
    """
    replace(preparation_of(model), merged_bn=True).attach_to(unwrap(model))
    names = Counter(id(parameter) for _, parameter in model.named_parameters(remove_duplicate=False))
    with checking_optimizers(model, "convert_merge_bn"):
        for layer in list(model.modules()):
            if isinstance(layer, QuantizedLayer) and layer.bn is not None and layer.sites is None:
                private = all(names[id(each)] == 1 for each in (*layer.parameters(), *layer.bn.parameters()))
                if private and "weight" in layer._parameters:
                    layer.merge_bn()


class _Estimating(nn.Module):
    """A BN that averages the statistics of all batches, each by its size."""

    seen: int

    def forward(self: Any, input: Tensor) -> Tensor:
        if not input.numel():
            return input
        if not self.seen:  # Even with no weight in the average, a NaN would stay.
            self.running_mean.zero_()
            self.running_var.zero_()
        self.seen += len(input)
        share = len(input) / self.seen
        return F.batch_norm(input, self.running_mean, self.running_var, self.weight, self.bias, True, share, self.eps)


def _estimating_class(original: type) -> type:
    """Return an ``_Estimating`` class that passes for ``original``, so that no graph takes the model for changed."""
    return type(original.__name__, (_Estimating,), {"float_class": original})


def reestimate_bn(
    model: nn.Module, batches: Iterable[Any], forward: Forward | None = None, *, progress: bool = True
) -> None:
    """Measure the BN statistics afresh, with the final quantized weights (Nagel et al., 2022).

    Weights that flip between two codes leave the running averages wrong at the end of training. The old
    statistics are dropped, so give it the training data in batches of the training size, and only if BN has trained
    on batch statistics. A few small batches of other data ruin a pretrained model.

    Under torch.distributed all ranks must call this. Each counts by the examples that it has, which may be none.
    """
    model = unwrap(model)
    earlier = {norm: (type(norm), norm.running_mean.clone(), norm.running_var.clone()) for norm in batch_norms(model)}
    with evaluating(model):
        try:
            for norm in earlier:
                norm.__class__, norm.seen, norm.training = _estimating_class(user_class(norm)), 0, True
            count = 0
            try:
                for batch in with_progress(as_batches(batches), "Estimating BN statistics", progress):
                    (forward or run_batch)(model, batch)
                    count += 1
            except Exception:
                gather(None)  # The other ranks are waiting for this one.
                raise
            _average_over_ranks(list(earlier), count)
        except BaseException:
            for norm, (_, mean, variance) in earlier.items():
                norm.running_mean.copy_(mean)
                norm.running_var.copy_(variance)
            raise
        finally:
            for norm, (cls, *_) in earlier.items():
                norm.__class__ = cls
                vars(norm).pop("seen", None)


def _average_over_ranks(norms: list[Any], batches: int) -> None:
    """Give each BN the average over all ranks, or raise on all ranks. A BN that no data reached is left alone."""
    mine = [(norm.seen, torch.stack([norm.running_mean, norm.running_var]).cpu().double()) for norm in norms]
    ranks = gather((batches, mine))
    if None in ranks:
        raise CalibrationError(f"The data failed on rank {ranks.index(None)}. The statistics are as they were.")
    unusable = CalibrationError("The data is empty, or gives NaN or infinity. The statistics are as they were.")
    if not any(count for count, _ in ranks):
        raise unusable
    for index, norm in enumerate(norms):
        if parts := [found[index] for _, found in ranks if found[index][0]]:
            total = sum(seen for seen, _ in parts)
            pooled = torch.stack([statistics * (seen / total) for seen, statistics in parts]).sum(0)
            if not pooled.isfinite().all():
                raise unusable
            norm.running_mean.copy_(pooled[0])
            norm.running_var.copy_(pooled[1])
