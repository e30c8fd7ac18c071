"""Quantizing only some elements while fitting (Wei et al., "QDrop", 2022)."""

import torch
from torch import Tensor

from fxquant.fake_quantize.learnable import LearnableFakeQuantize
from fxquant.observer.base import Observer, check_option


class QDropFakeQuantize(LearnableFakeQuantize):
    """A learned scale. In training, each element stays quantized with the chance ``prob``; in eval mode all do."""

    def __init__(self, observer: Observer, *, prob: float = 1.0) -> None:
        super().__init__(observer)
        self.prob = check_option("prob", prob, 0, 1)

    def quantize(self, x: Tensor) -> Tensor:
        rounded = super().quantize(x)
        return torch.where(torch.rand_like(x) < self.prob, rounded, x) if self.training and self.prob < 1 else rounded
