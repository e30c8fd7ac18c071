import functools

import pytest
import torch
from hypothesis import settings
from torch.onnx._internal.exporter._registration import ONNXRegistry

from fxquant.accel.compiler import Kernel

settings.register_profile("quick", max_examples=25, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")
# torch builds its table of operators anew for each export, which is half the time of a small one.
ONNXRegistry.from_torchlib = staticmethod(functools.cache(ONNXRegistry.from_torchlib))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def short_job():
    """Else the work of earlier tests would decide when the kernels switch to their compiled form."""
    Kernel._work = 0.0
