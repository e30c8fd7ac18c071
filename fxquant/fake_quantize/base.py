"""What all fake quantizers share: an observer, two switches and a grid."""

from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor

from fxquant.fake_quantize.kernels import fake_quantize
from fxquant.observer.base import KeepsPrecision, Observer
from fxquant.observer.masks import SENTINEL, Masks, find_sentinels
from fxquant.scheme import SMALLEST_SCALE, Grid, QuantizeScheme
from fxquant.utils.replicas import original_of, untracked

OPTIONAL_BUFFERS = ("smoothing_scale", "offset", "inverse_smoothing_scale", "input_factor", "holds_mask")
_FAR = 2.0**20  # So many steps lie beyond any grid.


class FakeQuantize(KeepsPrecision):
    """Rounds float tensors to a grid and lets everything else through.

    A subclass overrides ``quantize`` and, if it keeps its step elsewhere than in ``scale``, ``grid`` and ``adopt``.
    Its options are keyword-only constructor arguments.

    An activation quantizer may have a ``gain`` per channel, by which it multiplies its input so that all channels
    fill the one grid. The weights of the layers after it undo that, or else it multiplies its result by ``inverse``.
    ``rescaling`` says which of the two the plan allows: "weights", "output" or None. With a gain it may add an
    ``offset``, which moves a one-sided tensor onto both halves of a symmetric grid. The layers' biases undo that.

    A mask's sentinels never reach the observer. Where rounding would unmask them, the quantizer is ``bypassed``:
    it leaves its tensor in float, whatever the switches say.

    The switches are Python attributes, since reading a buffer would stall a GPU. The ``observer_enabled`` and
    ``fake_quant_enabled`` buffers carry them into and out of state dicts.
    """

    needs_calibration: ClassVar[bool] = True
    scheme_needs: ClassVar[dict[str, Any]] = {}  # What choosing this class sets in the scheme.
    # What evaluation does instead of taking a range from its first input, if calibration did not come here.
    without_range: "Callable[[FakeQuantize, Tensor], Tensor] | None" = None
    scale: Tensor
    zero_point: Tensor
    smoothing_scale: Tensor | None
    inverse_smoothing_scale: Tensor | None
    offset: Tensor | None
    input_factor: Tensor | None  # [channels]: equalization has multiplied the input by it, and the readers undo it.
    holds_mask: Tensor | None  # It exists if the quantizer is bypassed, and carries that into state dicts.
    mask_seen: Tensor | None  # Whether the data has shown a mask, where only the data can tell.
    observer_enabled: Tensor
    fake_quant_enabled: Tensor

    def __init__(self, observer: Observer) -> None:
        super().__init__()
        self.activation_post_process = observer
        self._observing = self.quantizing = True
        self.observations = 0
        self.masks = Masks.UNLIKELY
        self.for_weight = False
        self.ceiling: float | None = None  # A value that the grid must not reach past, such as ReLU6's 6.
        self.deferred = False  # Whether the scale waits for ``refresh``, to search once and not once per batch.
        self.saturation: tuple[float, float] | None = None  # Beyond these values, its one reader gives the same.
        self.non_negative = False  # Whether the plan knows that of the input.
        self.dropped = False  # Whether dropout may take some reader's tensor off the grid.
        self.rescaling: str | None = None
        for name in OPTIONAL_BUFFERS:
            self.register_buffer(name, None)
        self.register_buffer("mask_seen", None, persistent=False)
        self.register_buffer("scale", torch.ones_like(observer.min_val))
        self.register_buffer("zero_point", torch.zeros_like(observer.min_val))
        self.register_buffer("observer_enabled", torch.ones(1, dtype=torch.uint8))
        self.register_buffer("fake_quant_enabled", torch.ones(1, dtype=torch.uint8))

    def forward(self, x: Any, on_grid: bool = False) -> Any:
        """``on_grid`` marks a tensor that this quantizer has rounded already, or a rearrangement of one."""
        if on_grid:
            return x
        if not isinstance(x, Tensor) or not x.is_floating_point():
            if not self.observations and not torch.compiler.is_compiling():
                self.requires_grad_(False)  # DDP waits for a gradient of every parameter that may have one.
            return x
        if not x.numel():
            return x
        if self.without_range and self.quantizing and not (self.observations or self.observing or self.training):
            return self.without_range(self, x)
        gain = self.smoothing_scale
        if gain is not None:
            x = self.amplified(x)
        if self._observing or (self.quantizing and self.observations < self.activation_post_process.calls):
            self._look_at(x)
        if self.quantizing and self.observations:  # Until a finite batch has come, there is no grid.
            rounded = self.quantize(self._within_reach(x))
            undecided = self._observing and self.mask_seen is not None
            x = torch.where(self.mask_seen[0] > 0, x, rounded) if undecided else rounded  # type: ignore[index]
        elif torch.is_grad_enabled() and (self.quantizing or self.bypassed):
            for parameter in self.parameters():  # DDP waits for a gradient of every parameter.
                x = x + 0 * parameter.sum()
        return (
            x
            if gain is None or self.inverse_smoothing_scale is None
            else (x * self.inverse_smoothing_scale).to(x.dtype)
        )

    def _look_at(self, x: Tensor) -> None:
        if not self.is_replica:
            self.observe(x)
            return
        with original_of(self) as original:
            writer = untracked(original)
            writer.observe(x.detach().to(original.zero_point.device))
            original.observations = self.observations = writer.observations
            original.quantizing = self.quantizing = writer.quantizing
            own = untracked(self)
            for name in (*original._parameters, "scale", "zero_point", "mask_seen"):
                if (value := getattr(writer, name)) is not None:
                    getattr(own, name).copy_(value)

    def _within_reach(self, x: Tensor) -> Tensor:
        """Return ``x`` with infinities and sentinels pulled in, for the formulas that would turn them into NaN."""
        if self.for_weight or self._uses_kernel or "quantize" in vars(self):
            return x
        far = (self.grid().scale.amax() * _FAR).clamp(max=torch.finfo(x.dtype).max)
        return x.clamp(-far, far)

    @property
    def _uses_kernel(self) -> bool:
        scheme = self.activation_post_process.scheme
        return type(self).quantize is FakeQuantize.quantize and scheme.format.is_integer and not scheme.ties_up

    def amplified(self, x: Tensor) -> Tensor:
        """What is rounded."""
        if self.smoothing_scale is None:
            return x
        return (x * self.smoothing_scale if self.offset is None else (x * self.smoothing_scale).add_(self.offset)).to(
            x.dtype
        )

    def quantize(self, x: Tensor) -> Tensor:
        return fake_quantize(x, self.grid(), *self.learning(x))

    def learning(self, x: Tensor) -> tuple[Tensor | None, float]:
        """The parameter that takes the gradient of the grid's scale, if any, and a factor for that gradient."""
        return None, 1.0

    @property
    def is_settled(self) -> bool:
        """Whether a call only rounds to one grid of integers, so that a fused kernel can stand in for it."""
        overridden = not self._uses_kernel or "quantize" in vars(self) or "forward" in vars(self)
        if overridden or self._observing or not self.quantizing or self.smoothing_scale is not None:
            return False
        observer = self.activation_post_process
        return observer.axis is None and self.observations >= max(observer.calls, 1)

    @property
    def gives_codes(self) -> bool:
        """Whether the result is sure to be on a grid of at most 8-bit integers. A subclass or a probe may differ."""
        known = type(self).quantize is FakeQuantize.quantize or not self.needs_calibration
        rounds = known and "quantize" not in vars(self)
        return (
            self.quantizing
            and rounds
            and self.inverse_smoothing_scale is None
            and self.bitwidth <= 8
            and self.scheme.format.is_integer
        )

    @property
    def has_free_scale(self) -> bool:
        """Whether the grid is of integers, and follows whatever is written into ``scale``."""
        return type(self).grid is FakeQuantize.grid and self.scheme.format.is_integer and not self.pot_scale

    def grid(self) -> Grid:
        """The grid in force, detached. An optimizer may have left ``scale`` negative or off the powers of two."""
        observer = self.activation_post_process
        scheme, scale = observer.scheme, self.scale.detach().abs()
        if scheme.pot_scale:
            scale = torch.exp2(scale.clamp_(min=SMALLEST_SCALE).log2().round())
        else:
            scale = scale.clamp_(SMALLEST_SCALE, self.ceiling and self.ceiling / scheme.quant_max)
        return scheme.grid(scale, self.zero_point.round(), observer.axis)

    def observe(self, x: Tensor) -> None:
        observer = self.activation_post_process
        if not self.for_weight:
            values, sentinels = self._without_sentinels(x)
            observer(values)
            if sentinels is not None and self.mask_seen is not None:
                self.mask_seen.masked_fill_(sentinels.any() & values.isfinite().all(), 1)
        elif self.deferred and self.observations:
            return
        else:
            observer.restart_with(x)  # Earlier values of a weight say nothing of the present ones.
        if self.observations < observer.calls:
            # Only these first calls wait for the device to say whether all batches so far were rejected.
            unknown = torch.compiler.is_compiling() or observer.count.is_meta
            if unknown or not (observer.rejected.item() and not observer.count.item()):
                self.observations += 1
        if not self.deferred:
            self.refresh()
        if not self._observing:  # No switch will end this calibration.
            self._read_masks()

    def unsaturated(self, x: Tensor) -> Tensor:
        """Return an amplified input with the values that need no room on the grid pulled in, and sentinels as 0."""
        return self._without_sentinels(x)[0]

    def _without_sentinels(self, x: Tensor) -> tuple[Tensor, Tensor | None]:
        x = x.detach()
        if self.saturation is not None:
            low, high = self.saturation
            x = (
                x.clamp(low, high)
                if self.smoothing_scale is None
                else x.clamp(low * self.smoothing_scale, high * self.smoothing_scale)
            )
        sentinels = find_sentinels(x, self.masks)
        x = x if sentinels is None else x.masked_fill(sentinels, 0)
        return x.masked_fill(x.abs() >= SENTINEL, 0) if self.masks is Masks.KEPT else x, sentinels

    def expect(self, masks: Masks) -> None:
        """Take what the plan knows of masks in the input."""
        self.masks = masks
        self.mask_seen = self.zero_point.new_zeros(1) if masks is Masks.POSSIBLE else None
        if masks is Masks.KEPT:
            self._bypass()

    @property
    def bypassed(self) -> bool:
        """Whether the tensor stays in float because it holds a mask."""
        return self._buffers.get("holds_mask") is not None

    def _bypass(self) -> None:
        with torch.inference_mode(False):
            self.holds_mask = torch.ones(1, dtype=torch.uint8, device=self.zero_point.device)
        self.quantizing = False

    def _read_masks(self) -> None:
        """Bypass the quantizer if the data has shown a mask, or only the zeros of one that masks nothing."""
        if self.mask_seen is None or self.bypassed or self.mask_seen.is_meta or not self.observations:
            return
        observer = self.activation_post_process
        if self.mask_seen.item() or not (observer.min_val.any() or observer.max_val.any()):
            self._bypass()

    def refresh(self) -> None:
        """Set the scale and zero point from the observer."""
        with torch.no_grad():
            self.adopt(*self.activation_post_process.calculate_qparams())

    def adopt(self, scale: Tensor, zero_point: Tensor) -> None:
        """Take a grid for one's own. A subclass also sets whatever it trains."""
        self.scale.copy_(scale)
        self.zero_point.copy_(zero_point)

    def set_range(self, low: Tensor, high: Tensor) -> None:
        """Fit the grid to ``low..high``, and let the observer start afresh from there."""
        self.activation_post_process.reset()
        for _ in range(self.activation_post_process.calls):
            self.activation_post_process(torch.stack([low, high]))
        with torch.no_grad():
            self.adopt(*(each.reshape(-1) for each in self.scheme.fit(low, high)))

    def amplify(self, gain: Tensor, undone_here: bool = False) -> None:
        """Add a gain, shaped to broadcast against the input."""
        self.smoothing_scale = gain if self.smoothing_scale is None else self.smoothing_scale * gain
        if undone_here:
            self.inverse_smoothing_scale = (
                1 / gain if self.inverse_smoothing_scale is None else self.inverse_smoothing_scale / gain
            )

    @property
    def observing(self) -> bool:
        """Whether the observer is on. Turning it off reads from the device what it has found."""
        return self._observing

    @observing.setter
    def observing(self, enabled: bool) -> None:
        if self._observing and not enabled:
            self._read_masks()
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

    @property
    def calibrated(self) -> bool:
        return self.observations > 0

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

    def extra_repr(self) -> str:
        return f"{self.scheme}, observing={self.observing}, quantizing={self.quantizing}"

    def _save_to_state_dict(self, *args: Any) -> None:
        # Averaging the buffers, as an EMA of the model does, can truncate a 1 to 0.
        self.observer_enabled.fill_(self.observing)
        self.fake_quant_enabled.fill_(self.quantizing)
        super()._save_to_state_dict(*args)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        self.match_optional(state_dict, prefix, *OPTIONAL_BUFFERS)
        super()._load_from_state_dict(state_dict, prefix, *args)
        self._observing = bool(state_dict.get(prefix + "observer_enabled", self.observing))
        self.quantizing = bool(state_dict.get(prefix + "fake_quant_enabled", self.quantizing))
        seen = state_dict.get(prefix + "activation_post_process.count", self.observations)
        self.observations = self.activation_post_process.calls if seen > 0 else 0
