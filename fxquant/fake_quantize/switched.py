"""A quantizer's observer with its scheme, the two switches, and the bypass for masks that overrides them."""

from typing import Any

import torch
from torch import Tensor

from fxquant.observer.base import KeepsPrecision, Observer
from fxquant.observer.masks import Masks
from fxquant.scheme import QuantizeScheme


class Switched(KeepsPrecision):
    """The part of a fake quantizer that holds the observer, and decides whether a call observes and whether it rounds.

    The switches ``observing`` and ``quantizing`` are Python attributes, since reading a buffer would stall a GPU.
    The ``observer_enabled`` and ``fake_quant_enabled`` buffers carry them into and out of state dicts.

    Where rounding would undo an attention mask, the quantizer is ``bypassed``: it leaves its tensor in float,
    whatever the switches say.
    """

    observer_enabled: Tensor
    fake_quant_enabled: Tensor
    holds_mask: Tensor | None  # It exists if the quantizer is bypassed, and carries that into state dicts.
    mask_seen: Tensor | None  # Whether the data has shown a mask, where only the data can tell.

    def __init__(self, observer: Observer) -> None:
        super().__init__()
        self.activation_post_process = observer
        self._observing = self.quantizing = True
        self.observations = 0  # Counts the finite inputs of the first forward pass, and then stops.
        self.masks = Masks.UNLIKELY
        self.register_buffer("holds_mask", None)
        self.register_buffer("mask_seen", None, persistent=False)
        self.register_buffer("observer_enabled", torch.ones(1, dtype=torch.uint8))
        self.register_buffer("fake_quant_enabled", torch.ones(1, dtype=torch.uint8))

    @property
    def scheme(self) -> QuantizeScheme:
        return self.activation_post_process.scheme

    @property
    def axis(self) -> int | None:
        return self.activation_post_process.axis

    @property
    def quant_min(self) -> int:
        return self.scheme.quant_min

    @property
    def quant_max(self) -> int:
        return self.scheme.quant_max

    @property
    def bitwidth(self) -> int:
        return self.scheme.bit

    @property
    def pot_scale(self) -> bool:
        return self.scheme.pot_scale

    @property
    def ch_axis(self) -> int:
        """The channel axis as MQBench gives it: -1 means per tensor."""
        return -1 if self.axis is None else self.axis

    @property
    def qscheme(self) -> torch.qscheme:
        if self.axis is None:
            return torch.per_tensor_symmetric if self.scheme.symmetry else torch.per_tensor_affine
        return torch.per_channel_symmetric if self.scheme.symmetry else torch.per_channel_affine

    @property
    def calibrated(self) -> bool:
        return self.observations > 0

    @property
    def observing(self) -> bool:
        """Whether the observer is on. Turning it off reads from the device whether it has found a mask."""
        return self._observing

    @observing.setter
    def observing(self, enabled: bool) -> None:
        if self._observing and not enabled:
            self._bypass_if_masked()
        self._observing = enabled

    def enable_observer(self, enabled: bool = True) -> None:
        if enabled:
            self.activation_post_process.rejected.zero_()
            if self.masks is Masks.KEPT:  # A state dict may have come with a range for this tensor.
                self._bypass()
        self.observing = enabled
        self.observer_enabled.fill_(enabled)

    def disable_observer(self) -> None:
        self.enable_observer(False)

    def enable_fake_quant(self, enabled: bool = True) -> None:
        self.quantizing = enabled and not self.bypassed
        self.fake_quant_enabled.fill_(self.quantizing)

    def disable_fake_quant(self) -> None:
        self.enable_fake_quant(False)

    def expect(self, masks: Masks) -> None:
        """Take note of what the plan knows about masks in the input."""
        self.masks = masks
        self.mask_seen = self.activation_post_process.min_val.new_zeros(1) if masks is Masks.POSSIBLE else None
        if masks is Masks.KEPT:
            self._bypass()

    @property
    def bypassed(self) -> bool:
        """Whether the tensor stays in float because it holds a mask."""
        return self._buffers.get("holds_mask") is not None

    def _bypass(self) -> None:
        with torch.inference_mode(False):
            self.holds_mask = torch.ones_like(self.observer_enabled)
        self.quantizing = False

    def _bypass_if_masked(self) -> None:
        """Bypass the quantizer if the data has shown a mask, or only the zeros of one that masks nothing."""
        if self.mask_seen is None or self.bypassed or self.mask_seen.is_meta or not self.observations:
            return
        observer = self.activation_post_process
        if self.mask_seen.item() or not (observer.min_val.any() or observer.max_val.any()):
            self._bypass()

    def _save_to_state_dict(self, *args: Any) -> None:
        # Averaging the buffers, as an EMA of the model does, can truncate a 1 to 0.
        self.observer_enabled.fill_(self.observing)
        self.fake_quant_enabled.fill_(self.quantizing)
        super()._save_to_state_dict(*args)

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *args: Any) -> None:
        super()._load_from_state_dict(state_dict, prefix, *args)
        self._observing = bool(state_dict.get(prefix + "observer_enabled", self.observing))
        self.quantizing = bool(state_dict.get(prefix + "fake_quant_enabled", self.quantizing))
        seen = state_dict.get(prefix + "activation_post_process.count", self.observations)
        self.observations = self.activation_post_process.calls if seen > 0 else 0
