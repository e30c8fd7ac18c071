import torch
from hypothesis import given
from hypothesis import strategies as st

from fxquant import QuantizeScheme
from fxquant.fake_quantize import LearnableFakeQuantize, TrackingFakeQuantize
from fxquant.fake_quantize.rounding import fake_quantize
from fxquant.observer import MinMaxObserver
from fxquant.scheme import Grid


def by_the_paper(x, scale, zero_point, low, high):
    steps = x / scale
    nearest = steps + (steps.round() - steps).detach()
    inside = (nearest >= low - zero_point) & (nearest <= high - zero_point)
    return torch.where(inside, nearest, nearest.detach().clamp(low - zero_point, high - zero_point)) * scale


@given(st.integers(2, 12), st.booleans(), st.sampled_from([None, 0, 1]), st.integers(0, 99))
def test_values_and_gradients_follow_lsq(bit, symmetry, axis, seed):
    torch.manual_seed(seed)
    scheme, channels = QuantizeScheme(symmetry, axis is not None, bit=bit), 1 if axis is None else 6
    quantizer = LearnableFakeQuantize(MinMaxObserver(scheme, axis, channels))
    quantizer(torch.randn(6, 6, 5))
    quantizer.disable_observer()
    x, grad = (1.5 * torch.randn(6, 6, 5)).requires_grad_(), torch.randn(6, 6, 5)
    shape = [-1 if dim == axis else 1 for dim in range(3)]
    expected = by_the_paper(
        x, quantizer.scale.view(shape), quantizer.zero_point.view(shape), scheme.quant_min, scheme.quant_max
    )
    actual = quantizer(x)
    torch.testing.assert_close(actual, expected)
    ours, theirs = (torch.autograd.grad(y, (x, quantizer.scale), grad) for y in (actual, expected))
    torch.testing.assert_close(ours[0], theirs[0])
    torch.testing.assert_close(
        ours[1], theirs[1] / (x.numel() / channels * scheme.quant_max) ** 0.5, rtol=1e-3, atol=1e-3
    )


def test_ties_go_to_even():
    grid = Grid(torch.tensor([0.5]), torch.zeros(1), -128, 127)
    assert fake_quantize(torch.tensor([0.25, 0.75, -0.25, 100, -100]), grid).tolist() == [0, 1, 0, 63.5, -64]


def test_a_learned_scale_stays_positive_and_a_power_of_two():
    quantizer = LearnableFakeQuantize(MinMaxObserver(QuantizeScheme(pot_scale=True)))
    quantizer.scale.data.fill_(-0.3)
    assert quantizer.grid().scale == 0.25
    quantizer.scale.data.zero_()
    assert quantizer.grid().scale > 0


def test_a_tracking_grid_follows_the_weights_with_the_observer_off():
    quantizer = TrackingFakeQuantize(MinMaxObserver(QuantizeScheme(per_channel=True, symmetric_range=True), 0, 3))
    quantizer.disable_observer()
    for factor in (1, 5, 0.1):
        weight = torch.randn(3, 20) * factor
        rounded = quantizer(weight)
        assert quantizer.grid().codes(rounded).abs().amax(1).tolist() == [127] * 3
