"""The architecture of fixtures/format2.pt, which names this class. Neither may ever change."""

import torch
from torch import nn


class Pickled(nn.Module):
    """It has a graph with a BN, and a layer and a product in untraced code."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 8, 1))
        self.head, self.matrix = nn.Conv2d(8, 4, 1), nn.Parameter(torch.randn(4, 4))

    def forward(self, x):
        x = self.stem(x if x.dim() == 4 else x[None])
        return self.head(x).mean((2, 3)) @ self.matrix
