import os

import pytest
import torch


@pytest.fixture(autouse=True, scope="module")
def torch_settings_kept():
    """Ultralytics sets the number of threads for the whole process."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch, "set_num_threads", lambda _: None)
        yield


@pytest.fixture(autouse=True)
def only_calibration(monkeypatch):
    """PTQ's steps take a third of the time, and have tests of their own. The slow run includes them."""
    if not os.environ.get("FXQUANT_TEST_SLOW"):
        monkeypatch.setattr("fxquant.api.quantize.STEPS", [])
