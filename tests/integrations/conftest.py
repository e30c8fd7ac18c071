import pytest
import torch


@pytest.fixture(autouse=True, scope="module")
def torch_settings_kept():
    """Ultralytics sets the number of threads for the whole process."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch, "set_num_threads", lambda _: None)
        yield
