"""Cross-layer equalization (Nagel et al., "Data-Free Quantization", 2019).

A channel that is written by weights up to r1 and read by weights up to r2 is multiplied by sqrt(r2 / r1), which
makes both ranges equal. It needs no data, and matters where all channels of a weight share one scale.
"""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn

from fxquant.custom_quantizer import get_plan
from fxquant.custom_quantizer.preparation import preparation_of
from fxquant.graph.passes.equalization_groups import EqualizationGroup, equalization_groups
from fxquant.graph.sync.install import regions_of
from fxquant.ptq.core.steps import Candidate, Context, Rejected
from fxquant.utils.modules import unwrap

_LARGEST_FACTOR = 16  # A nearly dead channel would otherwise have its bias blown up.


@torch.no_grad()
def equalize(model: nn.Module, rounds: int = 4) -> int:
    """Equalize the weights of a prepared model in place, before calibrating. Return how many groups of layers changed.

    Parameters and the float result stay the same: the quantizers keep the factors.
    It goes through ReLU, pooling, residual sums and gates, but not through ReLU6.
    """
    preparation_of(model)  # Raises unless the model is prepared.
    groups = _groups_between_weights(unwrap(model))
    totals = [torch.ones(()) for _ in groups]
    for _ in range(rounds):
        for index, group in enumerate(groups):
            written, read = _weight_ranges(group)
            wanted = (read / written).sqrt().masked_fill((written < 1e-8) | (read < 1e-8), 1) * totals[index]
            total = wanted.clamp(1 / _LARGEST_FACTOR, _LARGEST_FACTOR)
            group.rescale(total / totals[index])
            totals[index] = total
    return len(groups)


def equalization_step(model: nn.Module, context: Context) -> Iterator[Candidate]:
    """Propose to equalize and calibrate again, if any weights are quantized per tensor."""

    def apply() -> None:
        equalize(model)
        if not context.is_exact_in_float(model):
            raise Rejected
        context.sample.calibrate(model, context.progress)

    per_tensor = any(op.weight and not op.weight.scheme.per_channel for op in get_plan(model).ops)
    if per_tensor and _groups_between_weights(model):
        yield Candidate("equalization", apply)


def _groups_between_weights(model: nn.Module) -> list[EqualizationGroup]:
    """Return the equalization groups whose factor can enter through weights alone."""
    return [group for group in equalization_groups(list(regions_of(model))) if not group.heads]


def _weight_ranges(group: EqualizationGroup) -> tuple[Tensor, Tensor]:
    """Return for each channel the largest weight that writes it, with BN folded, and the largest that reads it."""

    def largest(weight: Tensor, by_channel: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
        channel = by_channel(torch.arange(group.width, device=weight.device), weight).expand_as(weight).reshape(-1)
        return weight.new_zeros(group.width).scatter_reduce(0, channel, weight.abs().reshape(-1), "amax").float()

    written, read = [], []
    for layer in group.writers:
        weight = layer.weight * layer.by_output_channel(layer.affine(layer.weight, None, None)[0], layer.weight)
        written.append(largest(weight, layer.by_output_channel))
    for layer, source in group.readers.items():
        read.append(largest(layer.rescaled(layer.weight, source), layer.by_input_channel))
    return torch.stack(written).amax(0), torch.stack(read).amax(0)
