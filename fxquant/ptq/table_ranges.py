"""The ranges of the tensors that only a calibration table rounds.

Most lie inside a fused kernel. Those that a pool or a gate reads do not, and their channels can differ as much as any.
They get a gain, which only the float model for the table applies, and undoes at once.
"""

import functools
from contextlib import ExitStack

import torch
from torch import Tensor, nn

from fxquant.graph.traced import regions_of
from fxquant.kinds import Kind
from fxquant.nn.interception import overriding
from fxquant.observer import RangeObserver
from fxquant.ptq.channels import Layouts
from fxquant.ptq.probes import in_float, intercepting_activations
from fxquant.ptq.sample import Sample
from fxquant.utils.progress import with_progress

# A channel's extreme in the sample is only a guess, so gains go part of the way, and the range leaves room.
_EXPONENT, _LARGEST_GAIN, _HEADROOM = 0.9, 64, 1.1


def update_table_ranges(model: nn.Module, stale: list[RangeObserver], sample: Sample, progress: bool) -> None:
    """Measure the ``stale`` observers again, and those that may want a gain."""
    exposed = {
        observer
        for region in regions_of(model)
        for node in region.graph.nodes
        if isinstance(observer := region.called(node), RangeObserver)
        if any(region.kind(reader) in (Kind.MUL, Kind.AVG_POOL) for reader in region.readers(node))
    }
    peaks: dict[RangeObserver, list[Tensor]] = {observer: [] for observer in (*stale, *exposed)}

    def note(observer: RangeObserver, x: Tensor, done: None = None) -> Tensor:
        if isinstance(x, Tensor) and x.is_floating_point() and x.numel():
            if not peaks[observer] and not layouts.is_feature_map(x.shape):
                exposed.discard(observer)
            axes = [axis for axis in range(x.dim()) if axis != 1 or observer not in exposed]
            peaks[observer].append(torch.maximum(-x.amin(axes, True), x.amax(axes, True)).float())
        return x

    if not peaks:
        return
    with intercepting_activations(model, lambda _, x: x):
        layouts = Layouts(model, sample.chunks[0])
    with in_float(model), ExitStack() as stack:
        for observer in peaks:
            stack.enter_context(overriding(observer, "forward", functools.partial(note, observer)))
        for chunk in with_progress(sample.chunks, "Updating table ranges", progress):
            chunk(model)
    for observer, seen in peaks.items():
        if len({each.shape for each in seen}) == 1:
            peak = torch.stack(seen).amax(0)
            gain = (peak.max() / peak.clamp(min=1e-30)).clamp(1, _LARGEST_GAIN) ** _EXPONENT
            observer.smoothing_scale = gain[0] if gain.numel() > 1 and gain.max() > 2 else None
            observer.max_val.fill_(peak.max() * (1 if observer.smoothing_scale is None else _HEADROOM))
            observer.min_val.copy_(-observer.max_val)
