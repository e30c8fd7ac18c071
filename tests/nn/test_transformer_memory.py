"""What a transformer block computes again in its backward pass, against keeping it."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.helpers import calibrated, snr
from tests.nn.comparing import assert_same_gradients, backward_nodes, saved_bytes, watched

pytestmark = pytest.mark.usefixtures("no_size_limits")
MASK = torch.ones(12, 12, dtype=torch.bool).tril(-1)


class Block(nn.Module):
    def __init__(self, functional=False, **options):
        super().__init__()
        self.functional, self.options = functional, options
        self.norm, self.qkv, self.gelu = nn.LayerNorm(16, 1e-2), nn.Linear(16, 48), nn.GELU("tanh")
        self.up, self.down = nn.Linear(16, 64), nn.Linear(64, 16)
        nn.init.normal_(self.norm.weight)

    def forward(self, x):
        normed = F.layer_norm(x, (16,), self.norm.weight, eps=1e-2) if self.functional else self.norm(x)
        q, k, v = self.qkv(normed).unflatten(-1, (3, 2, 8)).permute(2, 0, 3, 1, 4).unbind()
        x = x + F.scaled_dot_product_attention(q, k, v, **self.options).transpose(1, 2).flatten(2)
        y = self.up(self.norm(x))
        return x + self.down(F.gelu(y, approximate="tanh") if self.functional else self.gelu(y))


@pytest.mark.parametrize("functional", [False, True])
@pytest.mark.parametrize("options", [{}, {"is_causal": True, "scale": 0.5}, {"dropout_p": 0.3}, {"attn_mask": MASK}])
@pytest.mark.parametrize("order", [1, 2])
def test_gradients_equal_those_from_kept_tensors(functional, options, order):
    x = torch.randn(2, 12, 16, requires_grad=True)
    lean = calibrated(Block(functional, **options), batch=x.detach()).train()
    models, outputs = (lean, watched(lean)), []
    for model in models:
        torch.manual_seed(0)
        outputs.append(model(x))
    assert ["Recomputed" in backward_nodes(y) for y in outputs] == ["dropout_p" not in options, False]
    assert snr(*outputs) > 100
    losses = [y.square().sum() for y in outputs]
    if order == 2:
        losses = [torch.autograd.grad(loss, x, create_graph=True)[0].square().sum() for loss in losses]
    assert_same_gradients(losses, models, 50)


@pytest.mark.parametrize("functional", [False, True])
def test_less_is_kept_than_in_float(functional):
    model, x = Block(functional), torch.randn(4, 100, 16, requires_grad=True)
    assert saved_bytes(calibrated(model, batch=x.detach()), x) < 0.8 * saved_bytes(model, x)
