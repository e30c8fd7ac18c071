"""Preparing freezes nothing that lies outside the model, and leaves the process as it was."""

import builtins
import random
import signal
import threading
import time

import numpy as np
import pytest
import torch
from torch import nn

import fxquant
from tests.helpers import Residual, calibrated, images, snr

SHARED = random.Random(0)
DRAWS = {
    "numpy generator": lambda self: self.numpy.random(),
    "torch generator": lambda self: torch.rand((), generator=self.torch),
    "python generator": lambda self: self.python.random(),
    "global generator": lambda self: SHARED.random(),
    "random": lambda self: random.random(),
    "numpy.random": lambda self: np.random.rand(),
    "torch.rand": lambda self: torch.rand(()),
}
MODES = {
    "gradients": (lambda self: torch.is_grad_enabled(), torch.no_grad),
    "inference": (lambda self: torch.is_inference_mode_enabled(), torch.inference_mode),
    "autocast": (lambda self: torch.is_autocast_enabled("cpu"), lambda: torch.autocast("cpu")),
}


class Asks(nn.Module):
    def __init__(self, ask):
        super().__init__()
        self.layer, self.ask = nn.Linear(4, 4), ask
        self.numpy, self.torch, self.python = np.random.default_rng(0), torch.Generator(), random.Random(0)

    def forward(self, x):
        return self.layer(x) + self.ask(self)


@pytest.mark.parametrize("draw", DRAWS)
def test_draws_stay_random(draw):
    prepared = calibrated(Asks(DRAWS[draw]), batch=(x := torch.randn(8, 4)))
    assert len({prepared(x).sum().item() for _ in range(5)}) == 5


@pytest.mark.parametrize("mode", MODES)
def test_modes_are_asked_in_every_call(mode):
    ask, switch = MODES[mode]
    prepared = calibrated(model := Asks(ask), batch=(x := torch.randn(8, 4)))
    assert snr(model(x), prepared(x)) > 25
    with switch():
        assert snr(model(x), prepared(x)) > 25


def prepare():
    return fxquant.prepare_by_platform(Residual(), "tensorrt")


def torch_state():
    patched = nn.Module.__call__, nn.Module.__getattr__, nn.Module.__getattribute__, builtins.isinstance
    return patched, torch.is_grad_enabled()


def test_other_threads_notice_nothing():
    model, x, stop = Residual().eval(), images(1), threading.Event()
    before, expected, plan, results, drawn, plans = (
        torch_state(),
        model(x),
        str(fxquant.get_plan(prepare())),
        [],
        [],
        [],
    )

    def work():
        while not stop.is_set():
            results.append(torch.equal(model(x), expected))
            drawn.append(random.random())
        results.append("ended")

    threads = [threading.Thread(target=work), threading.Thread(target=lambda: plans.extend(prepare() for _ in "abc"))]
    for thread in threads:
        thread.start()
    plans += [prepare() for _ in range(3)]
    threads[1].join()
    stop.set()
    threads[0].join()
    assert set(results) == {True, "ended"} and len(set(drawn)) == len(drawn)
    assert [str(fxquant.get_plan(each)) for each in plans] == [plan] * 6 and torch_state() == before


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_an_interrupt_leaves_torch_as_it_was(request):
    class Interrupts(Residual):
        def forward(self, x):
            signal.raise_signal(signal.SIGINT)
            time.sleep(0.05)
            return super().forward(x)

    before = torch_state()
    if threading.current_thread() is not threading.main_thread():
        pytest.skip("Only the main thread gets signals.")
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background jobs ignore it.
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, earlier))
    with pytest.raises(KeyboardInterrupt):
        fxquant.prepare_by_platform(Interrupts(), "tensorrt")
    assert torch_state() == before and prepare()(images()).shape == (4, 10)
