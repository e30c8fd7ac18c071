"""HiSilicon NNIE's grid: a sign, and 128 magnitudes at 16 to the octave that end at the clip value."""

from typing import Any, ClassVar

from torch import Tensor

from fxquant.fake_quantize.base import FakeQuantize
from fxquant.fake_quantize.rounding import fake_quantize, with_gradient_of


class NNIEFakeQuantize(FakeQuantize):
    """The gradient is the identity, beyond the clip too."""

    scheme_needs: ClassVar[dict[str, Any]] = {"number": "log", "bit": 8, "symmetry": True, "unsigned": False}

    def quantize(self, x: Tensor) -> Tensor:
        return with_gradient_of(fake_quantize(x.detach(), self.grid()), x)
