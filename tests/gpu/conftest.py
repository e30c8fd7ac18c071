"""These tests compare CUDA with the CPU.

Where there is no GPU, FXQUANT_TEST_DEVICE=simulated runs them on the device of ``simulated.py``, and
FXQUANT_TEST_DEVICE=cpu on the CPU.
"""

import os
from unittest import mock

import pytest
import torch

import fxquant
from fxquant.accel import trial
from fxquant.accel.compiler import Kernel
from fxquant.utils.cuda import without_tf32
from tests.gpu.simulated import CUDA, simulated_cuda

DEVICE = os.environ.get("FXQUANT_TEST_DEVICE", "cuda")
os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # Some releases of torch are deterministic only with it.


@pytest.fixture
def simulated():
    """What the simulated device has been asked to do."""
    if torch.cuda.is_available() or not torch.backends.cuda.is_built():
        pytest.skip("needs a build of torch for CUDA, and no GPU")
    with simulated_cuda() as activity:
        yield activity


@pytest.fixture
def device(request, monkeypatch):
    if DEVICE == "simulated":
        if request.node.get_closest_marker("real_device"):
            pytest.skip("needs a real device")
        request.getfixturevalue("simulated")
    elif DEVICE == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    Kernel.compiler_works = True  # One kernel that fails must not leave all later tests eager.
    monkeypatch.setattr(trial, "_MOST_FAILURES", 1)
    monkeypatch.setattr(trial, "logger", rejections := mock.Mock())
    yield CUDA if DEVICE == "simulated" else torch.empty(0, device=DEVICE).device
    fxquant.set_kernel_mode("auto")
    assert not rejections.mock_calls, "A wrong kernel was replaced by its reference, which hides it from the test."


@pytest.fixture
def exact_products(device):
    """cuDNN rounds operands to TF32 by default, which alone moves a float model by about 60 dB."""
    with without_tf32():
        yield


@pytest.fixture
def deterministic():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


def pytest_configure(config):
    config.addinivalue_line("markers", "real_device: compiles kernels or uses NCCL, which no simulated device can")
