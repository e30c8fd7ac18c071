"""A scheme says which codes exist, and a grid says where they lie on the real line."""

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

import torch
from torch import Tensor

from fxquant.errors import ConfigError, unknown
from fxquant.formats import FORMATS, BlockScaled, NumberFormat

# A range below SMALLEST_SCALE is dead. It gets a step so much wider that all its codes are zero, which a runtime
# that derives weight scales by itself reproduces. Products of two such steps are still normal float32 values.
SMALLEST_SCALE = 2.0**-40
_DEAD_STEP = 2.0**-30


@dataclass(frozen=True)
class QuantizeScheme:
    """How a tensor is quantized: a number format, a width, and which elements share a scale.

    Symmetric codes span -2^(bit-1)..2^(bit-1)-1 with zero point 0, and ``symmetric_range`` drops the lowest one.
    Asymmetric codes span 0..2^bit-1 with a free zero point; ``unsigned`` is that span with zero point 0.
    ``number`` is "int", "fp8" (E4M3), "nvfp4", "mxfp8" or "log" (NNIE's). With ``block_size``, each run of so many
    weights along the input axis has its own scale. NVFP4 and MXFP8 have such blocks by themselves, for activations
    too. Integers are rounded half to even, or half up with ``ties_up``.
    With ``bounded_pairs``, two neighbouring int8 weights sum to 128 at most, so that x86 CPUs without VNNI multiply
    them exactly. None leaves that to the backend.
    A ``dynamic`` activation takes its range from its own values at each call: one asymmetric range for the tensor, or a
    symmetric one for each token (``per_token``) or for each run of ``block_size`` values along the last axis.
    """

    symmetry: bool = True
    per_channel: bool = False
    pot_scale: bool = False
    bit: int = 8
    symmetric_range: bool = False
    unsigned: bool = False
    number: str = "int"
    block_size: int = 0
    ties_up: bool = False
    bounded_pairs: bool | None = None
    dynamic: bool = False
    per_token: bool = False

    def __post_init__(self) -> None:
        if type(self.bit) is not int or not 2 <= self.bit <= 16:
            raise ConfigError(f"'bit' must be a whole number from 2 to 16, not {self.bit!r}.")
        for field in fields(self):
            value = getattr(self, field.name)
            if field.type in (bool, bool | None) and value not in (True, False, field.default):
                raise ConfigError(f"{field.name!r} must be True or False, not {value!r}.")

        if self.number not in FORMATS:
            raise unknown("number format", self.number, FORMATS)
        if (bit := self.format.bit) and (self.bit != bit or not self.signed):
            raise ConfigError(f"The {self.number!r} format is signed and symmetric, with {bit} bits. Set no other.")
        if type(self.block_size) is not int or self.block_size < 0:
            raise ConfigError(f"'block_size' must be a whole number, or 0 for none, not {self.block_size!r}.")
        if (size := self.format.block_size) and (self.block_size not in (0, size) or self.ties_up):
            raise ConfigError(
                f"The {self.number!r} format has blocks of {size}, and rounds ties to even. Set no other."
            )
        if size:
            object.__setattr__(self, "block_size", size)
        if self.dynamic or self.per_token:
            self._check_dynamic()

    def _check_dynamic(self) -> None:
        """Raise unless the scheme is one of the three that runtimes compute."""
        has_many = self.per_token or bool(self.block_size)
        needs = {"dynamic": True, "number": "int", "bit": 8, "symmetry": has_many}
        needs |= dict.fromkeys(("per_channel", "pot_scale", "unsigned", "ties_up"), False)
        needs |= {"block_size": 0} if self.per_token else {}
        if wrong := [f"{key!r} to {value!r}" for key, value in needs.items() if getattr(self, key) != value]:
            raise ConfigError(
                "Dynamic scales are for 8-bit integers: asymmetric for a whole tensor, and symmetric for a token or a "
                f"block. Set {' and '.join(wrong)}."
            )
        object.__setattr__(self, "symmetric_range", has_many)

    def updated(self, changes: Mapping[str, Any]) -> "QuantizeScheme":
        """Return this scheme with ``changes``. A format with its own blocks brings its sizes, and takes them away."""
        number = changes.get("number", self.number)
        new = FORMATS.get(number, self.format) if isinstance(number, str) else self.format
        swaps_blocks = new is not self.format and (new.block_size or self.format.block_size)
        implied: dict[str, Any] = {"bit": new.bit or 8, "block_size": 0} if swaps_blocks else {}
        if changes.get("dynamic") or changes.get("per_token"):
            implied |= {"dynamic": True, "per_token": False, "block_size": 0}
            implied["symmetry"] = bool(changes.get("per_token") or changes.get("block_size"))
        elif self.dynamic and changes.get("dynamic") is False:
            implied |= {"per_token": False, "block_size": 0, "symmetry": False, "symmetric_range": False}
        return replace(self, **{**implied, **changes})

    @property
    def format(self) -> NumberFormat:
        return FORMATS[self.number]

    @property
    def signed(self) -> bool:
        return self.symmetry and not self.unsigned

    @property
    def is_int8(self) -> bool:
        return self.signed and self.bit == 8 and self.format.is_integer

    @property
    def quant_min(self) -> int:
        return self.format.code_range(self.bit, self.signed, self.symmetric_range)[0]

    @property
    def quant_max(self) -> int:
        return self.format.code_range(self.bit, self.signed, self.symmetric_range)[1]

    def fit(self, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
        """Return the scale and zero point of the finest grid that covers ``low..high`` and zero, elementwise."""
        span = torch.maximum(-low, high) if self.symmetry else high.clamp(min=0) - low.clamp(max=0)
        scale = usable_scale(span / self.quant_max)
        if not self.format.takes_any_scale:
            scale = self.format.usable_scale(scale)
        elif self.pot_scale:
            scale = torch.exp2(scale.log2().ceil())
        if self.symmetry:
            return scale, torch.zeros_like(scale)
        return scale, (-low / scale).round().clamp(0, self.quant_max)

    def grid(self, scale: Tensor, zero_point: Tensor, axis: int | None) -> "Grid":
        low, high = self.format.code_range(self.bit, self.signed, self.symmetric_range)
        dynamic = self if self.dynamic else None
        return Grid(scale, zero_point, low, high, axis, self.number, 0, self.ties_up, dynamic=dynamic)

    def __str__(self) -> str:
        traits = [f"{'int' if self.signed else 'uint'}{self.bit}"]
        traits = traits if self.format.is_integer else [self.number]
        traits += ["asymmetric"] * (not self.symmetry) + ["dynamic"] * self.dynamic + ["per token"] * self.per_token
        if not self.format.block_size:
            traits += [f"in blocks of {self.block_size}"] if self.block_size else ["per channel"] * self.per_channel
        return " ".join(traits + ["power of two"] * self.pot_scale)


def usable_scale(scale: Tensor) -> Tensor:
    """Return ``scale`` with zero and vanishing entries made safe to divide by."""
    return scale.masked_fill(scale < SMALLEST_SCALE, _DEAD_STEP)


@dataclass(frozen=True)
class Grid:
    """The values ``scale * (code - zero_point)`` for integer codes in ``quant_min..quant_max``.

    ``scale`` and ``zero_point`` have shape [1], or [channels] along ``axis``.
    With ``block_size`` they have the weight's shape, with ``axis`` shorter by that factor. The codes of a format
    that is not integer are its values. Export and analysis know a quantizer only through its grid.

    NVFP4 and MXFP8 have a dynamic grid, whose ``scale`` is the whole tensor's. ``in_blocks`` gives the grid that one
    tensor then has, which keeps that scale as ``tensor_scale``. Integers have one if ``dynamic`` holds their scheme.
    Its ``scale`` then only says how large the tensor was in calibration.
    """

    scale: Tensor
    zero_point: Tensor
    quant_min: int
    quant_max: int
    axis: int | None = None
    number: str = "int"
    block_size: int = 0
    ties_up: bool = False
    tensor_scale: Tensor | None = None
    dynamic: QuantizeScheme | None = None
    length: int = 0  # Of a weight along ``axis``, where its last block may be short.

    @property
    def format(self) -> NumberFormat:
        return FORMATS[self.number]

    @property
    def is_dynamic(self) -> bool:
        """Whether a tensor, or the blocks along its last axis, take their scales from its values."""
        return self.dynamic is not None or (bool(self.format.block_size) and not self.block_size)

    def in_blocks(self, x: Tensor) -> "Grid":
        """Return the grid that ``x`` is rounded to: this one, unless it is dynamic."""
        if self.dynamic is not None:
            return self._fitted(self.dynamic, x.detach().float())
        number = self.format
        if self.block_size or not isinstance(number, BlockScaled):
            return self
        scale, top = number.block_scales(number.split(x.detach()).abs().amax(-1), self.scale), number.largest_code
        zero_point, axis = torch.zeros_like(scale), x.dim() - 1
        return Grid(scale, zero_point, -top, top, axis, self.number, number.block_size, tensor_scale=self.scale)

    def _fitted(self, scheme: QuantizeScheme, x: Tensor) -> "Grid":
        if not (scheme.per_token or scheme.block_size):
            return Grid(*scheme.fit(x.min().reshape(1), x.max().reshape(1)), self.quant_min, self.quant_max)
        size = scheme.block_size or x.shape[-1]
        blocks = split_blocks(x, size)
        scale, zero_point = scheme.fit(blocks.amin(-1), blocks.amax(-1))
        return Grid(scale, zero_point, self.quant_min, self.quant_max, x.dim() - 1, block_size=size, length=x.shape[-1])

    def trained_by(self, learned: Tensor | None, gradient_scale: float) -> "Grid":
        """Return the same grid, whose scale passes its gradient, times ``gradient_scale``, to ``learned.abs()``."""
        if learned is None:
            return self
        surrogate = learned.abs() * gradient_scale
        return replace(self, scale=self.scale + (surrogate - surrogate.detach()).reshape(self.scale.shape))

    def broadcast(self, rank: int) -> tuple[Tensor, Tensor, Tensor]:
        """Return the scale, and the lowest and highest code less the zero point, shaped for a tensor of ``rank``."""
        zero_point = self._spread(self.zero_point, rank)
        return self._spread(self.scale, rank), self.quant_min - zero_point, self.quant_max - zero_point

    def _spread(self, values: Tensor, rank: int) -> Tensor:
        if not self.block_size:
            return along(values, self.axis, rank)
        spread = values.repeat_interleave(self.block_size, self.axis)
        return spread.narrow(self.axis or 0, 0, self.length) if self.length else spread

    def codes(self, x: Tensor) -> Tensor:
        """Return the code of each element of ``x``: int32, or float for the formats that are not integers."""
        scale, low, high = self.broadcast(x.dim())
        codes = self.format.nearest((x / scale).clamp(low, high), self) + self._spread(self.zero_point, x.dim())
        return codes.to(torch.int32) if self.format.is_integer else codes


def split_blocks(x: Tensor, size: int) -> Tensor:
    """Return ``x`` with its last axis cut into [blocks, size]. Zeros, which widen no range, fill a short last block."""
    missing = -x.shape[-1] % size
    return (torch.nn.functional.pad(x, (0, missing)) if missing else x).unflatten(-1, (-1, size))


def along(values: Tensor, axis: int | None, rank: int) -> Tensor:
    """Return a vector reshaped to lie along ``axis`` of a tensor of ``rank``."""
    shape = [1] * rank
    if axis is not None:
        shape[axis] = -1
    return values.reshape(shape)
