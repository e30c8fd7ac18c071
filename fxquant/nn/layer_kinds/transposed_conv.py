"""Transposed convolutions. The weight is [input channels, output channels / groups, *kernel]."""

import torch.nn.functional as F
from torch import Tensor, nn

from fxquant.kinds import Kind
from fxquant.nn.layer_kinds.conv import Conv

_FUNCTIONS = {1: F.conv_transpose1d, 2: F.conv_transpose2d, 3: F.conv_transpose3d}


class TransposedConv(Conv):
    classes = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
    op_kind = Kind.DECONV
    weight_axis = 1
    layer: nn.modules.conv._ConvTransposeNd

    def __init__(self, layer: nn.modules.conv._ConvTransposeNd) -> None:
        super().__init__(layer)
        self.weight_shape = layer.in_channels, layer.out_channels // layer.groups, *layer.kernel_size

    def run(self, x: Tensor, weight: Tensor, bias: Tensor | None, output_size: list[int] | None) -> Tensor:
        layer, dims = self.layer, self.spatial_dims
        assert not isinstance(layer.padding, str)
        stride, padding, dilation = list(layer.stride), list(layer.padding), list(layer.dilation)
        extra = layer._output_padding(x, output_size, stride, padding, list(layer.kernel_size), dims, dilation)
        return _FUNCTIONS[dims](x, weight, bias, stride, padding, extra, self.groups, dilation)
