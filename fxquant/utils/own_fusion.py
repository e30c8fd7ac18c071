"""Keeps a model's own folding of BN, as YOLO models have it, away from the prepared model.

Their ``fuse`` rewrites each convolution's weight and deletes the BN behind it. The grids were made for the old weights,
and a traced layer would go on applying the BN. Nothing is lost without it, since the export has no BN either way.
"""

import inspect
from collections.abc import Callable

from torch import nn

from fxquant.errors import ConfigError


def fusion_overrides(cls: type) -> dict[str, Callable[..., object]]:
    """Return the methods that a prepared module of the class ``cls`` gets in place of its own."""
    overrides: dict[str, Callable[..., object]] = {}
    code = getattr(inspect.unwrap(getattr(cls, "fuse", len)), "__code__", None)
    if code is not None and "fuse_conv_and_bn" in code.co_names:
        overrides["fuse"] = _leave_as_it_is
    if hasattr(cls, "forward_fuse"):
        overrides["__delattr__"] = _keep_own_children
    return overrides


def _leave_as_it_is(self: nn.Module, *args: object, **kwargs: object) -> nn.Module:
    return self


def _keep_own_children(self: nn.Module, name: str) -> None:
    """Stop the fusion of a float model around a prepared part, and one by hand."""
    if name in ("bn", "conv1") and name in self._modules:
        raise ConfigError(
            f"This {type(self).__name__} is prepared, and fusing it has spoilt its weights. Load it again. Then leave "
            "the fusion out, or fuse the float model before you prepare it."
        )
    nn.Module.__delattr__(self, name)
