"""The quantized embedding. Only the rows that are looked up are rounded.

A table that is tied to a quantized head has no grid of its own. It reads the head's codes, so that a file stores them
once. With s the smoothing scale of the head's input:

    head's weight = round(W / s)        table = round(W / s) * s
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fxquant.fake_quantize import FakeQuantize
from fxquant.nn.stored import StoredMatrix, StoredWeights, copy_for_rows
from fxquant.nn.weights import Operands, QuantizedWeights
from fxquant.utils.modules import uncompiled, user_class


class Head(NamedTuple):
    """A product whose weight is a table, with the quantizer of its input."""

    weights: QuantizedWeights
    source: FakeQuantize | None
    bias: Tensor | None = None

    def operands(self, weight: Tensor) -> Operands:
        """Return the whole table as the product reads it."""
        return self.weights.quantize_operands(weight.movedim(0, self.weights.output_axis), self.bias, self.source)

    def column_scale(self, weight: Tensor) -> Tensor | None:
        """Return the factor that turns the product's weight back into the table, if there is one."""
        ones = weight.new_ones(1, weight.shape[1], dtype=torch.float32).movedim(0, self.weights.output_axis)
        rescaled = self.weights.rescaled(ones, self.source)
        return None if rescaled is ones else 1 / rescaled.flatten()

    def rounded(self, weight: Tensor, ids: Tensor, rows: Tensor) -> Tensor:
        """Return ``rows``, which are ``weight[ids]``, on the product's grid."""
        own, axis = self.weights, self.weights.output_axis
        if (quantizer := copy_for_rows(own.weight_fake_quant, weight, ids, rows)) is None:
            y = self.operands(weight).weight.movedim(axis, 0)[ids]
        else:
            part = QuantizedWeights(quantizer, own.bias_bit, axis, own.owner)
            part.training, bias = own.training, None if self.bias is None else self.bias[ids]
            y = part.quantize_operands(rows.movedim(0, axis), bias, self.source).weight.movedim(axis, 0)
        factor = self.column_scale(weight)
        return y if factor is None else (y * factor).to(rows.dtype)


class QuantizedEmbedding(StoredWeights):
    """Mixed into an ``nn.Embedding``. A subclass's forward stays Python, and its lookups come to ``look_up`` too."""

    weight: Tensor
    find_head: "Callable[[QuantizedEmbedding], Head | None] | None" = None

    def forward(self, *args: Any, **kwargs: Any) -> object:
        forward = user_class(self).forward
        return (type(self)._embed if forward is nn.Embedding.forward else forward)(self, *args, **kwargs)

    def _embed(self, input: Tensor) -> Tensor:
        own = vars(self)
        options = (own[name] for name in ("padding_idx", "max_norm", "norm_type", "scale_grad_by_freq", "sparse"))
        return self.call(F.embedding, input, self.weight, *options)

    def takes(self, function: Callable[..., object], args: Sequence[object]) -> bool:
        if function is F.embedding:
            return args[1] is self.weight
        if function is not Tensor.__getitem__ or args[0] is not self.weight:
            return False
        index = args[1]
        return isinstance(index, slice) or (isinstance(index, Tensor) and index.dtype in (torch.int32, torch.int64))

    def call(self, function: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
        """Return the result of ``F.embedding`` on the table, or of indexing its rows."""
        gather = functools.partial(function, *args, **kwargs)
        self.note_call()
        if not self.rounds():
            return gather()
        ids = args[0] if function is F.embedding else args[1]
        if isinstance(ids, slice):
            ids = torch.arange(len(self.weight), device=self.weight.device)[ids]
        return uncompiled(self.look_up)(ids, gather)

    def look_up(self, ids: Tensor, gather: Callable[[], Tensor]) -> Tensor:
        """Return the rounded rows of ``ids``. ``gather`` gives them in float, with the gradient that the user chose."""
        found = gather()
        if not found.numel():
            return found
        rows, head = found.reshape(-1, found.shape[-1]), self.head()
        if head is None:
            return self.rounded_rows(rows).weight.reshape(found.shape)
        device = head.weights.weight_fake_quant.zero_point.device  # A replica of DataParallel has the original's head.
        rounded = head.rounded(self.weight, ids.flatten().to(device), rows.to(device))
        return rounded.to(found.device).reshape(found.shape)

    def head(self) -> Head | None:
        """Return the product whose codes the table reads, if there is one."""
        head = self.find_head and self.find_head(self)
        if head is None or not (quantizer := head.weights.weight_fake_quant).quantizing:
            return None
        return head if quantizer.scheme.format.is_integer and quantizer.bitwidth <= 8 else None

    @torch.no_grad()
    def stored(self) -> StoredMatrix:
        """Return the whole table as a file holds it."""
        if (head := self.head()) is None:
            return StoredMatrix.of(self.rounded_rows(self.weight))
        return StoredMatrix.of(head.operands(self.weight), head.weights.output_axis, head.column_scale(self.weight))
