import copy
import os
import subprocess
import sys
from unittest import mock

import pytest
import torch

import fxquant
from fxquant import QuantizeScheme
from fxquant.accel import steps
from fxquant.accel.compiler import Kernel
from fxquant.fake_quantize import TrackingFakeQuantize
from fxquant.fake_quantize.rounding import fake_quantize
from fxquant.observer import MinMaxObserver
from fxquant.scheme import Grid
from tests.helpers import Residual, calibrated, images, lively, snr, train


@pytest.fixture
def both_modes():
    def run(function):
        results = []
        for mode in ("auto", "compiled"):  # In a job this short, "auto" runs the same kernels uncompiled.
            fxquant.set_kernel_mode(mode)
            Kernel._work = 0.0
            results.append(function())
        assert Kernel.compiler_works
        return results

    yield run
    fxquant.set_kernel_mode("auto")


@pytest.mark.parametrize("layout", ["contiguous", "channels_last", "permuted", "strided", "per_channel"])
def test_compiled_kernels_give_the_same_bits(both_modes, layout):
    x, grad = torch.randn(2, 8, 24, 33, 32)
    x = {"channels_last": x.contiguous(memory_format=torch.channels_last), "permuted": x.mT.contiguous().mT}.get(
        layout, x
    )
    x = (torch.stack([x, x], -1)[..., 0] if layout == "strided" else x).requires_grad_()
    scale = (0.01 + torch.rand(8 if layout == "per_channel" else 1) / 100).requires_grad_()
    grid = Grid(scale.detach(), torch.full_like(scale, 3), -128, 127, 0 if layout == "per_channel" else None)

    def forward_and_backward():
        y = fake_quantize(x, grid, scale)
        return y, *torch.autograd.grad(y, (x, scale), grad)

    eager, compiled = both_modes(forward_and_backward)
    assert torch.equal(eager[0], compiled[0]) and torch.equal(eager[1], compiled[1])
    torch.testing.assert_close(eager[2], compiled[2], rtol=1e-4, atol=0.05)


def test_a_model_evaluates_and_trains_alike_on_both_paths(both_modes):
    model, x = calibrated(lively(Residual())), images(8, 64)
    assert torch.equal(*both_modes(lambda: model(x)))

    def gradients():
        torch.manual_seed(0)
        return torch.autograd.grad(model.train()(x).square().sum(), list(model.parameters()))

    torch.testing.assert_close(*both_modes(gradients), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("symmetry", [True, False])
def test_a_compiled_tracking_grid_has_the_same_bits(both_modes, symmetry):
    weights = [torch.randn(shape) for shape in ((128, 64, 3, 3), (96, 1, 3, 3), (70, 70), (128, 64, 3, 3))]
    weights[1][0] = 0

    def rounded(weight):
        quantizer = TrackingFakeQuantize(MinMaxObserver(QuantizeScheme(symmetry, True), 0, len(weight)))
        return quantizer(weight), quantizer.scale, quantizer.zero_point

    torch.testing.assert_close(*both_modes(lambda: [rounded(each) for each in weights]), rtol=0, atol=0)


@torch.no_grad()
def test_a_known_shape_skips_the_guards_and_still_uses_its_arguments(both_modes):
    kernel = Kernel(lambda x, y, n: (y - x * n, x.sum()))
    x, y = torch.randint(9, (2, 256, 256)).float()
    calls = [(x, x, 2), (x, y, 2), (y, x, 2), (y, x, 3), (y.T, x, 3), (x[:99], y[:99], 3), (x, x, 2)]
    torch.testing.assert_close(*both_modes(lambda: [kernel(*each) for each in calls]), rtol=0, atol=0)
    kernel._compiled = mock.Mock(side_effect=AssertionError)
    torch.testing.assert_close(*both_modes(lambda: kernel(y, x, 2)), rtol=0, atol=0)


@torch.no_grad()
def test_a_kernel_that_is_compiled_in_parts_still_does_all(both_modes):
    @Kernel
    def twice(x):
        x.add_(1)
        torch.compiler.disable(torch.Tensor.mul_)(x, 3)

    def run():
        x = torch.zeros(1 << 16)
        twice(x)
        twice(x)
        return x.unique().tolist()

    assert both_modes(run) == [[12], [12]]


def test_new_sizes_compile_nothing_and_inference_mode_works(both_modes):
    model = calibrated(lively(Residual()))

    def run(x):
        train(model, x, steps=1, rate=0)
        with torch.inference_mode():
            assert snr(copy.deepcopy(model)(x), model(x)) > 100

    both_modes(lambda: run(images(64, 48)))
    with torch._dynamo.config.patch(error_on_recompile=True):
        for count, size in ((16, 16), (5, 70), (2, 8), (130, 64)):
            both_modes(lambda: run(images(count, size)))  # noqa: B023


@pytest.mark.skipif(torch.backends.cpu.get_cpu_capability() != "AVX512", reason="needs two vector widths")
def test_a_cache_from_a_cpu_with_wider_vectors_is_not_used():
    script = """
import torch
from fxquant.fake_quantize.rounding import fake_quantize
from fxquant.scheme import Grid
x = 9 * torch.randn(1 << 17)
assert torch.equal(fake_quantize(x, Grid(torch.ones(1), torch.zeros(1), -128, 127)), x.round())
"""
    for width in ("avx512", "avx2"):
        settings = os.environ | {"FXQUANT_KERNELS": "compiled", "ATEN_CPU_CAPABILITY": width}
        done = subprocess.run([sys.executable, "-c", script], env=settings, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr


def test_everything_works_with_no_compiler(tmp_path):
    script = """
import torch
from tests.helpers import Residual, calibrated, images, train
from fxquant.accel import steps
from fxquant.accel.compiler import Kernel
x = images(8, 64)
assert train(calibrated(Residual()), x)(x).isfinite().all() and not Kernel.compiler_works
"""
    settings = {"CXX": "/no/compiler", "FXQUANT_KERNELS": "compiled", "TORCHINDUCTOR_CACHE_DIR": str(tmp_path)}
    done = subprocess.run([sys.executable, "-c", script], env=os.environ | settings, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("eager kernels") == 1


def test_the_compiled_gelu_and_its_gradient_are_torchs(both_modes):
    x = torch.cat([torch.linspace(-12, 12, 4090), torch.tensor([-1e30, -200, 0, 200, 1e30, torch.nan])]).view(2, 1, -1)
    grad = torch.ones_like(x)
    with torch.no_grad():
        plain, compiled = both_modes(lambda: (*steps.forward(x, ("gelu",)), *steps.backward(x, grad, ("gelu",))))
    torch.testing.assert_close(compiled, plain, rtol=1e-6, atol=1e-6, equal_nan=True)
