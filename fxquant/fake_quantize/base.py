"""What all fake quantizers share: an observer, two switches and a grid."""

from typing import Any, ClassVar

import torch
from torch import Tensor

from fxquant.fake_quantize.kernels import fake_quantize
from fxquant.observer.base import KeepsPrecision, Observer
from fxquant.scheme import SMALLEST_SCALE, Grid, QuantizeScheme

OPTIONAL_BUFFERS = ("gain", "offset", "inverse", "input_factor")


class FakeQuantize(KeepsPrecision):
    """Rounds float tensors to a grid and lets everything else through.

    A subclass overrides ``quantize`` and, if it keeps its step elsewhere than in ``scale``, ``grid`` and ``adopt``.
    Its options are keyword-only constructor arguments.

    An activation quantizer may have a ``gain`` per channel, by which it multiplies its input so that all channels
    fill the one grid. The weights of the layers after it undo that, or else it multiplies its result by ``inverse``.
    ``rescaling`` says which of the two the plan allows: "weights", "output" or None. With a gain it may add an
    ``offset``, which moves a one-sided tensor onto both halves of a symmetric grid. The layers' biases undo that.

    The switches are Python attributes, since reading a buffer would stall a GPU. The ``observer_enabled`` and
    ``fake_quant_enabled`` buffers carry them into and out of state dicts.
    """

    needs_calibration: ClassVar[bool] = True
    scheme_needs: ClassVar[dict[str, Any]] = {}  # What choosing this class sets in the scheme.
    scale: Tensor
    zero_point: Tensor
    gain: Tensor | None
    inverse: Tensor | None
    offset: Tensor | None
    input_factor: Tensor | None  # [channels]: equalization has multiplied the input by it, and the readers undo it.
    observer_enabled: Tensor
    fake_quant_enabled: Tensor

    def __init__(self, observer: Observer) -> None:
        super().__init__()
        self.activation_post_process = observer
        self.observing = self.quantizing = True
        self.observations = 0
        self.for_weight = False
        self.ceiling: float | None = None  # A value that the grid must not reach past, such as ReLU6's 6.
        self.deferred = False  # Whether the scale waits for ``refresh``, to search once and not once per batch.
        self.saturation: tuple[float, float] | None = None  # Beyond these values, its one reader gives the same.
        self.non_negative = False  # Whether the plan knows that of the input.
        self.dropped = False  # Whether dropout may take some reader's tensor off the grid.
        self.rescaling: str | None = None
        for name in OPTIONAL_BUFFERS:
            self.register_buffer(name, None)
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
        gain = self.gain
        if gain is not None:
            x = self.amplified(x)
        if self.observing or (self.quantizing and self.observations < self.activation_post_process.calls):
            self.observe(x)
        if self.quantizing:
            x = self.quantize(x)
        return x if gain is None or self.inverse is None else (x * self.inverse).to(x.dtype)

    def amplified(self, x: Tensor) -> Tensor:
        """What is rounded."""
        if self.gain is None:
            return x
        return (x * self.gain if self.offset is None else (x * self.gain).add_(self.offset)).to(x.dtype)

    def quantize(self, x: Tensor) -> Tensor:
        return fake_quantize(x, self.grid(), *self.learning(x))

    def learning(self, x: Tensor) -> tuple[Tensor | None, float]:
        """The parameter that takes the gradient of the grid's scale, if any, and a factor for that gradient."""
        return None, 1.0

    @property
    def is_settled(self) -> bool:
        """Whether a call only rounds to one grid of integers, so that a fused kernel can stand in for it."""
        overridden = type(self).quantize is not FakeQuantize.quantize or "quantize" in vars(self)
        if overridden or self.observing or not self.quantizing or self.gain is not None or "forward" in vars(self):
            return False
        observer = self.activation_post_process
        plain = observer.axis is None and observer.scheme.number == "int" and not observer.scheme.ties_up
        return plain and self.observations >= max(observer.calls, 1)

    @property
    def gives_codes(self) -> bool:
        """Whether the result is sure to be on a grid of at most 8-bit integers. A subclass or a probe may differ."""
        known = type(self).quantize is FakeQuantize.quantize or not self.needs_calibration
        rounds = known and "quantize" not in vars(self)
        return (
            self.quantizing and rounds and self.inverse is None and self.bitwidth <= 8 and self.scheme.number == "int"
        )

    @property
    def has_free_scale(self) -> bool:
        """Whether the grid is of integers, and follows whatever is written into ``scale``."""
        return type(self).grid is FakeQuantize.grid and self.scheme.number == "int" and not self.pot_scale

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
        if self.for_weight:
            if self.deferred and self.observations:
                return
            self.activation_post_process.reset()  # Earlier values of a weight say nothing of the present ones.
        self.activation_post_process(self.unsaturated(x))
        self.observations = min(self.observations + 1, self.activation_post_process.calls)
        if not self.deferred:
            self.refresh()

    def unsaturated(self, x: Tensor) -> Tensor:
        """An amplified input, with the values that need no room on the grid pulled in."""
        if self.saturation is None:
            return x
        low, high = self.saturation
        return x.detach().clamp(low, high) if self.gain is None else x.detach().clamp(low * self.gain, high * self.gain)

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
        self.gain = gain if self.gain is None else self.gain * gain
        if undone_here:
            self.inverse = 1 / gain if self.inverse is None else self.inverse / gain

    def enable_observer(self, enabled: bool = True) -> None:
        self.observing = enabled
        self.observer_enabled.fill_(enabled)

    def disable_observer(self) -> None:
        self.enable_observer(False)

    def enable_fake_quant(self, enabled: bool = True) -> None:
        self.quantizing = enabled
        self.fake_quant_enabled.fill_(enabled)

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
        self.observing = bool(state_dict.get(prefix + "observer_enabled", self.observing))
        self.quantizing = bool(state_dict.get(prefix + "fake_quant_enabled", self.quantizing))
        seen = state_dict.get(prefix + "activation_post_process.count", self.observations)
        self.observations = self.activation_post_process.calls if seen > 0 else 0
