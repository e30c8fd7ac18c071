"""The attributes by which a quantizer shows its scheme, most of them under MQBench's names."""

import torch

from fxquant.observer.base import Observer
from fxquant.scheme import QuantizeScheme


class SchemeAttributes:
    """The part of a fake quantizer that only reads its observer's scheme and axis."""

    activation_post_process: Observer

    @property
    def scheme(self) -> QuantizeScheme:
        return self.activation_post_process.scheme

    @property
    def axis(self) -> int | None:
        return self.activation_post_process.axis

    @property
    def quant_min(self) -> int:
        return self.scheme.quant_min

    @property
    def quant_max(self) -> int:
        return self.scheme.quant_max

    @property
    def bitwidth(self) -> int:
        return self.scheme.bit

    @property
    def pot_scale(self) -> bool:
        return self.scheme.pot_scale

    @property
    def ch_axis(self) -> int:
        """The channel axis as MQBench gives it: -1 means per tensor."""
        return -1 if self.axis is None else self.axis

    @property
    def qscheme(self) -> torch.qscheme:
        if self.axis is None:
            return torch.per_tensor_symmetric if self.scheme.symmetry else torch.per_tensor_affine
        return torch.per_channel_symmetric if self.scheme.symmetry else torch.per_channel_affine
