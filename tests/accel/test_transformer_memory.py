"""What a transformer block computes again in its backward pass, against keeping it."""

import pytest
import torch

from tests.accel.comparing import Block, assert_same_gradients, backward_nodes, hooked, saved_bytes
from tests.helpers import calibrated, snr

pytestmark = pytest.mark.usefixtures("no_size_limits")
MASK = torch.ones(12, 12, dtype=torch.bool).tril(-1)


@pytest.mark.parametrize("functional", [False, True])
@pytest.mark.parametrize("options", [{}, {"is_causal": True, "scale": 0.5}, {"dropout_p": 0.3}, {"attn_mask": MASK}])
@pytest.mark.parametrize("order", [1, 2])
def test_gradients_equal_those_from_kept_tensors(functional, options, order):
    x = torch.randn(2, 12, 16, requires_grad=True)
    fast = calibrated(Block(functional, **options), batch=x.detach()).train()
    models, outputs = (fast, hooked(fast)), []
    for model in models:
        torch.manual_seed(0)
        outputs.append(model(x))
    assert ["_AttentionBackward" in backward_nodes(y) for y in outputs] == [True, False]
    assert snr(*outputs) > 100
    losses = [y.square().sum() for y in outputs]
    if order == 2:
        losses = [torch.autograd.grad(loss, x, create_graph=True)[0].square().sum() for loss in losses]
    assert_same_gradients(losses, models, 50)


@pytest.mark.parametrize("functional", [False, True])
def test_less_is_kept_than_in_float(functional):
    model, x = Block(functional), torch.randn(4, 100, 16, requires_grad=True)
    assert saved_bytes(calibrated(model, batch=x.detach()), x) < 0.8 * saved_bytes(model, x)
