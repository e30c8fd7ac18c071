"""An operation that does almost none of the work and causes most of the error stays in float."""

import pytest
import torch
from torch import nn

import fxquant
from tests.helpers import export, run, snr


class Spectrum(nn.Module):
    """A filterbank before a logarithm, on power that spans many decades."""

    def __init__(self):
        super().__init__()
        self.register_buffer("filters", torch.eye(16).repeat_interleave(2, 0))
        self.body = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 4))

    def forward(self, power):
        return self.body(torch.log(power @ self.filters + 1e-6))


def power(count):
    return torch.randn(count, 32).mul(3).exp()


def quantized(model, batches, backend="tensorrt", config=None, **options):
    return fxquant.quantize(model.eval(), batches, backend, config, progress=False, **options)


def in_float(model):
    return {op.name: op.reason for op in fxquant.get_plan(model).float_ops}


@pytest.mark.parametrize("backend", ["tensorrt", "onnxruntime", "openvino"])
def test_a_filterbank_stays_in_float_in_the_plan_the_file_and_the_config(backend, tmp_path):
    model, x = Spectrum(), power(32)
    result = quantized(model, power(128).split(32), backend)
    assert list(in_float(result)) == ["matmul"] and "most of the error" in in_float(result)["matmul"]
    assert fxquant.get_accuracy(result)["plain_snr_db"]["output"] < 5
    assert snr(model(x), run(export(result, tmp_path, x).onnx, x) if backend == "onnxruntime" else result(x)) > 30
    assert in_float(fxquant.prepare_by_platform(model, backend, fxquant.get_config(result))) == in_float(result)


def test_a_soft_argmax_stays_in_float():
    class Keypoints(nn.Module):
        def __init__(self):
            super().__init__()
            self.body = nn.Sequential(nn.Conv2d(3, 16, 3, padding=1), nn.ReLU(), nn.Conv2d(16, 4, 3, padding=1))
            self.register_buffer("places", torch.cartesian_prod(*[torch.arange(32.0)] * 2))

        def forward(self, x):
            return (10 * self.body(x)).flatten(2).softmax(-1) @ self.places

    model, x = Keypoints(), torch.randn(24, 3, 32, 32)
    result = quantized(model, x[8:].split(4))
    assert list(in_float(result)) == ["matmul"] and snr(model(x[:8]), result(x[:8])) > 35


def test_a_backend_without_float_uses_its_widest_type_or_says_so(caplog):
    model, batches = Spectrum(), power(128).split(32)
    result = quantized(model, batches, "snpe")
    accuracy, product = fxquant.get_accuracy(result), fxquant.get_plan(result).ops[0]
    assert product.activation.scheme.bit == 16 and not in_float(result) and "widest type" in accuracy["notes"][0]
    assert accuracy["snr_db"]["output"] > accuracy["plain_snr_db"]["output"] + 10
    for backend in ("PPLCUDA", "PPLW8A16"):
        assert not in_float(quantized(model, batches, backend)) and f"{backend} has neither float" in caplog.text


def test_what_the_config_says_of_an_operation_stands(caplog):
    result = quantized(Spectrum(), power(128).split(32), config={"layers": {"matmul": {"a_qscheme": {"bit": 8}}}})
    assert not in_float(result) and "far from the float one" in caplog.text


def test_max_drop_leaves_a_function_in_float_and_not_the_layers_beside_it():
    model, x = nn.Sequential(nn.Identity(), Spectrum(), nn.Linear(4, 4)), power(128)
    config = {"layers": {"1.matmul": {"a_qscheme": {"bit": 8}}}}
    result = quantized(
        model, x.split(32), config=config, evaluate=lambda each: min(snr(model(x), each(x)), 25), max_drop=1
    )
    assert in_float(result) == {"1.matmul": "the metric falls by more than max_drop otherwise"}
