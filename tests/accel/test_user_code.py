"""What a training script may do around the fused steps and the recomputation."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

from fxquant.accel.recomputation import recomputable, recomputation_of
from tests.accel.comparing import Block, reference_path
from tests.helpers import Residual, calibrated, images, lively, snr

pytestmark = pytest.mark.usefixtures("no_size_limits")
TOKENS = torch.randn(2, 12, 16, generator=torch.Generator().manual_seed(0))


def assert_as_the_reference(model, x, run=lambda model, x: model(x)):
    def outcome(prepared):
        torch.manual_seed(0)
        y = run(prepared.train(), x)
        return y, torch.autograd.grad((y - 1).square().sum(), list(prepared.parameters()), materialize_grads=True)

    prepared = calibrated(lively(model), batch=x)
    with reference_path():
        expected, expected_gradients = outcome(copy.deepcopy(prepared))
    y, gradients = outcome(prepared)
    assert y.stride() == expected.stride() and snr(expected, y) > 60
    for ours, theirs in zip(gradients, expected_gradients, strict=True):
        assert (ours - theirs).abs().max() < 1e-4 or snr(theirs, ours) > 50


def normed():
    return nn.Sequential(nn.Linear(16, 16), nn.GELU(), nn.Linear(16, 16), nn.LayerNorm(16))


class Stack(nn.Module):
    def __init__(self, call):
        super().__init__()
        self.call, self.blocks = call, nn.ModuleList(normed() for _ in range(3))

    def forward(self, x):
        for block in self.blocks if x.shape[0] else ():
            x = self.call(block, x)
        return x


@pytest.mark.parametrize("build", [Residual, Block])
def test_saved_tensors_may_come_back_in_another_layout(build):
    def offloaded(model, x):
        with torch.autograd.graph.saved_tensors_hooks(lambda saved: saved.contiguous().clone(), lambda saved: saved):
            return model(x)

    assert_as_the_reference(build(), images() if build is Residual else TOKENS, offloaded)


def test_checkpoints_may_be_nested():
    def checkpointed(module, x):
        return checkpoint(module, x, use_reentrant=False)

    assert_as_the_reference(Stack(checkpointed), TOKENS, checkpointed)


def ablate(x):
    x.data[..., ::2] = 0
    return x


def test_a_write_through_data_in_untraced_code_reaches_the_gradients():
    assert_as_the_reference(Stack(lambda block, x: ablate(block(x))), TOKENS)


def test_a_write_through_data_in_a_hook_reaches_the_gradients():
    def hooked(model, x):
        model[0].register_forward_hook(lambda module, args, y: ablate(y))
        return model(x)

    assert_as_the_reference(nn.Sequential(normed(), normed()), TOKENS, hooked)


class ResidualFirst(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.conv, self.last = nn.Linear(16, 16), nn.Conv1d(16, 16, 3, padding=1), nn.Linear(16, 4)

    def forward(self, x):
        x = self.first(x).transpose(1, 2)
        return self.last(F.relu(x + self.conv(x)).transpose(1, 2).view(-1, 16))


def test_a_sum_has_the_layout_of_its_first_operand():
    assert_as_the_reference(ResidualFirst(), TOKENS)


@pytest.mark.parametrize("mode", [torch.inference_mode, torch.no_grad])
def test_a_mask_may_be_reused(mode):
    def run(model, x):
        with mode():
            model.options["attn_mask"] = mask = torch.ones(12, 12, dtype=torch.bool).tril()
        y = model(x)
        with mode():
            mask[:, 3] = False
        return y

    class Untraced(Block):
        def forward(self, x):
            return super().forward(x if x.shape[0] else -x)

    assert_as_the_reference(Untraced(), TOKENS, run)


def test_a_bn_may_train_between_a_pass_in_eval_mode_and_its_backward_pass():
    def run(model, x):
        y = model.eval()(x)
        model.train()(3 * x + 1)
        return y

    assert_as_the_reference(Residual(), images(), run)


def test_no_tangent_is_dropped():
    prepared = calibrated(normed(), batch=TOKENS).requires_grad_(False)
    with forward_ad.dual_level(), pytest.raises(NotImplementedError):
        prepared(forward_ad.make_dual(TOKENS, TOKENS))


def test_nothing_is_recomputed_from_a_parameter_that_sharding_has_freed(monkeypatch):
    monkeypatch.setattr(dist, "is_initialized", lambda: True)
    weight = nn.Parameter(torch.ones(4))
    y = recomputable(weight.exp(), torch.exp, weight)
    assert recomputation_of(y) is not None
    weight.untyped_storage().resize_(0)
    assert recomputation_of(y) is None
