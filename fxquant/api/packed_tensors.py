"""How a packed checkpoint stores tensors. Its metadata has, under "packed", three dicts by the names of the state:

    narrow    a tensor with few values: {dtype, shape, bits, levels}. The file has a flat uint8 tensor of indices into
              the levels, lowest bits first. If "levels" is a number, they are the integers from that one up.
    weights   a weight for which the file has codes: {dtype, axis, block_size, factors}. It is
                  (codes - NAME:zero_point) * NAME:scale * NAME:factor0 * NAME:factor1 ...
              but for the elements at the flat indices NAME:places, which are NAME:values. The scale and the zero
              point are flat, by block with ``axis`` moved last, or else by channel along ``axis``.
    ranges    a weight's quantizer whose observer is taken to have seen the ends of the grid: [lowest, highest code]

Codes stand under their weight's name, so that a program which knows none of this fails on their shape.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fxquant.scheme import along

_WIDTHS = (0, 1, 2, 4, 8, 16)
_SHORTEST = 64  # A shorter tensor would gain less than its entry takes.
_MOST_LEVELS = 256
RANGE = ("activation_post_process.min_val", "activation_post_process.max_val")
type Entry = dict[str, Any]


@dataclass(frozen=True, eq=False)
class PackedWeight:
    """A weight as codes. The header of this file gives the formula."""

    codes: Tensor
    scale: Tensor
    zero_point: Tensor
    factors: tuple[Tensor, ...]
    axis: int | None
    block_size: int
    dtype: torch.dtype
    places: Tensor | None = None
    values: Tensor | None = None

    def spread(self, x: Tensor) -> Tensor:
        """Return a vector with an element for each scale in a shape that multiplies the codes."""
        if not self.block_size or self.axis is None:
            return along(x, self.axis, self.codes.dim())
        *rows, length = self.codes.movedim(self.axis, -1).shape
        return x.reshape(*rows, -1).repeat_interleave(self.block_size, -1)[..., :length].movedim(-1, self.axis)

    def weight(self) -> Tensor:
        weight = (self.codes - self.spread(self.zero_point)) * self.spread(self.scale)
        for factor in self.factors:
            weight = weight * factor
        weight = weight.to(self.dtype).contiguous()
        if self.places is not None and self.values is not None:
            weight.view(-1)[self.places] = self.values
        return weight

    def keeping(self, original: Tensor, where: Tensor) -> "PackedWeight":
        """Return the weight that has the values of ``original`` where a mask says so."""
        places = where.flatten().nonzero()[:, 0].to(torch.int32 if where.numel() < 1 << 31 else torch.int64)
        return replace(self, places=places, values=original.flatten()[places])

    def stored(self, name: str) -> tuple[dict[str, Tensor], Entry]:
        parts = {"scale": self.scale, "zero_point": self.zero_point, "places": self.places, "values": self.values}
        parts |= {f"factor{index}": factor for index, factor in enumerate(self.factors)}
        tensors = {name: self.codes} | {f"{name}:{part}": x for part, x in parts.items() if x is not None}
        layout = {"axis": self.axis, "block_size": self.block_size, "factors": len(self.factors)}
        return tensors, {"dtype": _name(self.dtype), **layout}

    @classmethod
    def taken_from(cls, tensors: dict[str, Tensor], name: str, entry: Entry) -> "PackedWeight":
        """Undo ``stored``, and take the parts out of ``tensors``."""
        scale, zero_point = (tensors.pop(f"{name}:{part}") for part in ("scale", "zero_point"))
        factors = tuple(tensors.pop(f"{name}:factor{index}") for index in range(entry["factors"]))
        exact = (tensors.pop(f"{name}:{part}", None) for part in ("places", "values"))
        dtype = getattr(torch, entry["dtype"])
        return cls(tensors[name], scale, zero_point, factors, entry["axis"], entry["block_size"], dtype, *exact)


def narrowed(x: Tensor, always: bool = False) -> tuple[Tensor, Entry] | None:
    """Return the bytes and the entry of a tensor, or None if it has too many values for those to be shorter."""
    if x.numel() < _SHORTEST and not always:
        return None
    flat = x.flatten()
    levels: int | list[float]
    if not x.is_floating_point() or (flat % 1 == 0).all():
        levels, count = int(flat.min()), int(flat.max()) - int(flat.min()) + 1
        indices = flat.long() - levels
    else:
        found, indices = flat.unique(return_inverse=True)
        levels, count = found[:_MOST_LEVELS].tolist(), len(found)
        if count > min(_MOST_LEVELS, x.numel() if always else x.numel() // 16) or not found.isfinite().all():
            return None
    bits = next((bits for bits in _WIDTHS if count <= 1 << bits), None)
    if bits is None:
        return None
    if bits > 8:
        indices = torch.stack([indices & 255, indices >> 8], 1).flatten()
    data = indices.to(torch.uint8) if bits else flat.new_empty(0, dtype=torch.uint8)
    if 0 < bits < 8:
        groups = F.pad(data, (0, -len(data) % (8 // bits))).reshape(-1, 8 // bits)
        data = (groups << _shifts(bits)).sum(1, dtype=torch.uint8)
    return data, {"dtype": _name(x.dtype), "shape": list(x.shape), "bits": bits, "levels": levels}


def widened(data: Tensor, entry: Entry) -> Tensor:
    """Undo ``narrowed``."""
    bits, levels, count, dtype = entry["bits"], entry["levels"], math.prod(entry["shape"]), entry["dtype"]
    if bits > 8:
        indices = data[0::2].long() + (data[1::2].long() << 8)
    elif bits:
        indices = ((data[:, None] >> _shifts(bits)) & ((1 << bits) - 1)).flatten()[:count].long()
    else:
        indices = data.new_zeros(count, dtype=torch.int64)
    values = indices.add_(levels) if isinstance(levels, int) else data.new_tensor(levels, dtype=torch.float64)[indices]
    return values.to(getattr(torch, dtype)).reshape(entry["shape"])


def unpacked(tensors: Mapping[str, Tensor], packed: Mapping[str, Any], aliases: Mapping[str, str]) -> dict[str, Tensor]:
    """Return the state dict that the tensors of a file stand for, whether it is packed or not."""
    narrow, weights = packed.get("narrow", {}), packed.get("weights", {})
    state = {
        name: x if name in weights or name not in narrow else widened(x, narrow[name]) for name, x in tensors.items()
    }
    state |= {alias: state[name] for alias, name in aliases.items() if ":" in alias and name in state}
    for name, entry in weights.items():
        state[name] = widened(state[name], narrow[name])
        state[name] = PackedWeight.taken_from(state, name, entry).weight()
    for path, ends in packed.get("ranges", {}).items():
        scale, zero_point = state[f"{path}.scale"].abs(), state[f"{path}.zero_point"]
        state |= {f"{path}.{name}": (code - zero_point) * scale for name, code in zip(RANGE, ends, strict=True)}
    parts = tuple(f"{name}:" for name in weights)
    return state | {alias: state[name] for alias, name in aliases.items() if not alias.startswith(parts)}


def _shifts(bits: int) -> Tensor:
    return torch.arange(0, 8, bits, dtype=torch.uint8, device="cpu")


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
