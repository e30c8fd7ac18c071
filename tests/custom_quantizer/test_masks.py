"""Masks never set a range, and masked positions stay masked."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxquant
from fxquant.observer import Observer
from fxquant.runtime import read_table
from tests.helpers import calibrated, export, run, snr

LOWEST = torch.finfo(torch.float32).min


class Masked(nn.Module):
    def __init__(self, style, sentinel):
        super().__init__()
        self.style, self.sentinel = style, sentinel
        self.qkv, self.out = nn.Linear(8, 24), nn.Linear(8, 4)
        self.attention = nn.MultiheadAttention(8, 2, batch_first=True) if style == "module" else None

    def forward(self, x, keep):
        q, k, v = self.qkv(x).chunk(3, -1)
        hidden, sentinel = keep[:, None] == 0, self.sentinel
        additive = torch.zeros_like(keep[:, None]).masked_fill(hidden, sentinel) * 1.0
        if self.style == "max_pool":
            return self.out(F.max_pool1d(v.transpose(1, 2).masked_fill(hidden, sentinel), 6).flatten(1))
        if self.style == "amax":
            return self.out((v.transpose(1, 2) + additive).amax(-1))
        if self.style == "amin":
            return self.out((v + (1 - keep[..., None]) * sentinel).amin(1))
        if self.style == "gate":
            return self.out((torch.sigmoid(k + additive.transpose(1, 2)) * v).mean(1))
        if self.style == "sdpa":
            return self.out(F.scaled_dot_product_attention(q, k, v, attn_mask=additive)[:, 0])
        if self.style == "module":
            return self.out(self.attention(q, k, v, key_padding_mask=additive[:, 0])[0][:, 0])
        if self.style == "baddbmm":
            scores = torch.baddbmm(additive, q, k.transpose(1, 2), alpha=0.5)
        elif self.style == "where":
            scores = torch.where(hidden, sentinel, q @ k.transpose(1, 2)) / 2
        elif self.style == "subtract":
            scores = q @ k.transpose(1, 2) - (1 - keep[:, None]) * -sentinel
        else:
            scores = q @ k.transpose(1, 2) + additive
        return self.out((scores.softmax(-1) @ v)[:, 0])


class GivenMask(nn.Module):
    """Only the data can show that the second input is a mask."""

    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Linear(8, 8), nn.Linear(8, 4)

    def forward(self, x, mask):
        return self.b((self.a(x) + mask).amax(1))


def batch():
    return torch.randn(256, 6, 8), (torch.arange(6) < torch.randint(2, 7, (256, 1))).float()


def assert_masks(model, prepared):
    x, keep = batch()
    y = prepared(x, keep)
    assert snr(model(x, keep), y) > 20
    # Whatever stands at a masked position has no effect.
    assert snr(y, prepared(torch.where(keep[..., None] > 0, x, torch.randn_like(x)), keep)) > 60
    assert all(each.min_val.min() > -100 for each in prepared.modules() if isinstance(each, Observer))
    y.square().mean().backward()
    assert all(each.grad.isfinite().all() for each in prepared.parameters() if each.grad is not None)


CASES = [
    ("add", LOWEST),
    ("add", -1e4),
    ("subtract", -1e9),
    ("where", -1e4),
    ("baddbmm", -torch.inf),
    ("sdpa", -1e9),
    ("module", -torch.inf),
    ("max_pool", -torch.inf),
    ("max_pool", LOWEST),
    ("max_pool", -100.0),
    ("amax", -1e4),
    ("amin", 1e4),
    ("gate", -1e4),
]


@pytest.mark.parametrize(("style", "sentinel"), CASES)
def test_masked_positions_stay_masked_on_every_backend(style, sentinel):
    model = Masked(style, sentinel).eval()
    quick = {"a_observer": "MinMaxObserver"}
    for backend in fxquant.BackendType:
        assert_masks(model, calibrated(model, backend, {"extra_qconfig_dict": quick}, batch()))


@pytest.mark.parametrize(("style", "sentinel"), CASES)
def test_masks_in_untraced_code(style, sentinel):
    wrapped = Outer(Masked(style, sentinel)).eval()
    for backend in ("tensorrt", "snpe"):
        assert_masks(wrapped, calibrated(wrapped, backend, {"leaf_module": [Masked]}, batch()))


class Outer(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x, keep):
        return self.inner(x, keep)


@pytest.mark.parametrize(
    ("style", "backend"), [("add", "tensorrt_dla"), ("baddbmm", "tensorrt"), ("max_pool", "onnxruntime")]
)
def test_files_keep_the_mask(style, backend, tmp_path):
    prepared, inputs = calibrated(Masked(style, -torch.inf).eval(), backend, batch=batch()), batch()
    assert snr(prepared(*inputs), run(export(prepared, tmp_path, *batch()).onnx, *inputs)) > 35
    for table in tmp_path.glob("*.cache"):
        assert max(read_table(table).values()) < 1


@pytest.mark.parametrize("padded", [True, False])
def test_a_mask_that_is_an_input_is_found_and_saved(padded, tmp_path):
    model, (x, keep) = GivenMask().eval(), batch()
    mask = (1 - keep[..., None]) * -1e9
    prepared = calibrated(model, "snpe", batch=(x, mask * padded))
    assert prepared.mask_post_act_fake_quantizer.bypassed
    if padded:
        assert snr(model(x, mask), prepared(x, mask)) > 25
    fxquant.save(prepared, tmp_path / "m.safetensors")
    assert torch.equal(fxquant.load(model, tmp_path / "m.safetensors")(x, mask), prepared(x, mask))


def test_the_plan_names_what_stays_in_float():
    assert "undo a mask" in str(fxquant.get_plan(fxquant.prepare_by_platform(Masked("add", -1e9), "snpe")))


def test_large_values_that_are_no_mask_set_the_range():
    model, x = nn.Sequential(nn.Linear(8, 4)), 3e4 * torch.randn(64, 8)
    assert snr(model(x), calibrated(model, batch=x)(x)) > 30
