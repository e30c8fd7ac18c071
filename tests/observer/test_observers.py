import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fxquant import QuantizeScheme, observer
from fxquant.fake_quantize import FixedFakeQuantize
from fxquant.observer.histogram import BINS, count_bins
from fxquant.prepare_by_platform import ObserverDict
from tests.helpers import snr

HISTOGRAMS = [observer.PercentileObserver, observer.EntropyObserver, observer.HistogramMSEObserver]
MOMENTS = [observer.ClipStdObserver, observer.LSQObserver, observer.LSQPlusObserver]
every_observer = pytest.mark.parametrize("cls", ObserverDict.values(), ids=list(ObserverDict))


def seen(watcher, *batches):
    for batch in batches:
        watcher(torch.as_tensor(batch))
    return tuple(each.item() for each in watcher.bounds())


@every_observer
@pytest.mark.parametrize("bit", [2, 4, 8, 16])
@pytest.mark.parametrize("symmetry", [True, False])
@pytest.mark.parametrize("pot_scale", [True, False])
def test_every_scheme_gets_a_range_that_fits(cls, bit, symmetry, pot_scale):
    x = torch.randn(4, 5000) * torch.tensor([[1.0], [1.0], [0.5], [1.5]]) + 0.3
    for axis in (None, 0)[: 1 + cls.supports_per_channel]:
        scheme = QuantizeScheme(symmetry, axis is not None, pot_scale, bit)
        quantizer = FixedFakeQuantize(cls(scheme, axis, 1 if axis is None else 4))
        # Those that go by moments do not look at the tails, whatever the width.
        assert snr(x, quantizer(x)) > min({2: -0.1, 4: 7, 8: 25, 16: 35}[bit], 18 if cls in MOMENTS else 99)


@every_observer
@pytest.mark.parametrize("value", [0.0, 3.0, -1e-30, 1e30])
def test_a_constant_tensor_gets_a_usable_scale(cls, value):
    quantizer = FixedFakeQuantize(cls())
    x = torch.full((20000,), value)
    torch.testing.assert_close(quantizer(x), x, rtol=0.1 if cls is observer.LSQObserver else 0.02, atol=1e-20)
    assert 0 < quantizer.scale < torch.inf


def test_min_max_and_its_moving_average():
    batches = [-1.0, 2.0], [-3.0, 1.0]
    assert seen(observer.MinMaxObserver(), *batches) == (-3, 2)
    assert seen(observer.EMAMinMaxObserver(ema_ratio=0.75), *batches) == (-1.5, 1.75)


def test_tensors_that_share_a_moving_average_count_as_one_batch():
    watcher = observer.EMAMinMaxObserver(ema_ratio=0.5)
    watcher.calls = 2
    assert seen(watcher, [0.0, 8.0], [0.0, 1.0], [0.0, 1.0], [0.0, 4.0]) == (0, 6)


def test_quantiles():
    x = torch.linspace(0, 100, 100_001)
    assert seen(observer.EMAQuantileObserver(threshold=0.9), x)[1] == pytest.approx(90, abs=0.1)
    assert seen(observer.PercentileObserver(percentile=90), *x.chunk(7))[1] == pytest.approx(90, abs=0.1)


@pytest.mark.parametrize("cls", [observer.MSEObserver, observer.EMAMSEObserver, observer.HistogramMSEObserver])
def test_mse_finds_the_best_clip(cls):
    x, scheme = torch.randn(50_000), QuantizeScheme(bit=4)
    best = max(snr(x, (x / step).round().clamp(-8, 7) * step) for step in torch.linspace(0.1, 0.7, 200))
    assert snr(x, FixedFakeQuantize(cls(scheme))(x)) > best - 0.02


def test_entropy_ignores_a_far_outlier():
    x = torch.cat([torch.randn(200_000).relu(), torch.tensor([40.0])])
    assert 2.5 < seen(observer.EntropyObserver(), x)[1] < 10


@given(st.sampled_from(HISTOGRAMS), st.integers(1, 9), st.integers(0, 99))
def test_a_histogram_does_not_depend_on_batches_or_ranks(cls, parts, seed):
    x = torch.randn(9000, generator=torch.Generator().manual_seed(seed)) * torch.logspace(-2, 1, 9000)
    whole, streamed, merged, ranks = cls(), cls(), cls(), [cls() for _ in range(parts)]
    for rank, chunk in zip(ranks, x.tensor_split(parts), strict=True):
        rank(chunk)
    merged.merge([rank.state_dict() for rank in ranks])
    assert seen(whole, x) == pytest.approx(seen(streamed, *x.tensor_split(parts)), rel=1e-3)
    assert (merged.histogram - streamed.histogram).abs().sum() <= 8
    assert merged.histogram.sum() == streamed.histogram.sum() == len(x)


@given(st.integers(1, 9), st.integers(0, 99))
def test_the_moment_formulas_hold_over_all_batches_and_ranks(parts, seed):
    x = (torch.randn(9000, generator=torch.Generator().manual_seed(seed)) + 0.5).sort().values
    mean, deviation, step = x.mean().item(), x.std().item(), 2 * x.abs().mean().item() / 127**0.5
    expected = [(mean - k * deviation, mean + k * deviation) for k in (2.6, 3)]
    for cls, bounds in zip(MOMENTS, (expected[0], (-127 * step, 127 * step), expected[1]), strict=True):
        merged, ranks = cls(), [cls() for _ in range(parts)]
        for rank, chunk in zip(ranks, x.tensor_split(parts), strict=True):
            rank(chunk)
        merged.merge([rank.state_dict() for rank in ranks])
        assert seen(cls(), *x.tensor_split(parts)) == pytest.approx(bounds, rel=1e-3) == seen(merged)


def test_powers_of_two_by_error_and_by_vote():
    x, scheme = torch.randn(50_000), QuantizeScheme(bit=4)
    floor, mode = observer.MinMaxFloorObserver(scheme), observer.PoTModeObserver(scheme)
    seen(floor, x, x[:9] / 99), seen(mode, 8 * x, x, x, 0 * x, 0 * x, 0 * x, x / 8)
    best = max((2.0**e for e in range(-6, 2)), key=lambda step: snr(x, (x / step).round().clamp(-8, 7) * step))
    assert floor.calculate_qparams()[0] == mode.calculate_qparams()[0] == best


@pytest.mark.parametrize("count", [1000, 1 << 16, (1 << 20) + 77])
def test_bins_are_counted_exactly_at_any_size(count):
    bins = torch.randint(BINS, (count,)).clamp(min=BINS // 2 * (count % 2 == 0))
    values = (bins + 0.5) / (BINS // 2) - 1
    assert torch.equal(count_bins(values, torch.ones(1), BINS), torch.bincount(bins, minlength=BINS).float())


@pytest.mark.parametrize("name", ["ClipStdObserver", "PoTModeObserver"])
def test_merging_adds_up_the_sums_and_votes_of_all_ranks(name):
    streamed, merged, *ranks = (ObserverDict[name]() for _ in range(4))
    for rank, x in zip(ranks, (torch.randn(99), 5 * torch.randn(50)), strict=True):
        rank(streamed(x))
    merged.merge([rank.state_dict() for rank in ranks])
    torch.testing.assert_close(merged.state_dict(), streamed.state_dict())
