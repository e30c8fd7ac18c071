"""Small detectors and segmenters, and pictures for them."""

import torch
import torch.nn.functional as F
from torch import nn


class Yolo(nn.Module):
    """Gives [batch, 4 + 3, cells] in a tuple, as Ultralytics does. A cell's classes are red, green and blue."""

    def __init__(self):
        super().__init__()
        self.names = {0: "red", 1: "green", 2: "<b>blue</b>"}
        self.conv = nn.Conv2d(3, 3, 1)
        self.conv.weight.data = (24 * torch.eye(3) - 12)[..., None, None]
        self.conv.bias.data.fill_(-9)

    def forward(self, x, *args, **kwargs):
        levels, logits = [], []
        for stride in (8, 16, 32):
            logits.append(y := self.conv(F.avg_pool2d(x, stride)))
            rows, columns = torch.meshgrid(torch.arange(y.shape[2]), torch.arange(y.shape[3]), indexing="ij")
            centres = (torch.stack([columns, rows]) + 0.5) * stride
            boxes = torch.cat([centres, torch.full_like(centres, stride)]).expand(y.shape[0], -1, -1, -1)
            levels.append(torch.cat([boxes, y.sigmoid()], 1).flatten(2))
        return torch.cat(levels, 2), logits


class Segmenter(nn.Module):
    """Gives logits at half the resolution for the classes black, red, green and blue."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 4, 2, 2)
        self.conv.weight.data = torch.cat([torch.zeros(1, 3), torch.eye(3)])[..., None, None].repeat(1, 1, 2, 2)
        self.conv.bias.data = torch.tensor([1.0, -1, -1, -1])

    def forward(self, x):
        return {"out": self.conv(x)}


def squares(count, size=(32, 64)):
    """Return dark pictures that each have one coloured square of 8 pixels, and its box and class."""
    generator = torch.Generator().manual_seed(count)
    images, targets = 0.02 * torch.rand(count, 3, *size, generator=generator), []
    for number, image in enumerate(images):
        top, left = (8 * int(torch.randint(side // 8, (), generator=generator)) for side in size)
        image[number % 3, top : top + 8, left : left + 8] += 0.95
        box = torch.tensor([[left, top, left + 8.0, top + 8]])
        targets.append({"boxes": box, "labels": torch.tensor([number % 3])})
    return images, targets


def class_maps(images):
    return torch.where(images.amax(1) > 0.5, images.argmax(1) + 1, 0)
