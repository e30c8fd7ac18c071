"""Recomputes the attention weights in the backward pass.

They are by far the largest tensors of a transformer, and torch's fused float attention does not save them either.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from fxquant.accel import recomputation
from fxquant.accel.conditions import may_skip, only_rounds
from fxquant.accel.recomputation import Recomputation, SavingContext, is_large_float, stand_in
from fxquant.accel.registry import fast_path
from fxquant.fake_quantize import FakeQuantize
from fxquant.fake_quantize.rounding import fake_quantize
from fxquant.nn.attention import AttentionOptions, attend
from fxquant.utils.lowering import lowers, reference_of

_Function = Callable[..., Tensor]
_StandIns = list[Recomputation | None]


@fast_path("recomputed_attention")
def applies(quantizer: FakeQuantize, options: AttentionOptions, query: Tensor, *others: Tensor | None) -> bool:
    worth_it = query.requires_grad and is_large_float(query)
    return worth_it and not options.dropout_p and may_skip(quantizer) and only_rounds(quantizer)


class _Recomputed(torch.autograd.Function):
    """Returns ``function(*inputs)``, and saves only the inputs or their stand-ins."""

    @staticmethod
    def forward(
        ctx: SavingContext[_Function], function: _Function, stand_ins: _StandIns, *inputs: Tensor | None
    ) -> Tensor:
        ctx.state = function
        recomputation.save(ctx, *(instead or each for instead, each in zip(stand_ins, inputs, strict=True)))
        return function(*inputs)

    @staticmethod
    def backward(ctx: SavingContext[_Function], grad: Tensor) -> tuple[Tensor | None, ...]:
        inputs = recomputation.restore(ctx)
        return None, None, *recomputation.gradients_of(ctx.state, inputs, ctx.needs_input_grad[2:], grad)


@lowers(attend, when=applies)
def _attend(quantizer: FakeQuantize, options: AttentionOptions, query: Tensor, *others: Tensor | None) -> Tensor:
    grid = quantizer.grid()

    def run(learned: Tensor | None, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
        def quantize(x: Tensor) -> Tensor:
            return fake_quantize(x, grid, learned, quantizer.learning(x)[1])

        return reference_of(attend)(quantize, options, query, key, value, mask)

    inputs = quantizer.learning(query)[0], query, *others
    return _Recomputed.apply(run, [stand_in(each) for each in inputs], *inputs)
