import functools
import os
import tempfile

import pytest
import torch
from hypothesis import settings
from torch.onnx._internal.exporter._registration import ONNXRegistry

from fxquant.accel.compiler import Kernel

# Ultralytics reads these when it is imported. It then stays off the network, and away from the user's settings.
_YOLO_SETTINGS = tempfile.TemporaryDirectory(prefix="fxquant-yolo-")
os.environ.update(YOLO_OFFLINE="true", YOLO_AUTOINSTALL="false", YOLO_CONFIG_DIR=_YOLO_SETTINGS.name)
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
