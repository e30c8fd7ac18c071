"""Every registered fast path against the reference code."""

import copy
import pickle
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import pytest
import torch
from torch import nn

import fxquant
from fxquant.accel import int8, paths
from fxquant.accel.conditions import has_onednn
from fxquant.accel.paths.widened_products import is_emulated
from fxquant.accel.registry import FAST_PATHS, left_out
from tests.accel.comparing import Block, backward_nodes, reference_path
from tests.helpers import Residual, calibrated, cbr, images, lively, snr

pytestmark = pytest.mark.usefixtures("no_size_limits")


def train(model, x):
    y = model.train()(x := x.clone().requires_grad_())
    return [y, *torch.autograd.grad((y - 1).square().sum(), (x, *model.parameters()), materialize_grads=True)]


def train_in_fp16(model, x):
    return [each.float() for each in train(model.half(), x.half())]


@torch.no_grad()
def evaluate(model, x):
    return [model.eval()(x), model(x)]


def calibrate(model, x):
    return evaluate(fxquant.calibrate(model, [x, x / 2, 2 * x], progress=False), x)


def convolutions():
    return Residual(), images()


def depthwise():
    return nn.Sequential(cbr(3, 8), cbr(8, 8, groups=8), nn.Conv2d(8, 4, 1)), images()


def small_maps():
    return nn.Sequential(nn.Conv2d(8, 8, 1), nn.Conv2d(8, 8, 3, padding=1, groups=8)), torch.randn(4, 8, 2, 2)


def patches():
    return nn.Sequential(nn.Conv2d(3, 8, (4, 2), (4, 2))), images()


def one_layer():
    return nn.Sequential(nn.Conv2d(8, 8, 1)), torch.randn(4, 8, 6, 6).contiguous(memory_format=torch.channels_last)


def wide():
    return nn.Sequential(nn.ReLU(), cbr(16, 16), nn.Conv2d(16, 4, 1)), torch.randn(4, 16, 32, 32)


def transformer():
    return Block(), torch.randn(2, 12, 16)


class Bilinear(nn.Linear):
    def forward(self, x):
        return (x @ super().forward(x).mT).softmax(-1) @ x


def written_out():
    return nn.Sequential(Bilinear(16, 16)), torch.randn(2, 12, 16)


class Case(NamedTuple):
    build: Callable
    run: Callable
    evidence: str  # An operation that the profiler sees more often with the path than without it.
    kernels: str = "auto"
    available: bool = True
    config: dict | None = None


LEARNED = {"extra_qconfig_dict": {"w_fakequantize": "LearnableFakeQuantize"}}
HAS_INT8 = int8.largest_product() > 0
CASES = {
    "bincount": Case(convolutions, calibrate, "aten::bincount"),
    "channels_last": Case(depthwise, train, "aten::contiguous"),
    "compiled_kernels": Case(wide, train, "CompiledFxGraph", "compiled"),
    "compiled_quantizers": Case(wide, train, "CompiledFxGraph", "compiled", config=LEARNED),
    "early_exits": Case(convolutions, calibrate, "aten::aminmax"),
    "float_product": Case(convolutions, train, "_Product"),
    "fused_operands": Case(convolutions, train, "UnsafeViewBackward"),
    "fused_steps": Case(transformer, train, "_Fused"),
    "fused_training": Case(convolutions, train, "aten::addcmul_"),
    "integer_evaluation": Case(depthwise, evaluate, "onednn::qconv_pointwise", available=HAS_INT8),
    "integer_product": Case(wide, train, "onednn::qconv_pointwise", available=HAS_INT8),
    "max_pool": Case(convolutions, train, "_MaxPool"),
    "memory_order": Case(convolutions, calibrate, "aten::permute"),
    "onednn_linear": Case(transformer, train, "mkldnn::_linear_pointwise", available=has_onednn()),
    "operand_cache": Case(convolutions, evaluate, "aten::equal"),
    "padded_gradient": Case(small_maps, train, "aten::constant_pad_nd"),
    "patch_matrices": Case(patches, train, "aten::unflatten"),
    "pointwise_matrices": Case(small_maps, train, "aten::permute"),
    "recomputed_attention": Case(transformer, train, "_Attention"),
    "recomputed_matmul": Case(written_out, train, "_Matmul"),
    "recomputed_rounding": Case(transformer, train, "aten::round_", config=LEARNED),
    "recomputed_steps": Case(transformer, train, "aten::layer_norm"),
    "widened_products": Case(one_layer, train_in_fp16, "aten::permute", available=is_emulated(torch.float16)),
}


def outcome(case, prepared, x):
    """Return the outputs, the gradients and the state after a run, and how often the evidence was seen."""
    model = copy.deepcopy(prepared)
    torch.manual_seed(0)
    with torch.autograd.profiler.profile() as profile:
        results = case.run(model, x)
    state = {key: value for key, value in model.state_dict().items() if not key.endswith("histogram")}
    histograms = [each.cumsum(0) / each.sum().clamp(min=1) for key, each in model.named_buffers() if "histogram" in key]
    return results, (state, histograms), sum(case.evidence in each.name() for each in profile.kineto_results.events())


@pytest.mark.parametrize("name", FAST_PATHS)
def test_a_fast_path_runs_and_gives_the_results_of_the_reference(name, request):
    assert name in CASES, "Every fast path needs a case."
    if not (case := CASES[name]).available:
        pytest.skip("needs oneDNN's kernels")
    model, x = case.build()
    prepared = calibrated(lively(model), "tensorrt", case.config, x)
    fxquant.set_kernel_mode(case.kernels)
    request.addfinalizer(lambda: fxquant.set_kernel_mode("auto"))
    with reference_path(), mock.patch.object(FAST_PATHS[name], "condition", side_effect=AssertionError):
        expected, expected_state, _ = outcome(case, prepared, x)
    lowered = outcome(case, prepared, x)
    with left_out(name):
        without = outcome(case, prepared, x)
    assert lowered[2] > without[2], "The path did not run."
    for results, state, _ in (lowered, without):
        assert results[0].stride() == expected[0].stride()
        for ours, theirs in zip(results, expected, strict=True):
            assert (ours - theirs).abs().max() < 1e-4 or snr(theirs, ours) > 50
        torch.testing.assert_close(state, expected_state, rtol=1e-3, atol=1e-3)


def test_every_path_is_a_registered_file_that_nothing_imports():
    folder = Path(paths.__file__).parent
    assert {each.stem for each in folder.glob("[!_]*.py")} == FAST_PATHS.keys() - {"compiled_kernels"}
    assert not [each for each in folder.parent.rglob("*.py") if "from fxquant.accel.paths" in each.read_text("utf-8")]


def test_the_switch_takes_effect_at_once_whenever_the_model_was_prepared():
    with reference_path():
        prepared = calibrated(lively(Residual())).train()
        nodes = backward_nodes(prepared(images())).split()
    assert {each for each in nodes if each.startswith("_")} == {"_RoundBackward"}
    assert "_Fused" in backward_nodes(prepared(images()))


IN_A_NEW_PROCESS = {
    "an unpickled model": """
import pickle, sys, torch
from tests.accel.comparing import backward_nodes
with open(sys.argv[1], "rb") as file:
    model = pickle.load(file)
assert "_Fused" in backward_nodes(model.train()(torch.randn(4, 3, 16, 16)))
""",
    "a quantizer alone": """
import sys, torch
from fxquant.fake_quantize import LearnableFakeQuantize
from fxquant.observer import HistogramMSEObserver
assert "fxquant.accel" not in sys.modules
with torch.autograd.profiler.profile() as profile:
    LearnableFakeQuantize(HistogramMSEObserver())(torch.randn(99))
assert any(each.name() == "aten::bincount" for each in profile.kineto_results.events())
""",
}


@pytest.mark.parametrize("what", IN_A_NEW_PROCESS)
def test_fast_paths_are_in_force_in_a_new_process(what, tmp_path):
    (file := tmp_path / "model.pickle").write_bytes(pickle.dumps(calibrated(Residual())))
    done = subprocess.run([sys.executable, "-c", IN_A_NEW_PROCESS[what], file], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_a_model_compiles_as_one_graph_with_the_switch_off():
    prepared, x = calibrated(lively(Residual())), images()
    torch.compiler.reset()
    with reference_path():
        assert torch.equal(torch.compile(prepared, backend="eager", fullgraph=True)(x), prepared(x))
