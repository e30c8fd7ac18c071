"""Hooks that are put on a prepared model run, see what the float model's hooks see, and change no rounding."""

import copy

import pytest
import timm
import torch
import torchvision
from torch import nn

import fxquant
from tests.helpers import Residual, UNet, assert_deploys, calibrated, export, images, lively, snr, train


def record(model, names):
    seen, handles = {}, []
    for name in names:

        def keep(module, inputs, output, name=name):
            seen.setdefault(name, []).append(output.detach().clone())

        handles.append(model.get_submodule(name).register_forward_hook(keep))
    return seen, handles


def called(model, x):
    seen, handles = record(model, [name for name, _ in model.named_modules() if name])
    model(x)
    for handle in handles:
        handle.remove()
    return seen


def uneven(model):
    """Give the channels ranges far apart, so that equalization has work to do."""
    for module in lively(model).modules():
        if isinstance(module, nn.BatchNorm2d):
            module.weight.data *= torch.exp(torch.randn_like(module.weight) / 2)
    return model


@pytest.mark.parametrize("backend", ["tensorrt", "onnxruntime", "snpe"])
@pytest.mark.parametrize("build", [Residual, UNet])
def test_a_hook_on_any_module_sees_its_output_and_changes_no_result(build, backend):
    model, x = uneven(build()), images()
    prepared = fxquant.prepare_by_platform(model, backend)
    fxquant.equalize(prepared)
    fxquant.calibrate(prepared, [images(32), x], progress=False)
    plain, wanted = prepared(x), called(model, x)
    for names in [*([name] for name in wanted), list(wanted)]:
        seen, handles = record(prepared, names)
        assert snr(plain, prepared(x)) > 50, names
        for name in names:
            assert snr(wanted[name], seen[name]) > 15, name
        for handle in handles:
            handle.remove()
    assert torch.equal(prepared(x), plain)


def test_hooks_see_float_units_after_quantize():
    model, x = uneven(UNet()), images()
    quantized = fxquant.quantize(model, [images(16) for _ in range(4)], "snpe", progress=False)
    plain, wanted = quantized(x), called(model, x)
    seen, _ = record(quantized, wanted)
    assert snr(plain, quantized(x)) > 45
    assert min(snr(wanted[name], seen[name]) for name in wanted) > 15


def test_a_hook_may_replace_inputs_and_outputs():
    model, x = lively(Residual()), images()
    prepared = calibrated(model, batch=torch.cat([x, 2 * images(16)]))
    before = prepared(x)
    for each in (model, prepared):
        each.first[1].register_forward_hook(lambda module, inputs, y: -y)
        each.conv.register_forward_pre_hook(lambda module, inputs: inputs[0] / 2)
    assert snr(model(x), prepared(x)) > 20 > snr(before, prepared(x))


def test_a_hook_may_make_a_rectified_tensor_negative():
    prepared, x = calibrated(lively(UNet())), images(8, 32)
    prepared.merge.register_forward_hook(lambda module, inputs, y: y - 0.3)
    with_gradients = prepared(x)
    with torch.no_grad():
        assert snr(with_gradients, prepared(x)) > 50


def test_grad_cam_on_resnet():
    model, x = lively(torchvision.models.resnet18(num_classes=10)), images(2, 64)
    prepared, maps = calibrated(model, batch=x), []

    def keep(module, inputs, y):
        y.register_hook(lambda gradient: maps.append((gradient.mean((2, 3), keepdim=True) * y).sum(1)))

    for each in (model, prepared):
        each.layer3[-1].register_forward_hook(keep)
        each(x)[:, 3].sum().backward()
    assert snr(*maps) > 10


def test_backward_hooks_run():
    prepared, gradients = calibrated(lively(UNet())), []
    prepared.middle[1].register_full_backward_hook(lambda module, inputs, outputs: gradients.append(outputs[0]))
    prepared.middle[2].inplace = False
    prepared(images()).sum().backward()
    assert [each.shape for each in gradients] == [(4, 16, 8, 8)]


def test_training_with_hooks_equals_training_without():
    plain, x = calibrated(lively(UNet())), images()
    hooked = copy.deepcopy(plain)
    seen, _ = record(hooked, ["down", "middle.1", "merge.2"])
    for each in (plain, hooked):
        train(each, x, steps=1)
    assert len(seen) == 3
    assert snr(*([p.grad for p in each.parameters() if p.grad is not None] for each in (plain, hooked))) > 40
    assert snr(*([b for n, b in each.named_buffers() if "running" in n] for each in (plain, hooked))) > 60


def test_global_hooks_see_the_users_modules():
    prepared, seen = calibrated(lively(Residual())), set()
    handle = nn.modules.module.register_module_forward_hook(lambda module, inputs, y: seen.add(module) and None)
    try:
        prepared(images())
    finally:
        handle.remove()
    assert {prepared.stem, prepared.stem[1], prepared.bn, prepared.first[2]} <= seen


def test_timm_feature_hooks():
    model, x = lively(timm.create_model("resnet10t", features_only=True, feature_cls="hook")), images(2, 64)
    assert snr(model(x), calibrated(model, batch=x)(x)) > 20


def test_the_export_holds_what_a_hook_does(tmp_path):
    prepared, x = calibrated(lively(UNet())), images()
    before = prepared(x)
    handle = prepared.middle.register_forward_hook(lambda module, inputs, y: y / 4)
    assert snr(before, prepared(x)) < 40
    assert_deploys(prepared, tmp_path, x)
    handle.remove()
    assert torch.equal(prepared(x), before)
    export(prepared, tmp_path, x)
