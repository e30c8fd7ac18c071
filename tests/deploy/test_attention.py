"""Attention that stays in float is exported whatever its rank."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.helpers import assert_deploys, calibrated


class Attention(nn.Module):
    def __init__(self, masked):
        super().__init__()
        self.project, self.head = nn.Linear(8, 24), nn.Linear(8, 4)
        self.register_buffer("mask", torch.randn(5, 5) if masked else None)

    def forward(self, x):
        y = F.scaled_dot_product_attention(*self.project(x).chunk(3, -1), self.mask, is_causal=self.mask is None)
        return self.head(y)


@pytest.mark.parametrize(("leading", "masked"), [((2,), True), ((2, 3, 4), True), ((2, 3, 4), False)])
def test_any_rank_with_a_dynamic_batch(leading, masked, tmp_path):
    x = torch.randn(*leading, 5, 8)
    prepared = calibrated(Attention(masked), "tensorrt", {"extra_quantizer_dict": {"exclude_attention": True}}, x)
    assert assert_deploys(prepared, tmp_path, x, dynamic_axes={"x": [0]}).verification.sizes["batch"]
