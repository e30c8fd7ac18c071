"""Compiled code is trusted on a device only once it has given the result of the torch operations that it came from."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from fxquant.utils.logger import logger

_Graph = Callable[..., Sequence[Tensor]]
# Activations differ in their last bit, so that a few values round the other way. A sum that cancels shows that most.
_TOLERANCE, _TOLERANCE_OF_ONE_SUM = 2e-3, 2e-2
_MOST_FAILURES = 3


class Trial:
    """Runs the reference until the compiled form has matched it, and for good once that has failed several times."""

    def __init__(self, reference: _Graph, compiled: _Graph, name: str) -> None:
        self.reference, self.compiled, self.name = reference, compiled, name
        self.chosen: _Graph | None = None
        self.failures = 0

    def function_for(self, inputs: Sequence[object]) -> _Graph:
        """Return the form to run. While the trial lasts, this runs both on copies and waits for the device."""
        if self.chosen is None:
            expected = _outcome(self.reference, inputs)
            if any(each.isnan().any() for each in expected):
                return self.reference  # A step that has overflowed proves nothing.
            if all(map(_is_close, _outcome(self.compiled, inputs), expected)):
                self.chosen = self.compiled
            elif (failures := self.failures + 1) < _MOST_FAILURES:
                self.failures = failures
            else:
                logger.warning("The compiled kernel %r gives wrong results here, so it runs uncompiled.", self.name)
                self.chosen = self.reference
        return self.chosen or self.reference


def _outcome(function: _Graph, inputs: Sequence[object]) -> list[Tensor]:
    """Return the results of a call on copies of the inputs, and then those copies, into which it may have written."""
    copies = [_copy(each) if isinstance(each, Tensor) else each for each in inputs]
    return [each for each in (*function(*copies), *copies) if isinstance(each, Tensor)]


def _copy(x: Tensor) -> Tensor:
    """Return a copy with the same strides, gaps and repeats included."""
    span = 1 + sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
    return x.as_strided((span,), (1,)).clone().as_strided(x.shape, x.stride())


def _is_close(actual: Tensor, expected: Tensor) -> bool:
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return False
    tolerance = _TOLERANCE if expected.numel() > 1 else _TOLERANCE_OF_ONE_SUM
    tolerance += torch.finfo(expected.dtype).eps if expected.is_floating_point() else 0
    error = (actual.float() - expected).masked_fill_(actual == expected, 0)
    return bool(error.norm() <= tolerance * expected.float().nan_to_num(posinf=0, neginf=0).norm())
