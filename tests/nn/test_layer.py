import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxquant
from fxquant.fake_quantize import FixedFakeQuantize
from fxquant.nn import QuantizedAttention
from fxquant.observer import MinMaxObserver
from tests.helpers import Residual, assert_deploys, calibrated, cbr, images, lively, snr, train

WEIGHT_SCHEMES = {
    "free": {},
    "per tensor": {"per_channel": False},
    "power of two": {"pot_scale": True},
    "lopsided": {"symmetric_range": False},
    "asymmetric": {"symmetry": False},
}


def grouped():
    return nn.Sequential(cbr(3, 8), nn.ConvTranspose2d(8, 12, 3, groups=4), nn.BatchNorm2d(12), nn.ReLU(), cbr(12, 4))


@pytest.mark.parametrize("scheme", WEIGHT_SCHEMES.values(), ids=list(WEIGHT_SCHEMES))
def test_training_uses_the_weights_that_folding_gives(scheme, tmp_path):
    """With the running statistics set to the batch's, the unfolded training path must equal the folded one."""
    model, x = lively(grouped()), images(64)
    torch.optim.swa_utils.update_bn([x], model)
    prepared = calibrated(model, "QDQ", {"extra_qconfig_dict": {"w_qscheme": scheme | {"bit": 5}}}, x)
    for layer, given in ((prepared.get_submodule("0.0"), x), (prepared.get_submodule("1"), torch.randn(64, 8, 8, 8))):
        live, seen = copy.deepcopy(layer).train(), []
        live.bn.train()
        live.bn.register_forward_pre_hook(lambda _, args, seen=seen: seen.append(args[0]))
        live(given, planned=True)
        torch.testing.assert_close(F.relu(layer.bn(seen[0])), layer(given, planned=True), rtol=1e-4, atol=1e-4)
    assert_deploys(train(prepared, x), tmp_path, images())


@pytest.mark.parametrize("backend", ["tensorrt", "onnxruntime"])
@pytest.mark.parametrize("per_channel", [True, False])
def test_dead_channels_and_zero_gammas(backend, per_channel, tmp_path):
    model = lively(nn.Sequential(cbr(3, 8), cbr(8, 8, nn.Identity), cbr(8, 8)))
    with torch.no_grad():
        model[1][0].weight[0] = 0
        model[1][1].weight[1:4] = torch.tensor([0, 1e-9, 1e-30])
        model[1][1].bias[:4] = 1.5
    prepared, x = (
        calibrated(model, backend, {"extra_qconfig_dict": {"w_qscheme": {"per_channel": per_channel}}}),
        images(),
    )
    assert snr(model(x), prepared(x)) > 25
    assert_deploys(prepared, tmp_path, x)
    prepared.train()(x).square().mean().backward()
    assert all(p.grad.isfinite().all() for p in prepared.parameters())
    assert prepared.get_submodule("1.0").bn.weight.grad[1] != 0


@pytest.mark.parametrize("freeze_bn", [False, True])
def test_bn_follows_the_mode_unless_frozen(freeze_bn):
    prepared = calibrated(lively(Residual()), freeze_bn=freeze_bn)
    before = copy.deepcopy(prepared.conv.bn)
    train(nn.SyncBatchNorm.convert_sync_batchnorm(prepared), images())
    assert torch.equal(before.running_mean, prepared.conv.bn.running_mean) == freeze_bn
    assert not torch.equal(before.weight, prepared.conv.bn.weight)


@pytest.mark.parametrize("options", ["causal", "boolean", "additive", "grouped"])
def test_opened_attention_equals_torchs(options):
    query, (key, value) = torch.randn(2, 4, 5, 8), torch.randn(2, 2, 2 if options == "grouped" else 4, 5, 8)
    mask = torch.rand(5, 5) > 0.4
    mask[2] = False
    options = {
        "causal": {"is_causal": True, "scale": 0.2},
        "boolean": {"attn_mask": mask},
        "additive": {"attn_mask": mask.float().log()},
        "grouped": {"enable_gqa": True},
    }[options]
    attention = QuantizedAttention(FixedFakeQuantize(MinMaxObserver()))
    fxquant.enable_calibration(attention)
    expected = F.scaled_dot_product_attention(query, key, value, **options)
    torch.testing.assert_close(attention(query, key, value, **options), expected)
