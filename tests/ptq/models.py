"""Small models whose channels differ in range as those of real mobile networks do."""

import torch
import torch.nn.functional as F
from torch import nn

from tests.helpers import cbr, images, lively


def uneven(norm, reader, spread=4.0):
    """Shrink most channels of ``norm`` by a lot, and let ``reader`` make up for it."""
    factor = torch.exp(-spread * torch.rand(norm.num_features))
    norm.weight.data *= factor
    norm.bias.data *= factor
    reader.weight.data /= factor.view(-1, 1, 1, 1) if reader.groups > 1 else factor.view(1, -1, 1, 1)


class Mobile(nn.Module):
    """A residual stream that starts at an activation, a depthwise layer, and squeeze-excite."""

    def __init__(self, activation=nn.SiLU):
        super().__init__()
        self.stem, self.depthwise, self.project = cbr(3, 16, nn.Hardswish), cbr(16, 16, groups=16), nn.Conv2d(16, 16, 1)
        self.expand, self.second = cbr(16, 32, activation), cbr(32, 32, groups=32)
        self.squeeze, self.excite = nn.Conv2d(32, 8, 1), nn.Conv2d(8, 32, 1)
        self.last, self.fc = cbr(32, 32), nn.Linear(32, 10)
        lively(self)
        for first, second in ((self.stem, self.depthwise), (self.expand, self.second)):
            uneven(first[1], second[0])
        uneven(self.depthwise[1], self.project)
        torch.optim.swa_utils.update_bn([images(32)], self)
        self.eval()

    def forward(self, x):
        x = self.stem(x)
        x = self.second(self.expand(x + self.project(self.depthwise(x))))
        x = x * self.excite(F.relu(self.squeeze(x.mean((2, 3), keepdim=True)))).sigmoid()
        return self.fc(F.adaptive_avg_pool2d(self.last(x), 1).flatten(1))


class Transformer(nn.Module):
    """Untraced attention, and a LayerNorm with outlier channels."""

    def __init__(self, outliers=40):
        super().__init__()
        self.patches, self.norm = nn.Conv2d(3, 32, 4, 4), nn.LayerNorm(32)
        self.layer, self.head = nn.TransformerEncoderLayer(32, 2, 64, 0.0, batch_first=True), nn.Linear(32, 10)
        self.norm.weight.data[:2] = outliers
        self.head.weight.data[:, :2] /= outliers
        self.eval()

    def forward(self, x):
        return self.head(self.norm(self.layer(self.patches(x).flatten(2).transpose(1, 2))))


class Functional(nn.Module):
    """Other spellings of a layer, in a forward that cannot be traced."""

    def __init__(self):
        super().__init__()
        self.first, self.shared = nn.Conv2d(3, 8, 4, padding="same", padding_mode="reflect"), nn.Conv2d(8, 8, 1)
        self.kernel, self.matrix = nn.Parameter(torch.randn(8, 4, 2, 3) / 4), nn.Parameter(torch.randn(8, 10))
        self.eval()

    def forward(self, x):
        x = self.first(x if x.shape[-1] > 2 else -x).relu()
        x = F.conv2d(self.shared(self.shared(x)), self.kernel, stride=2, padding=(0, 1), dilation=2, groups=2)
        return {"scores": x.flatten(2).transpose(1, 2) @ self.matrix}


class Detector(nn.Module):
    """One output holds boxes in pixels and scores, which come from branches of their own."""

    def __init__(self):
        super().__init__()
        self.stem, self.locate, self.classify = cbr(3, 16, nn.SiLU), cbr(16, 16, nn.SiLU), cbr(16, 16, nn.SiLU)
        self.boxes, self.scores = nn.Conv2d(16, 4, 1), nn.Conv2d(16, 6, 1)
        lively(self)
        uneven(self.classify[1], self.scores)
        self.scores.weight.data *= 4

    def forward(self, x):
        x = self.stem(x)
        boxes, scores = self.boxes(self.locate(x)).sigmoid(), (self.scores(self.classify(x)) - 3).sigmoid()
        return torch.cat([320 * boxes, scores], 1).flatten(2)


def smooth(count):
    """Images with the correlations that fitted rounding makes use of."""
    return F.interpolate(images(count, 4), size=16, mode="bilinear") + 0.1 * images(count)
