import pytest
import torch
from torch import nn

from fxquant.nn.layer_kinds import LAYER_KINDS, layer_kind

LAYERS = [nn.Conv1d(4, 6, 3, groups=2), nn.Conv3d(4, 6, 2), nn.ConvTranspose2d(4, 6, 3, 2, groups=2), nn.Linear(4, 6)]


@pytest.mark.parametrize("layer", LAYERS, ids=lambda layer: type(layer).__name__)
def test_a_kind_describes_its_layer(layer):
    kind = layer_kind(layer)
    x = torch.randn(2, kind.input_channels, *[5] * kind.spatial_dims)
    y = kind.run(x, layer.weight, layer.bias, None)
    assert torch.equal(y, layer(x)) and y.shape[kind.channel_axis] == kind.output_channels
    assert kind.weight_shape == layer.weight.shape
    assert kind.weight_shape[kind.weight_axis] in (kind.output_channels, kind.output_channels // kind.groups)


def test_every_kind_has_a_case():
    assert {type(layer_kind(layer)) for layer in LAYERS} == set(LAYER_KINDS)
