"""The Triton code of the kernels, assembled for an H100 and interpreted. These tests stand in for a GPU."""

import re

import pytest
import torch

if torch.cuda.is_available():
    pytest.skip("the kernels themselves run here", allow_module_level=True)
pytest.importorskip("triton")
if not torch.backends.cuda.is_built():
    pytest.skip("needs a build of torch for CUDA", allow_module_level=True)

from fxquant.accel.compiler import Kernel
from tests.gpu.triton_source import Call, Program, assert_matches_eager, calls_in_a_step
from tests.helpers import Residual, images, lively

INEXACT_DIVISION = re.compile(r"\bdiv\.(full|approx)")


def test_each_kernel_of_a_step_assembles_and_matches_its_eager_form():
    calls = calls_in_a_step(lively(Residual()), images(4))
    calls.sort(key=lambda call: sum(map(torch.is_tensor, call.args)))
    fullest = {call.kernel: call for call in calls}
    assert len(fullest) >= 3
    for call in fullest.values():
        program = Program(call)
        for forms in program.assembled():
            assert ".target sm_90" in forms["ptx"] and forms["cubin"].startswith(b"\x7fELF")
            # Such a division would move values across ties.
            assert "cvt.rni" not in forms["ptx"] or not INEXACT_DIVISION.search(forms["ptx"]), str(call)
        assert_matches_eager(program)


def test_launches_are_counted_and_a_wrong_result_is_noticed():
    def centred(x):
        return (x.float() - x.amax(0).float().flip(0)).to(x.dtype)

    x = torch.randn(100, 40).bfloat16()
    program = Program(Call(kernel := Kernel(centred), (x,)))
    assert program.launches == 2  # The second needs all of the first one's result.
    assert torch.equal(program.interpreted(x), centred(x))
    kernel.eager = lambda x: 1.05 * centred(x)
    with pytest.raises(AssertionError, match="differ"):
        assert_matches_eager(program)
