"""Compiled code is used only after it has matched the operations that it was compiled from."""

import pytest
import torch

import fxquant
from fxquant.accel.compiler import Kernel
from fxquant.accel.trial import Trial


def reference(x, total):
    total.add_(x.sum())
    return [2 * x]


def wrong_tail(x, total):
    (y,) = reference(x, total)
    return [y.index_fill_(0, torch.tensor(len(y) - 1), 0)]


def no_write(x, total):
    return [2 * x]


@pytest.mark.parametrize("compiled", [wrong_tail, no_write, lambda x, total: [reference(x, total)[0] * torch.nan]])
def test_wrong_code_never_runs_on_the_real_tensors(compiled):
    trial, x, total = Trial(reference, compiled, "kernel"), torch.ones(1000), torch.zeros(1)
    for _ in range(4):
        assert torch.equal(trial.function_for((x, total))(x, total)[0], 2 * x)
    assert trial.chosen is reference and total == 4000


def test_an_overflow_postpones_the_verdict():
    trial = Trial(reference, lambda *inputs: reference(*inputs), "kernel")
    for _ in range(5):
        assert trial.function_for((torch.full((9,), torch.nan), torch.zeros(1))) is reference
    assert trial.function_for((torch.ones(9), torch.zeros(1))) is trial.compiled


@torch.no_grad()
def test_a_kernel_that_is_compiled_wrongly_gives_the_right_result(monkeypatch, request):
    monkeypatch.setattr("torch._inductor.compile", lambda graph, *_: lambda *inputs: [graph(*inputs)[0].flip(0)])
    fxquant.set_kernel_mode("compiled")
    request.addfinalizer(lambda: fxquant.set_kernel_mode("auto"))
    kernel, x = Kernel(lambda x: x + 1), torch.randn(1 << 16)
    assert all(torch.equal(kernel(x), x + 1) for _ in range(5))
    assert len(kernel._shortcuts) == 1
