import pytest

from fxquant.accel import recomputation
from fxquant.accel.paths import float_product, integer_evaluation, integer_product, onednn_linear

THRESHOLDS = {
    recomputation: "MIN_ELEMENTS",
    integer_evaluation: "MIN_INPUTS",
    integer_product: "MIN_PRODUCTS",
    float_product: "MIN_MATRIX",
}


@pytest.fixture
def no_size_limits(monkeypatch):
    """Small tensors take the paths that pay only on large ones."""
    for module, name in THRESHOLDS.items():
        monkeypatch.setattr(module, name, 0)
    monkeypatch.setattr(onednn_linear, "BEATS_MKL", True)
