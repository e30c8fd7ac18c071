"""Linear layers. The weight is [output channels, input channels]."""

import torch.nn.functional as F
from torch import Tensor, nn

from fxquant.kinds import Kind
from fxquant.nn.layer_kinds.base import LayerKind


class Linear(LayerKind):
    classes = (nn.Linear,)
    op_kind = Kind.LINEAR
    layer: nn.Linear

    def run(self, x: Tensor, weight: Tensor, bias: Tensor | None, output_size: list[int] | None) -> Tensor:
        return F.linear(x, weight, bias)

    @property
    def weight_shape(self) -> tuple[int, ...]:
        return self.output_channels, self.input_channels

    @property
    def input_channels(self) -> int:
        return self.layer.in_features

    @property
    def output_channels(self) -> int:
        return self.layer.out_features
