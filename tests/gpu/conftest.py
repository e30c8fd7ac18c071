"""These tests compare CUDA with the CPU. FXQUANT_TEST_DEVICE=cpu runs their code where there is no GPU."""

import os

import pytest
import torch

import fxquant


@pytest.fixture
def device():
    name = os.environ.get("FXQUANT_TEST_DEVICE", "cuda")
    if name == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    yield torch.empty(0, device=name).device
    fxquant.set_kernel_mode("auto")


@pytest.fixture
def exact_products():
    """cuDNN rounds operands to TF32 by default, which alone moves a float model by about 60 dB."""
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield
