"""The default ONNXRuntime file must be right in a plain session, on x86 CPUs without VNNI too."""

import platform
import shutil
import subprocess
import sys

import numpy as np
import onnx_ir as ir
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import fxquant
from fxquant.fake_quantize.pairs import pair_bounds, partners
from fxquant.ptq.core.inspection import intercepting_layers
from fxquant.runtime.runners.saturation import has_saturating_pairs
from fxquant.scheme import QuantizeScheme
from tests.helpers import Residual, calibrated, export, images, lively, run, train

UNBOUNDED = {"extra_qconfig_dict": {"w_qscheme": {"bounded_pairs": False}}}
PLAIN_SESSION = """
import sys, numpy, onnxruntime
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = 1
for path in sys.argv[1:]:
    session = onnxruntime.InferenceSession(path, options)
    numpy.savez(path, *session.run(None, {session.get_inputs()[0].name: numpy.load(path + ".npy")}))
"""


class EveryKernel(nn.Module):
    """A branch for each of ONNX Runtime's integer kernels. Each shape orders its weights in another way."""

    def __init__(self):
        super().__init__()
        self.convs = nn.ModuleList(
            [
                nn.Conv2d(16, 16, 3, padding=1),
                nn.Conv2d(16, 32, 1),
                nn.Conv2d(3, 16, 3, stride=2),
                nn.Conv2d(1, 8, 5),
                nn.Conv2d(15, 10, 3, groups=5),
                nn.Conv2d(16, 16, 3, groups=16),
                nn.Conv2d(6, 6, 5, groups=6),
                nn.Conv2d(4, 8, 3, groups=4),
                nn.Conv2d(3, 16, 4, stride=4),
                nn.ConvTranspose2d(16, 4, 2, 2),
            ]
        )
        self.line, self.volume = nn.Conv1d(5, 8, 3), nn.Conv3d(1, 8, 3)
        self.wide, self.odd, self.matrix = nn.Linear(1024, 8), nn.Linear(7, 20), nn.Parameter(torch.randn(8, 20))

    def forward(self, x):
        results = [conv(x[:, : conv.in_channels]) for conv in self.convs]
        results += [self.line(x[:, :5].flatten(2)), self.volume(x[:, None])]
        return [*results, self.wide(x.flatten(1)), self.wide(x[:1].flatten(1)), self.odd(x[..., :7]), x @ self.matrix]


def largest_sum(model, x):
    """Return the largest magnitude that the codes of two neighbouring weights add up to, from a plain reading."""
    sums = []

    def note(call):
        operands = call.operands()
        codes = operands.weight_grid.codes(operands.weight)
        rows = (codes.permute(0, 2, 3, 1) if codes.dim() == 4 else codes).flatten(1)
        sums.append(F.pad(rows, (0, rows.shape[1] % 2)).unflatten(1, (-1, 2)).sum(2).abs().max().item())
        return operands

    with torch.no_grad(), intercepting_layers(model.eval(), note):
        model(x)
    return max(sums)


@pytest.mark.skipif(
    platform.machine() != "x86_64" or not shutil.which("valgrind"),
    reason="needs valgrind, whose x86 CPU has no VNNI",
)
def test_a_plain_session_is_exact_without_vnni(tmp_path):
    model, x = EveryKernel().eval(), torch.rand(2, 16, 8, 8).add(0.3).floor()  # Codes of 0 and 255.
    x[0] = 1
    paths = []
    for name, config in ("bounded", None), ("unbounded", UNBOUNDED):
        paths.append(export(calibrated(model, "onnxruntime", config, x), tmp_path / name, x, verify=False).onnx)
        np.save(f"{paths[-1]}.npy", x.numpy())
    script = f"import os; os.environ['ORT_DISABLE_TELEMETRY'] = '1'\n{PLAIN_SESSION}"
    subprocess.run(["valgrind", "-q", "--tool=none", sys.executable, "-c", script, *paths], check=True)
    wrong = []
    for path in paths:
        pairs = zip(np.load(f"{path}.npz").values(), run(path, x), strict=True)
        wrong.append([not np.allclose(plain, exact, atol=1e-4) for plain, exact in pairs])
    assert not any(wrong[0]) and sum(wrong[1]) >= 10
    assert [has_saturating_pairs(ir.load(path)) for path in paths] == [False, True]


@pytest.mark.parametrize("per_channel", [True, False])
@pytest.mark.parametrize("method", ["Tracking", "DoReFa", "Fixed", "Learnable", "DSQ", "PACT", "Tqt"])
def test_training_keeps_the_bound(method, per_channel):
    qconfig = {"w_fakequantize": f"{method}FakeQuantize", "w_qscheme": {"per_channel": per_channel}}
    model, x = calibrated(lively(Residual()), "onnxruntime", {"extra_qconfig_dict": qconfig}), images()
    assert 64 < largest_sum(model, x) <= 128
    with torch.no_grad():
        model.conv.weight.mul_(1.5)  # As far as a long training might take it beyond a grid that does not follow.
    assert 64 < largest_sum(train(model, x, 2, 1e-4), x) <= 128


@pytest.mark.parametrize("method", ["Tracking", "AdaRound"])
def test_fitting_keeps_the_bound_and_the_fitted_codes(method):
    config, data = {"extra_qconfig_dict": {"w_fakequantize": f"{method}FakeQuantize"}}, [images(8) for _ in range(4)]
    rounded, reconstructed = (calibrated(lively(Residual()), "onnxruntime", config) for _ in range(2))
    fxquant.ptq.round_weights(rounded, data, progress=False)
    reconstructed = fxquant.ptq_reconstruction(reconstructed, data, {"max_count": 10})
    assert largest_sum(rounded, data[0]) == largest_sum(reconstructed, data[0]) == 128
    torch.testing.assert_close(rounded.conv.weight_fake_quant(rounded.conv.weight), rounded.conv.weight)


def test_only_the_setting_lifts_the_bound():
    model, x = lively(Residual()), images()
    config = {"extra_qconfig_dict": {"w_qscheme": QuantizeScheme(per_channel=True, symmetric_range=True)}}
    assert largest_sum(calibrated(model, "onnxruntime", config), x) == 128
    assert largest_sum(calibrated(model, "onnxruntime", UNBOUNDED), x) > 200


def test_depthwise_weights_keep_their_whole_range():
    model = nn.Sequential(nn.Conv2d(3, 3, 3, groups=3)).eval()
    model[0].weight.data.fill_(1)
    assert largest_sum(calibrated(model, "onnxruntime"), images()) == 254


def test_a_state_without_the_bound_gives_what_it_gave(tmp_path):
    model, x = lively(Residual()), images()
    earlier, later = calibrated(model, "onnxruntime", UNBOUNDED), fxquant.prepare_by_platform(model, "onnxruntime")
    with pytest.warns(UserWarning, match="bounded_pairs"):
        later.load_state_dict(earlier.state_dict())
        fxquant.save(later, tmp_path / "model.safetensors")
        loaded = fxquant.load(model, tmp_path / "model.safetensors")
    assert torch.equal(later(x), earlier(x)) and torch.equal(loaded(x), earlier(x))


@given(st.lists(st.integers(1, 5), min_size=2, max_size=4), st.integers(0, 1000))
def test_codes_within_their_bounds_sum_to_128_at_most(shape, seed):
    codes = torch.randint(-128, 128, shape, generator=torch.Generator().manual_seed(seed)).float()
    low, high = pair_bounds(codes, 0)
    assert all((end + partners(end, 0)).abs()[partners(codes * 0 + 1, 0) > 0].le(128).all() for end in (low, high))
    fits = (codes + partners(codes, 0)).abs() <= 128
    assert torch.equal(codes.clamp(low, high)[fits], codes[fits])
    assert not codes.clamp(low, high)[codes == 0].any()
