"""``quantize`` gives the model the calls that ``calibrate`` would, and changes nothing of the user's."""

import copy
import threading

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxquant
from fxquant.errors import CalibrationError
from fxquant.ptq.core.sample import Sample
from tests.helpers import calibrated, images, snr
from tests.ptq.models import Mobile, smooth


def quantized(model, batches, **options):
    return fxquant.quantize(model, batches, progress=False, **options)


def assert_same_model(first, second):
    torch.testing.assert_close(*([*each.state_dict().values()] for each in (first, second)), rtol=0, atol=0)


class Rows(nn.Module):
    """``mix`` says what the rows of the hidden layer have to do with each other."""

    def __init__(self, mix):
        super().__init__()
        self.first, self.second, self.mix = nn.Linear(8, 16), nn.Linear(16, 4), mix

    def forward(self, x, *more):
        return self.second(self.mix(self.first(x).relu(), *more))


MIXES = {
    "set": (lambda h: h.sum(0, keepdim=True), ()),
    "time shift": (lambda h: h + h.roll(1, 0), ()),
    "running sum": (lambda h: h.cumsum(0), ()),
    "centred": (lambda h: h - h.mean(0), ()),
    "adjacency": (lambda h, edges: edges @ h, ((torch.arange(80 * 80).view(80, 80) % 7 == 0).float(),)),
    "neighbours": (lambda h, table: h[table].sum(1), (torch.arange(240).view(80, 3) * 7 % 80,)),
}


@pytest.mark.parametrize("kind", MIXES)
def test_rows_that_depend_on_each_other_stay_together(kind):
    (mix, more), lengths = MIXES[kind], []
    model, batches = Rows(mix).eval(), [(torch.randn(80, 8), *more) for _ in range(7)]

    def forward(each, batch):
        lengths.append(len(batch[0]))
        return each(*batch)

    result = quantized(model, batches[1:], forward=forward)
    assert sum(length != 80 for length in lengths) <= 2, "only the trial has fewer"
    assert snr(model(*batches[0]), result(*batches[0])) > 35


def test_independent_rows_are_cut_up():
    prepared = calibrated(Rows(lambda h: h), batch=(x := torch.randn(80, 8)))
    batches = Sample.of(prepared, [x]).batches
    assert sorted(batch.rows for batch in batches) == [16, 32, 32]
    assert torch.equal(torch.cat([batch.data[0][0] for batch in batches]).sort(0).values, x.sort(0).values)


class Skip(nn.Module):
    def __init__(self, on_self=False):
        super().__init__()
        self.a, self.b, self.c = (nn.Conv2d(width, 8, 3, padding=1) for width in (3, 8, 8))
        self.on_self = on_self

    def forward(self, x):
        skip = F.relu(self.a(x))
        if self.on_self:
            self.skip = skip
        return self.c(F.relu(self.b(skip)) + (self.skip if self.on_self else skip))


def test_batches_that_change_are_replayed_as_they_came():
    model, pictures = Skip().eval(), [256 * images(4, 8) for _ in range(5)]
    expected = quantized(model, [x / 256 for x in pictures])

    def preprocess(each, batch):
        batch["image"] = batch["image"].div_(256)
        return each(batch["image"])

    batches = [{"image": x.clone()} for x in pictures]
    assert_same_model(quantized(model, batches, forward=preprocess), expected)
    assert all(torch.equal(batch["image"], x) for batch, x in zip(batches, pictures, strict=True))
    buffer = torch.empty(4, 3, 8, 8)
    assert_same_model(quantized(model, (buffer.copy_(x / 256) for x in pictures)), expected)


def test_a_tensor_on_self_and_a_lock_do_no_harm():
    model, batches, lock, x = Skip().eval(), smooth(22).split(4), threading.Lock(), smooth(8)
    narrow = {"config": {"extra_qconfig_dict": {"w_qscheme": {"bit": 4}}}}  # So that fitting the weights wins.
    expected = quantized(model, batches, **narrow)
    assert fxquant.get_accuracy(expected)["steps"]["weights"]

    def locked(each, batch):
        with lock:
            return each(batch)

    assert_same_model(quantized(model, batches, forward=locked, **narrow), expected)
    model.on_self = True
    result = quantized(model, batches, **narrow)
    assert not hasattr(model, "skip") and fxquant.get_accuracy(result)["steps"]["weights"]
    assert snr(model(x), result(x)) == pytest.approx(snr(model(x), expected(x)), abs=1)


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.out = nn.Linear(16, 48), nn.Linear(16, 16)
        self.register_buffer("cache", torch.zeros(2, 8, 16))

    def forward(self, x, position):
        q, k, v = self.qkv(x).chunk(3, -1)
        self.cache.index_copy_(1, position, torch.stack([k, v]))
        scores = (q @ self.cache[0].T).masked_fill(torch.arange(8) > position, -torch.inf)
        return self.out(scores.softmax(-1) @ self.cache[1])


def test_each_call_meets_the_cache_that_it_met_at_first():
    model = Decoder().eval()
    steps = [(torch.randn(1, 16), torch.tensor([n % 8])) for n in range(40)]
    result = quantized(model, steps[8:])
    assert not model.cache.any() and not result.cache.any()
    with torch.no_grad():
        level = snr(*([each(*step) for step in steps[:8]] for each in (copy.deepcopy(model), result)))
    assert level > 33 and fxquant.get_accuracy(result)["snr_db"]["output"] == pytest.approx(level, abs=4)


def test_random_numbers_are_not_taken_for_error():
    model = Rows(lambda h: F.dropout(h, 0.5, training=True)).eval()
    assert fxquant.get_accuracy(quantized(model, torch.randn(96, 8).split(16)))["snr_db"]["output"] > 35


def test_what_could_be_a_target_or_an_input_is_refused_and_the_remedies_work():
    class Masked(Skip):
        def forward(self, x, prior=None):
            return super().forward(x if prior is None else x * prior)

    model, pairs = Masked().eval(), [(images(4, 8), 0.1 * torch.rand(4, 1, 8, 8)) for _ in range(3)]
    with pytest.raises(CalibrationError, match="could be a target, or the input 'prior'"):
        quantized(model, pairs)
    by_name = quantized(model, [{"x": x, "prior": prior} for x, prior in pairs])
    assert_same_model(quantized(model, pairs, forward=lambda each, pair: each(*pair)), by_name)
    assert snr(model(*pairs[0]), by_name(*pairs[0])) > 30


def in_autocast(model, batch):
    with torch.autocast("cpu"):
        return model(batch)


def test_the_callers_autocast_does_not_change_the_result():
    model, data, x = Mobile(), smooth(64).split(16), smooth(8)
    expected = fxquant.quantize(model, data, progress=False)
    with torch.autocast("cpu"):
        quantized = fxquant.quantize(model, data, progress=False)
        assert torch.is_autocast_enabled("cpu")
    assert torch.equal(quantized(x), expected(x))


@pytest.mark.parametrize("forward", [None, in_autocast])
def test_a_model_that_needs_autocast_gets_it(forward):
    model, data, x = Mobile(), smooth(64).bfloat16().split(16), smooth(32)
    plain = fxquant.calibrate(fxquant.prepare_by_platform(model, "tensorrt"), [each.float() for each in data])
    with torch.autocast("cpu", enabled=forward is None):
        quantized = fxquant.quantize(model, data, forward=forward, progress=False)
        fitted = fxquant.ptq_reconstruction(plain, data, {"max_count": 5}, forward=forward, progress=False)
    assert min(snr(model(x), each(x)) for each in (quantized, fitted)) > snr(model(x), plain(x)) - 1
