"""A product of two activations, as in attention that is written out, which saves no operand that can be recomputed."""

import operator
from typing import Any

import torch
from torch import Tensor

from fxquant.accel.conditions import is_plain_float
from fxquant.accel.graphs import graph_pass
from fxquant.accel.recomputation import SavingContext, recomputation_of, restore, save, stand_in
from fxquant.accel.registry import fast_path
from fxquant.graph.region import Region
from fxquant.utils.lowering import lowers
from fxquant.utils.matmul import multiply_matrices


@fast_path("recomputed_matmul")
def applies(function: object, a: object, b: object) -> bool:
    if not (is_plain_float(a) and is_plain_float(b) and a.dim() > 1 and a.shape[:-2] == b.shape[:-2] and b.dim() > 1):
        return False
    return a.requires_grad and b.requires_grad and (recomputation_of(a) or recomputation_of(b)) is not None


class _Matmul(torch.autograd.Function):
    @staticmethod
    def forward(ctx: SavingContext[None], call: tuple[Any, ...], a: Tensor, b: Tensor) -> Tensor:
        function, *saved = call
        save(ctx, *saved)
        return function(a, b).detach()

    @staticmethod
    def backward(ctx: SavingContext[None], grad: Tensor) -> tuple[Tensor | None, ...]:
        a, b = (each.to(grad.dtype) for each in restore(ctx))
        return None, grad @ b.mT, a.mT @ grad


@lowers(multiply_matrices, when=applies)
def _multiply(function: object, a: Tensor, b: Tensor) -> Tensor:
    return _Matmul.apply((function, stand_in(a) or a, stand_in(b) or b), a, b)


def matmul(a: Tensor, b: Tensor) -> Tensor:
    return multiply_matrices(operator.matmul, a, b)


@graph_pass
def _replace_products(region: Region) -> None:
    for node in region.graph.nodes:
        if node.op == "call_function" and node.target in (operator.matmul, torch.matmul) and not node.kwargs:
            node.target = matmul
