import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxquant
from fxquant.custom_quantizer.backends import get_backend
from fxquant.custom_quantizer.rules import highest_precision
from fxquant.errors import ConfigError
from fxquant.nn import QuantizedWeights


class Front(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("filters", torch.randn(8, 8))
        self.mix = nn.Parameter(torch.randn(8, 8))
        self.linear = nn.Linear(8, 8)

    def forward(self, x):
        return self.linear(F.linear(x @ self.filters, self.mix))


def prepared(layers, backend="qdq"):
    return fxquant.prepare_by_platform(nn.Sequential(Front(), nn.Linear(8, 4)), backend, {"layers": layers})


def reasons(layers):
    return {op.name: op.reason for op in fxquant.get_plan(prepared(layers)).float_ops}


def test_each_operation_is_excluded_alone_by_its_name():
    model = prepared({})
    names = [op.name for op in fxquant.get_plan(model).ops]
    assert names == ["0.matmul", "0.linear()", "0.linear", "1"]
    assert {each.owner for each in model.modules() if isinstance(each, QuantizedWeights)} == set(names)
    for name in names:
        assert reasons({name: {"exclude": "it is delicate"}}) == {name: "it is delicate"}


def test_a_pattern_that_matches_modules_leaves_their_parents_functions_alone():
    assert list(reasons({"0.*": {"exclude": True}})) == ["0.linear"]
    assert list(reasons({"*.matmul*": {"exclude": True}})) == ["0.matmul"]
    assert list(reasons({"0": {"exclude": True}, "0.matmul": {"exclude": False}})) == ["0.linear()", "0.linear"]


def test_an_operation_takes_settings_of_its_own():
    plan = fxquant.get_plan(prepared({"0.matmul": {"w_qscheme": {"bit": 16}, "a_qscheme": {"bit": 12}}}))
    assert [(op.weight.scheme.bit, op.activation.scheme.bit) for op in plan.ops] == [(16, 12), (8, 8), (8, 8), (8, 8)]


@pytest.mark.parametrize(
    ("layers", "message"),
    [
        ({"0.matmull": {"exclude": True}}, "matches no layer or operation.*'0.matmul'"),
        ({"7.matmul@forward": {"exclude": True}}, "matches no layer or operation"),
        ({"1": {"exclude": "no"}}, "True, False or a reason"),
    ],
)
def test_mistakes_are_refused(layers, message):
    with pytest.raises(ConfigError, match=message):
        prepared(layers)


def test_the_highest_precision_is_one_that_the_backend_runs():
    found = {name: highest_precision(get_backend(name), "why") for name in ("tensorrt_dla", "snpe", "vitis")}
    wide = {"w_qscheme": {"bit": 16}, "a_qscheme": {"bit": 16}}
    assert found == {"tensorrt_dla": {"exclude": "why"}, "snpe": wide, "vitis": None}
    assert fxquant.get_plan(prepared({"0.matmul": wide}, "snpe")).ops[0].activation.scheme.bit == 16
