"""What a transformer block computes again in its backward pass, against keeping it."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from fxquant.accel.paths import recomputed_attention
from fxquant.fake_quantize import LearnableFakeQuantize
from fxquant.nn.attention import QuantizedAttention
from fxquant.observer import MinMaxObserver
from tests.accel.comparing import Block, assert_same_gradients, backward_nodes, hooked, reference_path, saved_bytes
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


def attention():
    quantizer = LearnableFakeQuantize(MinMaxObserver())
    quantizer(torch.tensor([0.0, 0.9]))
    quantizer.disable_observer()
    return QuantizedAttention(quantizer)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("mask", [None, (11, 9), (2, 1, 1, 9), (3, 11, 9), (9,)])
def test_queries_in_runs_give_the_results_of_all_at_once(monkeypatch, mask, causal):
    monkeypatch.setattr(recomputed_attention, "QUERIES", 4)
    module, shapes = attention(), [(2, 3, 11, 8), (2, 3, 9, 8), (2, 3, 9, 5)]
    inputs = [torch.randn(shape, requires_grad=True) for shape in [*shapes, mask][: 3 + bool(mask)]]

    def outcome():
        y = module(*inputs, is_causal=causal)
        return y, torch.autograd.grad((y - 1).square().sum(), (*inputs, *module.parameters()))

    with reference_path():
        expected = outcome()
    torch.testing.assert_close(outcome(), expected, rtol=1e-4, atol=1e-4)


def test_dropout_in_runs_has_the_gradient_of_what_it_dropped(monkeypatch):
    monkeypatch.setattr(recomputed_attention, "QUERIES", 4)
    query, value = torch.randn(1, 2, 10, 10), torch.eye(10).repeat(1, 2, 1, 1).requires_grad_()
    weights, upstream = attention()(query, query, value, dropout_p=0.5), torch.randn(1, 2, 10, 10)
    state = torch.get_rng_state()
    weights.backward(upstream)
    torch.testing.assert_close(value.grad, weights.detach().mT @ upstream)
    assert torch.equal(state, torch.get_rng_state())


class Largest(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if torch.is_tensor(result):
            self.elements = max(self.elements, result.untyped_storage().nbytes() // result.itemsize)
        return result


@pytest.mark.parametrize("options", [{}, {"is_causal": True, "dropout_p": 0.1}])
def test_memory_is_linear_in_the_sequence(options):
    module, sizes = attention().to("meta"), []
    for length in (2048, 8192):
        x = torch.empty(1, 2, length, 16, device="meta", requires_grad=True)
        with Largest() as largest:
            module(x, x, x, **options).sum().backward()
            with torch.no_grad():
                module(x, x, x)
        sizes.append(largest.elements)
    assert sizes[1] == 4 * sizes[0]


@pytest.mark.parametrize("autocast", [False, True])
def test_scores_and_their_gradients_may_exceed_fp16(autocast):
    inputs = [(200 * torch.randn(2, 2, 6, 16)).half() for _ in range(3)]
    inputs = [(each.float() if autocast else each).requires_grad_() for each in inputs]
    outcomes = []
    for function in (attention(), F.scaled_dot_product_attention):
        with torch.autocast("cpu", torch.float16, enabled=autocast):
            y = function(*inputs)
        outcomes.append([y, *torch.autograd.grad(y, inputs, torch.full_like(y, 200))])
    assert all(each.isfinite().all() for each in outcomes[0]) and outcomes[0][0].dtype == torch.float16
    assert snr(outcomes[1][0].float(), outcomes[0][0].float()) > 15  # The grid ends at 0.9.
