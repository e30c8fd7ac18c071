"""Ranges and smoothing scales for the tensors that only a calibration table rounds.

Most of these lie inside a fused kernel, and are never stored. Those that a pool or a gate reads are stored, and their
channels can differ as much as any. They get a smoothing scale, which the float model for the table applies and undoes.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager

import torch
from torch import Tensor, nn

from fxquant.graph.passes.equalization_groups import EqualizationGroup
from fxquant.graph.sync.install import regions_of
from fxquant.kinds import Kind
from fxquant.nn.interception import intercept
from fxquant.observer import RangeObserver
from fxquant.ptq.core.inspection import Survey

# A channel's extreme in the sample is only a guess, so smoothing goes part of the way, and the range leaves room.
_EXPONENT, _LARGEST_SCALE, _HEADROOM = 0.9, 64, 1.1


class TableRanges:
    """Measures the peaks of the tensors that are stored, and of those that smoothing one of ``groups`` would change."""

    def __init__(self, model: nn.Module, groups: Sequence[EqualizationGroup], survey: Survey) -> None:
        self._model, self._survey = model, survey
        self._grouped = {observer for group in groups for observer in group.observers}
        self._stored = {
            observer
            for region in regions_of(model)
            for node in region.graph.nodes
            if isinstance(observer := region.called(node), RangeObserver)
            if any(region.kind(reader) in (Kind.MUL, Kind.AVG_POOL) for reader in region.readers(node))
        }
        self._smoothed: set[RangeObserver] = set()  # The stored tensors that have their channels on axis 1.
        self._peaks: dict[RangeObserver, list[Tensor]] = defaultdict(list)

    def measuring(self) -> AbstractContextManager[None]:
        """Return a context in which the passes of the model, which must run in float, are measured."""
        return intercept(self._model, range_only=self._measure)

    def _measure(self, name: str, observer: RangeObserver, own: Callable[..., object], x: object) -> object:
        wanted = observer in self._stored or observer in self._grouped
        if wanted and isinstance(x, Tensor) and x.is_floating_point() and x.numel():
            if observer not in self._peaks and observer in self._stored and self._survey.is_feature_map(x.shape):
                self._smoothed.add(observer)
            by_channel = observer in self._smoothed or observer in self._grouped
            axes = [axis for axis in range(x.dim()) if axis != 1 or not by_channel]
            self._peaks[observer].append(torch.maximum(-x.amin(axes, True), x.amax(axes, True)).float())
        return x

    def update(self, factors: Mapping[RangeObserver, Tensor]) -> None:
        """Set the ranges of the stored tensors, and of those whose channels have been multiplied by ``factors``."""
        for observer, seen in self._peaks.items():
            if (observer in self._stored or observer in factors) and len({each.shape for each in seen}) == 1:
                peak = torch.stack(seen).amax(0)
                if observer in factors:
                    peak = peak * factors[observer].reshape(-1, *[1] * (peak.dim() - 2))
                scale = (peak.max() / peak.clamp(min=1e-30)).clamp(1, _LARGEST_SCALE) ** _EXPONENT
                pays = observer in self._smoothed and scale.max() > 2
                observer.smoothing_scale = scale[0] if pays else None
                observer.max_val.fill_(peak.max() * (_HEADROOM if pays else 1))
                observer.min_val.copy_(-observer.max_val)
