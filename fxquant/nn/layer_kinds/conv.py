"""Convolutions. The weight is [output channels, input channels / groups, *kernel]."""

from typing import ClassVar

from torch import Tensor, nn

from fxquant.kinds import Kind
from fxquant.nn.layer_kinds.base import LayerKind


class Conv(LayerKind):
    classes: ClassVar[tuple[type[nn.Module], ...]] = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
    op_kind = Kind.CONV
    layer: nn.modules.conv._ConvNd

    def run(self, x: Tensor, weight: Tensor, bias: Tensor | None, output_size: list[int] | None) -> Tensor:
        return self.layer._conv_forward(x, weight, bias)

    @property
    def weight_shape(self) -> tuple[int, ...]:
        return self.output_channels, self.input_channels // self.groups, *self.layer.kernel_size

    @property
    def input_channels(self) -> int:
        return self.layer.in_channels

    @property
    def output_channels(self) -> int:
        return self.layer.out_channels

    @property
    def groups(self) -> int:
        return self.layer.groups

    @property
    def spatial_dims(self) -> int:
        return len(self.layer.kernel_size)
