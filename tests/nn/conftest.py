import pytest

import fxquant.nn  # noqa: F401
from fxquant.accel import chain, fused_norm, integer, product, recipes


@pytest.fixture
def no_size_limits(monkeypatch):
    """Small tensors take the paths that pay only on large ones."""
    limits = [(recipes, "_SMALL"), (fused_norm, "_LARGE"), (chain, "_FEW"), (integer, "_PRODUCTS")]
    for module, name in [*limits, (product, "_LARGE_MATRIX")]:
        monkeypatch.setattr(module, name, 0)
