"""The quantizer of integer weights in blocks, whose scales fitting may choose freely."""

from typing import Any

from torch import Tensor

from fxquant.fake_quantize.base import FakeQuantize
from fxquant.observer.base import Observer


class BlockFakeQuantize(FakeQuantize):
    """Keeps the scales that calibration or fitting has set. The gradient passes straight through inside the range."""

    # [inputs]: fitting has multiplied the weight's columns by it, and divided the parameters that make the input.
    column_scale: Tensor | None

    def __init__(self, observer: Observer) -> None:
        super().__init__(observer)
        self.register_buffer("column_scale", None)

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *args: Any) -> None:
        self.match_optional(state_dict, prefix, "column_scale")
        super()._load_from_state_dict(state_dict, prefix, *args)
