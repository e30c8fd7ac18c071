"""From a model on the device to files, with torch's default settings and with batches that are still on the CPU."""

import copy

import pytest
import torch
from torch import nn

import fxquant
from tests import random_models
from tests.helpers import Residual, UNet, calibrated, cbr, export, flat, lively, run, snr
from tests.ptq.models import Mobile, Transformer, smooth

LOW = {"extra_qconfig_dict": {"w_qscheme": {"bit": 4, "per_channel": True}}}


def on_cpu(outputs):
    return [each.cpu() for each in flat(outputs)]


@pytest.mark.parametrize("backend", ["tensorrt", "onnxruntime", "openvino", "snpe"])
@pytest.mark.parametrize("build", [Mobile, UNet, Transformer])
def test_quantize_reaches_what_it_does_on_the_cpu(build, backend, device, tmp_path):
    model, data, x = lively(build()), smooth(96).split(16), smooth(64)
    level = snr(exact := model(x), fxquant.quantize(model, data, backend, progress=False)(x))
    quantized = fxquant.quantize(model.to(device), data, backend, progress=False)
    assert snr(exact, on_cpu(quantized(x.to(device)))) > level - 1.5
    assert snr(exact, run(export(quantized, tmp_path, x.to(device)).onnx, x)) > level - 1.5
    assert {each.device for each in quantized.state_dict().values()} == {device}


@pytest.mark.parametrize("setting", ["deterministic", "autocast"])
@pytest.mark.parametrize("build", [Mobile, Transformer])
def test_quantize_under_the_callers_settings(build, setting, device, request):
    model, data, x = lively(build()).to(device), smooth(96).split(16), smooth(64).to(device)
    level = snr(model(x), fxquant.quantize(model, data, progress=False)(x))
    request.addfinalizer(lambda: torch.use_deterministic_algorithms(False))
    torch.use_deterministic_algorithms(setting == "deterministic")
    with torch.autocast(device.type, enabled=setting == "autocast"):
        quantized = fxquant.quantize(model, data, progress=False)
    assert snr(model(x), quantized(x)) > level - 2


@pytest.mark.real_device
def test_quantize_is_reproducible_in_a_busy_stream(device, deterministic):
    """A pass that ran in the default stream would read weights that the caller's stream has yet to write."""
    if device.type != "cuda":
        pytest.skip("needs a GPU")
    model = lively(nn.Sequential(cbr(3, 8, padding_mode="reflect"), nn.AdaptiveAvgPool2d(5), cbr(8, 8))).to(device)
    data, streams = smooth(96).split(16), set()

    def forward(model, x):
        streams.add(torch.cuda.current_stream())
        torch.cuda._sleep(1_000_000)
        return model(x.to(device))

    expected = fxquant.quantize(model, data, forward=forward, progress=False).state_dict()
    streams.clear()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        actual = fxquant.quantize(model, data, forward=forward, progress=False).state_dict()
    torch.cuda.synchronize()
    assert streams == {stream}
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize("seed", range(24))
def test_random_models(seed, device, tmp_path):
    model, backend = random_models.random_model(seed), random_models.backend_of(seed)
    batches = [random_models.inputs(32, *random_models.SIZE) for _ in range(4)]
    quantized = fxquant.quantize(copy.deepcopy(model).to(device), batches, backend, progress=False)
    case = random_models.Case(seed, model, backend, batches, quantized.cpu())
    for check in (random_models.quantize_is_no_worse_than_calibration, random_models.save_and_load_are_exact):
        random_models.check(check, case, tmp_path)


@pytest.mark.parametrize("pattern", ["layer", "block"])
def test_reconstruction_lowers_the_error(pattern, device):
    model, x, data = lively(Residual()).to(device), smooth(32).to(device), smooth(96).split(16)
    prepared = calibrated(model, "qdq", LOW, smooth(64))
    result = fxquant.ptq_reconstruction(prepared, data, {"max_count": 60, "pattern": pattern}, progress=False)
    assert snr(model(x), result(x)) > snr(model(x), prepared(x)) + 1.5


def test_a_checkpoint_loads_on_either_device(device, tmp_path):
    model, x = lively(Residual()), smooth(8).to(device)
    prepared = calibrated(copy.deepcopy(model).to(device), batch=x)
    fxquant.save(prepared, path := tmp_path / "model.safetensors")
    assert torch.equal(fxquant.load(model, path).to(device)(x), prepared(x))
    assert torch.equal(fxquant.load(model.to(device), path)(x), prepared(x))


def test_analyses_agree_with_the_cpu(device, exact_products, tmp_path):
    model, data = lively(Residual()), smooth(32).split(16)
    prepared = calibrated(model, "onnxruntime", batch=smooth(32))
    expected = fxquant.choose_bits(model, data, size_mib=0.004, progress=False)
    model, moved = model.to(device), copy.deepcopy(prepared).to(device)
    assert fxquant.choose_bits(model, data, size_mib=0.004, progress=False) == expected
    assert fxquant.sensitivity(moved, data, progress=False).keys() == fxquant.sensitivity(prepared, data).keys()
    exported = export(moved, tmp_path, data[0])
    fxquant.report(model, moved, data, tmp_path / "report.html", exported=exported, progress=False)
    assert "stem" in (tmp_path / "report.html").read_text()
    assert snr(prepared(data[0]), fxquant.convert_to_int8(moved, data[0])(data[0])) > 45
    for each in (prepared, moved):
        fxquant.reestimate_bn(each, data, progress=False)
    torch.testing.assert_close(moved.bn.running_var.cpu(), prepared.bn.running_var, rtol=1e-2, atol=1e-4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_text_model_with_a_mask(dtype, device, tmp_path):
    import transformers

    sizes = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 128}
    model = transformers.BertForSequenceClassification(transformers.BertConfig(vocab_size=99, **sizes))
    mask = (torch.arange(12) < torch.randint(4, 13, (16, 1))).long()
    *data, fresh = [{"input_ids": torch.randint(99, (16, 12)), "attention_mask": mask} for _ in range(4)]
    quantized = fxquant.quantize(model.eval().to(device, dtype), data, "onnxruntime", progress=False)
    there = {name: each.to(device) for name, each in fresh.items()}
    assert snr(model(**there), quantized(**there)) > 25
    path = fxquant.convert_deploy(quantized, "onnxruntime", dummy_input=there, output_path=tmp_path).onnx
    assert snr(on_cpu(model(**there)), run(path, *fresh.values())) > 25
