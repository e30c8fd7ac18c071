"""What embeddings and recurrent layers share: weights that a file stores as integers, with scales for each row."""

import math
from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from fxquant.fake_quantize import FakeQuantize, TrackingFakeQuantize
from fxquant.nn.weights import Operands, QuantizedWeights


@dataclass(frozen=True, eq=False)
class StoredMatrix:
    """The matrix ``(codes - zero_point) * scale * column_scale``.

    ``scale`` and ``zero_point`` are [rows, blocks], with one block if ``block_size`` is 0.
    """

    codes: Tensor
    scale: Tensor
    zero_point: Tensor
    quant_min: int
    quant_max: int
    block_size: int = 0
    column_scale: Tensor | None = None

    @classmethod
    def of(cls, made: Operands, row_axis: int = 0, column_scale: Tensor | None = None) -> "StoredMatrix":
        """Return the codes of a rounded weight whose rows lie along ``row_axis``."""
        grid = made.weight_grid
        assert grid is not None
        dtype = torch.int8 if grid.quant_min < 0 else torch.uint8
        codes = grid.codes(made.weight.detach()).to(dtype).movedim(row_axis, 0).contiguous()
        scale, zero_point = (
            x.movedim(row_axis, 0) if grid.block_size else x.reshape(-1, 1).expand(len(codes), 1)
            for x in (grid.scale, grid.zero_point.to(dtype))
        )
        return cls(codes, scale, zero_point, grid.quant_min, grid.quant_max, grid.block_size, column_scale)

    def values(self, rows: Tensor | slice = slice(None)) -> Tensor:
        """Return the given rows in float32."""
        scale, zero_point = self.scale[rows], self.zero_point[rows].float()
        if self.block_size:
            length = self.codes.shape[1]
            scale, zero_point = (x.repeat_interleave(self.block_size, -1)[..., :length] for x in (scale, zero_point))
        y = (self.codes[rows].float() - zero_point) * scale
        return y if self.column_scale is None else y * self.column_scale


class StoredWeights(nn.Module):
    """Mixed into the user's own module. Each row of a weight is rounded to the grid that spans it at that moment.

    So there are no ranges to keep, and ``weight_fake_quant`` holds only the scheme and the switches.
    """

    weight_fake_quant: FakeQuantize
    owner: str  # The name by which a config selects the module.

    @abstractmethod
    def takes(self, function: Callable[..., object], args: Sequence[object]) -> bool:
        """Return whether a call of torch in the module's own code is one that reads its stored weights."""

    @abstractmethod
    def call(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Return the result of a call that the module ``takes``."""

    def rounds(self) -> bool:
        """Return whether the weights are rounded now."""
        return self.weight_fake_quant.quantizing

    def note_call(self) -> None:
        """Remember that the model uses the module, and does not only read its weights."""
        quantizer = self.weight_fake_quant
        if not quantizer.observations and not torch.compiler.is_compiling():
            quantizer.observations = 1
            quantizer.activation_post_process.count.fill_(1)

    def rounded_rows(self, rows: Tensor) -> Operands:
        """Return a matrix rounded by the module's own scheme."""
        quantizer = tracking_copy(self.weight_fake_quant, rows)
        return QuantizedWeights(quantizer, 0, 0, self.owner).quantize_operands(rows, None, None)


def stored_modules(model: nn.Module) -> list[StoredWeights]:
    """Return the quantized embeddings and recurrent layers that ``model`` has called."""
    return [each for each in model.modules() if isinstance(each, StoredWeights) and each.weight_fake_quant.calibrated]


def tracking_copy(quantizer: FakeQuantize, rows: Tensor) -> FakeQuantize:
    """Return a tracking quantizer for ``rows``, however many they are. Its calls leave ``quantizer`` as it is."""
    count = len(rows) * math.ceil(rows.shape[1] / (quantizer.scheme.block_size or rows.shape[1]))
    scale = rows.new_empty(count, dtype=torch.float32)
    return _copy_with(quantizer, {"scale": scale, "zero_point": torch.empty_like(scale)})


def copy_for_rows(quantizer: FakeQuantize, weight: Tensor, ids: Tensor, rows: Tensor) -> FakeQuantize | None:
    """Return a quantizer that rounds ``rows``, which are ``weight[ids]``, as ``quantizer`` does in the whole weight.

    Return None if their grids depend on the other rows too, or are yet to be chosen.
    """
    if quantizer.axis is None:
        return None
    if isinstance(quantizer, TrackingFakeQuantize):
        return tracking_copy(quantizer, rows)
    if not (quantizer.needs_calibration and quantizer.calibrated) or quantizer.observing:
        return None
    tensors = (*quantizer.named_parameters(recurse=False), *quantizer.named_buffers(recurse=False))
    by_row = {name: x.reshape(len(weight), -1) for name, x in tensors if x.shape == quantizer.scale.shape}
    return _copy_with(quantizer, {name: x[ids].flatten() for name, x in by_row.items()})


def _copy_with(quantizer: FakeQuantize, tensors: dict[str, Tensor]) -> FakeQuantize:
    """Return a shallow copy that only rounds, and has ``tensors`` in place of its own."""
    copy = object.__new__(type(quantizer))
    calls = quantizer.activation_post_process.calls
    vars(copy).update(vars(quantizer), _observing=False, quantizing=True, observations=calls, **tensors)
    return copy
