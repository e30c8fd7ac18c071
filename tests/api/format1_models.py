"""The architectures of the files in fixtures/. They must never change: format 1 counts the calls in their source."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint


@torch.fx.wrap
def gram(x):
    return x @ x.mT if len(x) else x


class Stem(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.bn = nn.Conv1d(4, 4, 1), nn.BatchNorm1d(4)

    def forward(self, x):
        return gram(F.relu(self.bn(self.conv(x))))


class Mixer(nn.Module):
    def __init__(self):
        super().__init__()
        self.matrix = nn.Parameter(torch.randn(4, 4))

    def forward(self, x):
        return x

    def mix(self, x):
        return x @ self.matrix


class Everything(nn.Module):
    """Each way in which untraced code can reach a product."""

    def __init__(self):
        super().__init__()
        self.stem, self.twice, self.branched = Stem(), nn.Linear(4, 4), nn.Linear(4, 4)
        self.attention, self.mixer = nn.MultiheadAttention(4, 2, batch_first=True), Mixer()
        self.weight = nn.Parameter(torch.randn(4, 4))

    def project(self, x):
        return F.linear(x, self.weight)

    def recomputed(self, x):
        return x @ x.tanh()

    def forward(self, x, large=False):
        x = self.twice(self.twice(self.stem(x)) * 10)
        if large:  # noqa: SIM108 (the source must not change)
            x = self.branched(x * 100) / 100
        else:
            x = self.branched(x)
        for _ in range(2):
            x = x @ x.softmax(-1)
        x = self.project(x) + self.project(x * 20) / 20
        x = self.attention(x, x, x)[0]
        return checkpoint(self.recomputed, self.mixer.mix(x), use_reentrant=False)


class Shifted(nn.Module):
    """On Python 3.14, the release of format 1 traced past this test for None."""

    def __init__(self):
        super().__init__()
        self.conv, self.bn, self.head = nn.Conv1d(4, 4, 1), nn.BatchNorm1d(4), nn.Conv1d(4, 2, 1)

    def forward(self, x, shift):
        x = F.relu(self.bn(self.conv(x)))
        return self.head(x if shift is None else x + shift)
