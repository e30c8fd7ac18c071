"""The matching of kernels, on graphs that are neither torch's nor ONNX's."""

import subprocess
import sys

import pytest

from fxquant.fusion_rules import TENSORRT_QDQ, TENSORRT_TABLE, FusionMatcher, same_grid_operands
from fxquant.kinds import Kind


class Graph:
    """Reads "c conv x; r relu c" as: c is the convolution of x, and r the ReLU of c. The tensor k is a constant."""

    def __init__(self, text):
        steps = (step.split() for step in text.split(";"))
        self.steps = {result: (Kind(kind), operands) for result, kind, *operands in steps}

    def kind(self, tensor):
        return self.steps.get(tensor, (None, []))[0]

    def operands(self, tensor):
        return self.steps.get(tensor, (None, []))[1]

    def readers(self, tensor):
        return [each for each in self.steps if tensor in self.operands(each)]

    def is_constant(self, tensor):
        return tensor == "k"


def kernel(text, rules=TENSORRT_TABLE, takes_sum=True):
    graph = Graph(f"c conv x; {text}")
    matcher = FusionMatcher(graph, rules, [each for each in graph.steps if graph.kind(each) is Kind.CONV])
    found = matcher.kernel("c", lambda *_: takes_sum, lambda each: each == "g")
    return "".join((*found.inner, found.output)), found.skip


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("b add k c; n batch_norm b k; s add x n; r relu s; m mul r k; o add m k; z relu o", ("cbnsrmo", "x")),
        ("g activation c; m mul c g", ("cgm", None)),
        ("d conv x; s add c d", ("cs", "d")),
        ("d conv x; s add d c", ("c", None)),
        ("r relu c; s add r c", ("c", None)),
        ("r relu c; s add r x", ("cr", None)),
        ("m mul c x", ("c", None)),
    ],
)
def test_a_kernel_takes_each_step_that_alone_reads_the_one_before(text, expected):
    assert kernel(text) == expected


def test_a_sum_follows_an_activation_only_in_a_qdq_graph():
    assert kernel("r relu c; s add r x", TENSORRT_QDQ) == ("crs", "x")


def test_a_declined_sum_ends_the_kernel():
    assert kernel("s add c x; r relu s", takes_sum=False) == ("c", None)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("y relu x", "x"),
        ("y reshape x z", "x"),
        ("y concat x k z", "xz"),
        ("m matmul x k; y add k m", "m"),
        ("y add x k", ""),
        ("y select x", ""),
        ("y avg_pool x", ""),
    ],
)
def test_a_grid_passes_back_only_where_rounding_commutes(text, expected):
    assert same_grid_operands(Graph(text), TENSORRT_TABLE, "y") == list(expected)


def test_the_rules_need_neither_torch_nor_onnx():
    code = "import sys, fxquant.fusion_rules; assert not {'torch', 'onnx'} & sys.modules.keys()"
    subprocess.run([sys.executable, "-c", code], check=True)
