"""The base class of all fake quantizers: it observes a tensor, keeps a grid for it, and rounds to that grid."""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor

from fxquant.fake_quantize.rounding import fake_quantize, rounds_half_to_even
from fxquant.fake_quantize.scale_steps import guard_scale
from fxquant.fake_quantize.smoothing import SMOOTHING_BUFFERS, Smoothing
from fxquant.fake_quantize.switched import Switched
from fxquant.observer.base import Observer
from fxquant.observer.masks import SENTINEL, Masks, find_sentinels
from fxquant.scheme import SMALLEST_SCALE, Grid
from fxquant.utils.lowering import lowerable
from fxquant.utils.padding import padded, zero_padding
from fxquant.utils.replicas import original_of, untracked

_STEPS_BEYOND_ANY_GRID = 2.0**20


class FakeQuantize(Switched, Smoothing):
    """Rounds float tensors to a grid and lets everything else through.

    A subclass overrides ``quantize`` and, if it keeps its step elsewhere than in ``scale``, ``grid`` and ``adopt``.
    Its options are keyword-only constructor arguments.
    """

    needs_calibration: ClassVar[bool] = True
    scheme_needs: ClassVar[dict[str, Any]] = {}  # The keys of the scheme that choosing this class sets.
    # If calibration did not reach the quantizer, evaluation calls this instead of taking a range from its input.
    without_range: "Callable[[FakeQuantize, Tensor], Tensor] | None" = None
    scale: Tensor
    zero_point: Tensor

    def __init__(self, observer: Observer) -> None:
        super().__init__(observer)
        self.for_weight = False
        self.ceiling: float | None = None  # A value that the grid must not reach past, such as ReLU6's 6.
        self.deferred = False  # Whether the scale waits for ``refresh``, to search once and not once per batch.
        self.saturation: tuple[float, float] | None = None  # Beyond these values, its one reader gives the same.
        self.non_negative = False  # Whether the plan knows that the input is never negative.
        self.dropped = False  # Whether dropout may take some reader's tensor off the grid.
        self.register_buffer("scale", torch.ones_like(observer.min_val))
        self.register_buffer("zero_point", torch.zeros_like(observer.min_val))
        self.register_buffer("dynamic_scales", None)  # It carries a dynamic scheme into state dicts.
        self._note_scheme()
        guard_scale(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._buffers.setdefault("dynamic_scales", None)
        guard_scale(self)

    @lowerable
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
        if self.smoothing_scale is None:
            return self._observe_and_round(x)
        y, inverse = self._observe_and_round(self.smoothed(x)), self.inverse_smoothing_scale
        return y if inverse is None else (y * inverse).to(y.dtype)

    def quantize(self, x: Tensor) -> Tensor:
        """Return ``x`` rounded to the grid, with the gradients of this method."""
        return fake_quantize(x, self.grid(), *self.learning(x))

    def learning(self, x: Tensor) -> tuple[Tensor | None, float]:
        """Return the parameter that takes the gradient of the grid's scale, if any, and the gradient scale."""
        return None, 1.0

    def grid(self) -> Grid:
        """Return the grid in force, detached. An optimizer may leave ``scale`` negative or off the powers of two."""
        observer = self.activation_post_process
        scheme, scale = observer.scheme, self.scale.detach().abs()
        if scheme.pot_scale:
            scale = torch.exp2(scale.clamp_(min=SMALLEST_SCALE).log2().round())
        else:
            scale = scale.clamp_(SMALLEST_SCALE, self.ceiling and self.ceiling / scheme.quant_max)
        return scheme.grid(scale, self.zero_point.round(), observer.axis)

    def adopt(self, scale: Tensor, zero_point: Tensor) -> None:
        """Make this scale and zero point the grid. A subclass also sets whatever it trains."""
        self.scale.copy_(scale)
        self.zero_point.copy_(zero_point)

    def change_scheme(self, changes: Mapping[str, Any]) -> None:
        """Make an activation's scales dynamic or static, by the keys of a scheme. Its range must then be set again."""
        self.activation_post_process.scheme = self.scheme.updated(changes)
        self._note_scheme()

    def observe(self, x: Tensor) -> None:
        """Give ``x`` to the observer, without the sentinels of a mask, and update the grid unless it is deferred."""
        observer = self.activation_post_process
        if not self.for_weight:
            values, sentinels = self._without_sentinels(x)
            padding = padded(values) if observer.axis in (None, -1) else None
            observer(values if padding is None else values[~padding])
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
            self._bypass_if_masked()

    def refresh(self) -> None:
        """Set the scale and zero point from the observer."""
        with torch.no_grad():
            self.adopt(*self.activation_post_process.calculate_qparams())

    def set_range(self, low: Tensor, high: Tensor) -> None:
        """Fit the grid to ``low..high``, and let the observer start afresh from there."""
        self.activation_post_process.reset()
        for _ in range(self.activation_post_process.calls):
            self.activation_post_process(torch.stack([low, high]))
        with torch.no_grad():
            self.adopt(*(each.reshape(-1) for each in self.scheme.fit(low, high)))

    def unsaturated(self, x: Tensor) -> Tensor:
        """Return a smoothed input as the observer gets it: clamped to ``saturation``, sentinels and padding 0."""
        return zero_padding(self._without_sentinels(x)[0])

    @property
    def has_standard_rounding(self) -> bool:
        """Whether the class rounds to integers by the formulas of ``rounding.py`` and does nothing else."""
        return type(self).quantize is FakeQuantize.quantize and rounds_half_to_even(self.scheme)

    @property
    def has_free_scale(self) -> bool:
        """Whether the grid is of integers, and follows whatever is written into ``scale``."""
        scheme = self.scheme
        is_free = scheme.format.is_integer and not (scheme.pot_scale or scheme.dynamic)
        return type(self).grid is FakeQuantize.grid and is_free

    def extra_repr(self) -> str:
        return f"{self.scheme}, observing={self.observing}, quantizing={self.quantizing}"

    def _note_scheme(self) -> None:
        scheme = self.scheme
        with torch.inference_mode(False):
            noted = torch.tensor([scheme.per_token, scheme.block_size], device=self.zero_point.device)
        self.dynamic_scales = noted if scheme.dynamic else None

    def _observe_and_round(self, x: Tensor) -> Tensor:
        if self._observing or (self.quantizing and self.observations < self.activation_post_process.calls):
            if self.is_replica:
                self._observe_in_original(x)
            else:
                self.observe(x)
        if self.quantizing and self.observations:  # Until a finite batch has come, there is no grid.
            y = self.quantize(self._without_infinities(x))
            if self._observing and self.mask_seen is not None:  # The bypass is decided when the observer stops.
                y = torch.where(self.mask_seen[0] > 0, x, y)
            return self._with_idle_parameters(y) if self.scheme.dynamic else y
        return self._with_idle_parameters(x) if self.quantizing or self.bypassed else x

    def _with_idle_parameters(self, x: Tensor) -> Tensor:
        """Return ``x`` with a gradient of zero for each parameter, since DDP waits for one."""
        for parameter in self.parameters() if torch.is_grad_enabled() else ():
            x = x + 0 * parameter.sum()
        return x

    def _observe_in_original(self, x: Tensor) -> None:
        """Let the module that this DataParallel replica stands for observe ``x``, and copy its grid."""
        with original_of(self) as original:
            writer = untracked(original)
            writer.observe(x.detach().to(original.zero_point.device))
            original.observations = self.observations = writer.observations
            original.quantizing = self.quantizing = writer.quantizing
            own = untracked(self)
            for name in (*original._parameters, "scale", "zero_point", "mask_seen"):
                if (value := getattr(writer, name)) is not None:
                    getattr(own, name).copy_(value)

    def _without_infinities(self, x: Tensor) -> Tensor:
        """Return ``x`` with infinities and sentinels clamped, for the formulas that would turn them into NaN."""
        has_own_scales = self.scheme.block_size or self.scheme.dynamic
        if self.for_weight or self.has_standard_rounding or has_own_scales or "quantize" in vars(self):
            return x
        far = (self.grid().scale.amax() * _STEPS_BEYOND_ANY_GRID).clamp(max=torch.finfo(x.dtype).max)
        return x.clamp(-far, far)

    def _without_sentinels(self, x: Tensor) -> tuple[Tensor, Tensor | None]:
        """Return the values to observe, and where ``x`` holds sentinels."""
        x = x.detach()
        if self.saturation is not None:
            (low, high), factor = self.saturation, self.smoothing_scale
            x = x.clamp(low, high) if factor is None else x.clamp(low * factor, high * factor)
        sentinels = find_sentinels(x, self.masks)
        x = x if sentinels is None else x.masked_fill(sentinels, 0)
        return x.masked_fill(x.abs() >= SENTINEL, 0) if self.masks is Masks.KEPT else x, sentinels

    def _adopt_scheme(self, noted: Tensor | None) -> None:
        per_token, block_size = (0, 0) if noted is None else noted.round().int().tolist()
        self.change_scheme({"dynamic": noted is not None, "per_token": bool(per_token), "block_size": block_size})

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *args: Any) -> None:
        self.match_optional(state_dict, prefix, *SMOOTHING_BUFFERS, "holds_mask", "dynamic_scales")
        if self.dynamic_scales is not None or self.scheme.dynamic:  # The state decides, since `quantize` chooses.
            self._adopt_scheme(state_dict.get(prefix + "dynamic_scales", self.dynamic_scales))
        super()._load_from_state_dict(state_dict, prefix, *args)
