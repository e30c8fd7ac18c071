import operator

import pytest
import torch
import torchvision
from torch import nn

import fxquant
from fxquant.custom_quantizer.preparation import preparation_of
from fxquant.errors import ConfigError
from tests.graph import models
from tests.helpers import Residual, assert_deploys, calibrated, images, lively


def float_names(model, config):
    return [op.name for op in fxquant.get_plan(calibrated(model, config=config)).float_ops]


@pytest.mark.parametrize(
    ("config", "names"),
    [
        ({"extra_quantizer_dict": {"exclude_module_name": ["conv1"]}}, ["conv1"]),
        ({"extra_quantizer_dict": {"exclude_module_name": ["layer1.0.conv1"]}}, ["layer1.0.conv1"]),
        ({"extra_quantizer_dict": {"exclude_module_name": "layer1.1"}}, ["layer1.1.conv1", "layer1.1.conv2"]),
        ({"extra_quantizer_dict": {"exclude_node_name": ["layer1_1_conv1"]}}, ["layer1.1.conv1"]),
        ({"extra_quantizer_dict": {"exclude_module_type": [nn.Linear]}}, ["fc"]),
        ({"extra_quantizer_dict": {"exclude_module_name": ["fc"], "additional_node_name": ["fc"]}}, []),
        ({"layers": {"layer4.*.conv2": {"exclude": True}, "layer4.0": {"exclude": False}}}, ["layer4.1.conv2"]),
    ],
)
def test_exclusion(config, names):
    assert float_names(torchvision.models.resnet18(), config) == names


def test_exclusion_reaches_untraced_code_and_all_spellings():
    config = {"extra_quantizer_dict": {"exclude_function_type": [operator.matmul]}}
    assert len(float_names(models.Spellings(), config)) == 4 + 1  # One more is never called.
    assert [name for name in float_names(models.Wrapped(), config) if "@" in name] == ["matmul@0"]
    assert float_names(models.ShapeBranch(), {"layers": {"c": {"exclude": True}}})[0] == "c"


def test_the_plan_prints_a_reason_for_each_float_layer():
    text = str(fxquant.get_plan(calibrated(Residual(), config={"layers": {nn.Linear: {"exclude": True}}})))
    assert "3 of 4" in text and "float: excluded by 'type:Linear'" in text and "+bn +relu6" in text


def test_overrides_by_name_and_type(tmp_path):
    config = {
        "extra_qconfig_dict": {"w_qscheme": {"bit": 4, "p": 2.4}, "w_observer": "MSEObserver"},
        "layers": {"stem": {"w_qscheme": {"bit": 16}, "a_qscheme": {"bit": 16}}, nn.Linear: {"a_qscheme": {"bit": 3}}},
    }
    prepared = calibrated(lively(Residual()), "QDQ", config)
    bits = [(op.weight.scheme.bit, op.activation.scheme.bit) for op in fxquant.get_plan(prepared).ops]
    assert bits == [(16, 16), (4, 8), (4, 8), (4, 3)]
    assert prepared.conv.weight_fake_quant.activation_post_process.p == 2.4
    assert fxquant.prepare_by_platform(Residual(), "QDQ").conv.weight_fake_quant.bitwidth == 8, "no state may leak"
    assert_deploys(prepared, tmp_path, images())


def test_per_channel_activations_use_the_channel_axis(tmp_path):
    config = {"extra_qconfig_dict": {"a_qscheme": {"per_channel": True, "bit": 6, "symmetry": False}}}
    prepared = calibrated(lively(Residual()), "academic", config)
    assert prepared.x_post_act_fake_quantizer.scale.shape == (3,)
    assert_deploys(prepared, tmp_path, images(5))


def test_tensorrt_weights_never_reach_minus_128():
    config = {"extra_qconfig_dict": {"w_qscheme": {"bit": 8, "symmetry": True, "symmetric_range": False}}}
    prepared = fxquant.prepare_by_platform(Residual(), "tensorrt", config)
    assert (prepared.fc.weight_fake_quant.quant_min, prepared.x_post_act_fake_quantizer.quant_min) == (-127, -128)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"concrect_args": {}}, "Did you mean 'concrete_args'"),
        ({"extra_qconfig_dict": {"w_obsever": "MinMaxObserver"}}, "Did you mean 'w_observer'"),
        ({"extra_qconfig_dict": {"a_observer": "MinMaxObsever"}}, "Did you mean 'MinMaxObserver'"),
        ({"extra_qconfig_dict": {"a_fakequantize": "Learnable"}}, "LearnableFakeQuantize"),
        ({"extra_qconfig_dict": {"a_qscheme": {"bits": 4}}}, "Did you mean 'bit'"),
        ({"extra_qconfig_dict": {"a_qscheme": 8}}, "must be a dict"),
        ({"extra_qconfig_dict": {"a_observer_extra_args": {"p": -1}}}, "'p' must be"),
        ({"extra_qconfig_dict": {"a_qscheme": {"symmetry": False}}}, "Tensorrt cannot run.*'symmetry' to True"),
        ({"extra_qconfig_dict": {"a_qscheme": {"per_channel": True}}}, "'per_channel' to False"),
        ({"layers": {"fc": {"w_qscheme": {"bit": 16}}}}, "'bit' to 8 or less"),
        ({"extra_qconfig_dict": {"w_observer": "EMAQuantileObserver"}}, "per tensor only"),
        ({"layers": {"steem": {"exclude": True}}}, "matches no layer.*'stem'"),
        ({"layers": {nn.Conv3d: {"exclude": True}}}, "matches no layer"),
        ({"extra_quantizer_dict": {"exclude_node_name": ["stem0"]}}, "matches no node.*'stem_0'"),
        ({"extra_quantizer_dict": {"exclude_function_type": ["matmull"]}}, "Did you mean 'matmul'"),
        ({"concrete_args": {"y": 1}}, "concrete_args"),
        ({"preserve_attr": {"": ["forwards"]}}, "Did you mean 'forward'"),
    ],
)
def test_bad_configs_fail_at_prepare(config, message):
    with pytest.raises(ConfigError, match=message):
        fxquant.prepare_by_platform(Residual(), "tensorrt", config)


def test_bad_backends_and_models():
    with pytest.raises(ConfigError, match="Did you mean 'Tensorrt'"):
        fxquant.prepare_by_platform(Residual(), "tensort")
    with pytest.raises(ConfigError, match="prepared already"):
        fxquant.prepare_by_platform(calibrated(Residual()), "tensorrt")
    with pytest.raises(ConfigError, match="Module"):
        fxquant.prepare_by_platform(torch.relu, "tensorrt")


def test_rules_follow_a_module_that_is_attached_later():
    model = nn.Sequential(nn.Conv2d(3, 4, 1), nn.Sequential(nn.Linear(4, 4)))
    rules = preparation_of(fxquant.prepare_by_platform(model, "qdq", {"layers": {nn.Linear: {"exclude": True}}})).rules
    later = rules.including("1", nn.Sequential(nn.Conv2d(4, 4, 1), nn.Linear(4, 2)))
    assert [bool(later.exclusion(path)) for path in ("0", "1.0", "1.1")] == [False, False, True]
    assert [bool(rules.exclusion(path)) for path in ("0", "1.0", "1.1")] == [False, True, False]
