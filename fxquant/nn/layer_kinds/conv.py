"""Convolutions. The weight is [output channels, input channels / groups, *kernel]."""

from typing import ClassVar

from torch import Tensor, nn

from fxquant.kinds import Kind
from fxquant.nn.layer_kinds.base import LayerKind


class Conv(LayerKind):
    classes: ClassVar[tuple[type[nn.Module], ...]] = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
    op_kind = Kind.CONV

    def __init__(self, layer: nn.modules.conv._ConvNd) -> None:
        self.layer, self.groups, self.spatial_dims = layer, layer.groups, len(layer.kernel_size)
        self.input_channels, self.output_channels = layer.in_channels, layer.out_channels
        self.weight_shape = layer.out_channels, layer.in_channels // layer.groups, *layer.kernel_size
        self.sums_whole_windows = layer.padding in ("valid", (0,) * self.spatial_dims)

    def run(self, x: Tensor, weight: Tensor, bias: Tensor | None, output_size: list[int] | None) -> Tensor:
        return self.layer._conv_forward(x, weight, bias)
