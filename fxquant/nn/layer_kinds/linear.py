"""Linear layers. The weight is [output channels, input channels]."""

import torch.nn.functional as F
from torch import Tensor, nn

from fxquant.kinds import Kind
from fxquant.nn.layer_kinds.base import LayerKind


class Linear(LayerKind):
    classes = (nn.Linear,)
    op_kind = Kind.LINEAR
    sums_whole_windows = True

    def __init__(self, layer: nn.Linear) -> None:
        self.output_channels, self.input_channels = self.weight_shape = layer.out_features, layer.in_features

    def run(self, x: Tensor, weight: Tensor, bias: Tensor | None, output_size: list[int] | None) -> Tensor:
        return F.linear(x, weight, bias)
