"""A product gets the same plan in a graph as in untraced code, and every backend file is registered."""

import pkgutil

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxquant
from fxquant.custom_quantizer import backends


class Products(nn.Module):
    def __init__(self, traceable):
        super().__init__()
        self.traceable, self.layer = traceable, nn.Linear(8, 6)
        self.rows, self.columns = nn.Parameter(torch.randn(12, 6)), nn.Parameter(torch.randn(12, 4))
        self.kernel = nn.Parameter(torch.randn(5, 3, 1))

    def forward(self, x):
        if not self.traceable and not len(x):
            return x
        x = F.conv_transpose1d(F.linear(self.layer(x), self.rows) @ self.columns, self.kernel).tanh()
        return F.scaled_dot_product_attention(x, x, x) @ x.transpose(1, 2)


@pytest.mark.parametrize(
    ("backend", "config"),
    [
        *((name, None) for name in ("tensorrt", "onnxruntime", "snpe")),
        ("qdq", {"extra_qconfig_dict": {"weight_only": True, "w_qscheme": {"bit": 4, "block_size": 4}}}),
        ("qdq", {"extra_quantizer_dict": {"exclude_attention": True, "exclude_function_type": [F.linear]}}),
        ("qdq", {"layers": {"layer": {"w_qscheme": {"bit": 3}, "a_qscheme": {"bit": 5}}}}),
    ],
)
def test_a_graph_and_untraced_code_get_the_same_decisions(backend, config):
    def decisions(traceable):
        model = fxquant.prepare_by_platform(Products(traceable), backend, config, example_inputs=torch.randn(2, 5, 8))
        plan = fxquant.get_plan(model)
        assert bool(plan.untraced) != traceable and len(plan.ops) == 6
        fields = ("kind", "weight", "activation", "axis", "channels", "reason", "quantizes_result")
        return sorted(str([getattr(op, name) for name in fields]) for op in plan.ops)

    assert decisions(traceable=True) == decisions(traceable=False)


def test_every_backend_in_a_file_has_its_type():
    modules = [getattr(backends, each.name) for each in pkgutil.iter_modules(backends.__path__)]
    tables = {each for module in modules for each in vars(module).values() if isinstance(each, backends.Backend)}
    assert tables == set(map(backends.get_backend, backends.BackendType))
