"""What is changed on a prepared model takes effect, as it would on the float model, or raises."""

import copy
import io
import pickle

import pytest
import timm
import timm.utils
import torch
import torchvision
from torch import fx, nn
from torch.nn.utils import parametrizations, parametrize, prune

import fxquant
from tests.helpers import (
    Residual,
    assert_deploys,
    assert_equals_float,
    calibrated,
    cbr,
    export,
    images,
    lively,
    run,
    snr,
    train,
)

GAIN = 1.0


class Tunable(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.block, self.head = cbr(3, 8), cbr(8, 8), nn.Conv2d(8, 4, 1)
        self.temperature, self.residual, self.options = 1.0, True, {"shift": 0.0}

    def forward(self, x):
        x = self.stem(x)
        x = x + self.block(x) if self.residual else self.block(x)
        return (self.head(x) / self.temperature + self.options["shift"]) * GAIN


EDITS = {
    "number": lambda model: setattr(model, "temperature", 4.0),
    "flag": lambda model: setattr(model, "residual", False),
    "dict item": lambda model: model.options.update(shift=2.0),
    "activation": lambda model: model.block.__setitem__(2, nn.Tanh()),
    "norm": lambda model: model.block.__setitem__(1, nn.Identity()),
    "appended step": lambda model: model.block.append(nn.Sigmoid()),
    "block": lambda model: setattr(model, "block", nn.Identity()),
    "layer option": lambda model: setattr(model.stem[0], "padding", (0, 0)),
    "norm option": lambda model: setattr(model.stem[1], "eps", 1.0),
    "forward": lambda model: setattr(model.block[2], "forward", torch.sigmoid),
}


@pytest.mark.parametrize("backend", ["tensorrt", "onnxruntime"])
@pytest.mark.parametrize("edit", EDITS)
def test_a_change_takes_effect(edit, backend, tmp_path):
    model, x = lively(Tunable()), images(16)
    prepared = calibrated(model, backend, batch=x)
    for each in (model, prepared):
        EDITS[edit](each)
    assert_equals_float(model, prepared, x)
    fxquant.calibrate(prepared, [x], progress=False)
    assert 20 < snr(model(x), prepared(x)) < 70
    assert_deploys(prepared, tmp_path, x)


def test_a_change_keeps_the_ranges_and_can_be_taken_back():
    prepared, x = calibrated(lively(Tunable())), images()
    before = prepared(x)
    prepared.temperature = 4.0
    assert snr(before / 4, prepared(x)) > 80
    prepared.residual = False
    prepared(x)
    prepared.temperature, prepared.residual = 1.0, True
    assert torch.equal(prepared(x), before)


def small(activation=nn.ReLU6):
    return lively(nn.Sequential(cbr(3, 8, activation), cbr(8, 8), nn.Conv2d(8, 4, 1)))


class Patches(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Conv2d(3, 8, 4, 4), nn.Linear(8, 4)

    def forward(self, x):
        return self.head(self.embed(x).flatten(2).transpose(1, 2))


class Overwriting(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.act = nn.Conv2d(3, 8, 1), nn.ReLU(inplace=True)

    def forward(self, x):
        x = self.conv(x)
        return self.act(x) + x


def drop_statistics(model):
    model[0][1].running_mean = model[0][1].running_var = None


def drop_channels(model):
    (conv, norm, _), reader = model[0], model[1][0]
    conv.weight, reader.weight = nn.Parameter(conv.weight[:5].clone()), nn.Parameter(reader.weight[:, :5].clone())
    for tensor in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
        tensor.data = tensor.data[:5].clone()
    conv.out_channels = norm.num_features = reader.in_channels = 5


def fuse_by_hand(model):
    model[0][0], model[0][1] = nn.utils.fuse_conv_bn_eval(model[0][0], model[0][1]), nn.Identity()


OPTIONS = {
    "bound of ReLU6": (small, lambda model: setattr(model[0][2], "max_val", 0.5)),
    "stride of patches": (lambda: Patches().eval(), lambda model: setattr(model.embed, "stride", (2, 2))),
    "in place": (lambda: Overwriting().eval(), lambda model: setattr(model.act, "inplace", False)),
    "no statistics": (small, drop_statistics),
    "fewer channels": (lambda: small(nn.ReLU), drop_channels),
    "copied block": (small, lambda model: model.insert(1, copy.deepcopy(model[1]))),
    "copied layer": (small, fuse_by_hand),
}


@pytest.mark.parametrize("edit", OPTIONS)
def test_a_change_to_a_single_operation_takes_effect(edit, tmp_path):
    (build, change), x = OPTIONS[edit], images(8, 8)
    prepared = fxquant.prepare_by_platform(model := build(), "onnxruntime")
    fxquant.equalize(prepared)
    fxquant.calibrate(prepared, [x], progress=False)
    for each in (model, prepared):
        change(each)
    assert_equals_float(model, prepared, x)
    fxquant.calibrate(prepared, [x], progress=False)
    assert 20 < snr(model(x), prepared(x)) < 70
    fxquant.save(prepared, tmp_path / "q.safetensors")
    assert torch.equal(fxquant.load(model, tmp_path / "q.safetensors")(x), prepared(x))


def test_a_layer_that_two_prepared_models_share_is_right_in_both():
    floats, x = [small(), small(nn.ReLU)], images(4, 8)
    prepared = [calibrated(each, batch=x) for each in floats]
    for first, second in (floats, prepared):
        second[0][0] = first[0][0]
    for index in (1, 0, 1):
        fxquant.disable_all(prepared[index])
        assert snr(floats[index](x), prepared[index](x)) > 80


def test_hooks_on_the_float_model_do_not_stop_loading(tmp_path):
    model, x = small(), images(4, 8)
    prepared = calibrated(model, batch=x)
    for each in (model, prepared):
        each[0][1].register_forward_hook(lambda module, args, result: result / 2)
        each[1].register_forward_hook(lambda module, args, result: None)
    fxquant.save(prepared, tmp_path / "q.safetensors")
    assert torch.equal(fxquant.load(model, tmp_path / "q.safetensors")(x), prepared(x))


def test_loading_names_the_attributes_that_differ(tmp_path, caplog):
    model = lively(Tunable())
    model.block[2] = nn.SiLU()
    prepared = calibrated(model)
    prepared.temperature, prepared.stem[1].eps, prepared.block[2] = 4.0, 0.5, nn.GELU()
    fxquant.calibrate(prepared, [images()], progress=False)
    fxquant.save(prepared, tmp_path / "q.safetensors")
    fxquant.load(model, tmp_path / "q.safetensors")
    for change in ("temperature was 4 and is 1", "stem.1.eps was 0.5 and is 1e-05", "block.2 was GELU and is SiLU"):
        assert change in caplog.text
    caplog.clear()
    model.temperature, model.stem[1].eps, model.block[2] = 4, 0.5, nn.GELU()
    fxquant.load(model, tmp_path / "q.safetensors")
    assert not caplog.text


def test_a_global_setting_takes_effect(monkeypatch):
    prepared, x = calibrated(lively(Tunable())), images()
    before = prepared(x)
    monkeypatch.setitem(Tunable.forward.__globals__, "GAIN", 2.0)
    assert snr(2 * before, prepared(x)) > 80


def test_switches_of_a_fused_norm():
    prepared = calibrated(lively(Tunable())).train()
    prepared.stem[1].eval()
    prepared.block[1].track_running_stats = False
    before = copy.deepcopy(prepared.state_dict())
    prepared(5 * images())
    assert all(torch.equal(value, before[name]) for name, value in prepared.state_dict().items() if "running" in name)


def with_library_norms():
    layers = nn.Conv2d(3, 8, 1), timm.layers.BatchNormAct2d(8), nn.Conv2d(8, 8, 1), nn.BatchNorm2d(8)
    return lively(nn.Sequential(*layers, nn.Conv2d(8, 4, 1)))


def test_a_norm_with_an_activation_takes_attributes_and_float_weights():
    model, other, x = with_library_norms(), with_library_norms(), images(4, 8)
    prepared = calibrated(model, batch=x)
    for each in (model, prepared):
        each[1].eps = 0.5
        assert not each.load_state_dict(other.state_dict(), strict=False).unexpected_keys
    assert_equals_float(model, prepared, x)


def test_a_library_can_unfreeze_its_frozen_norms():
    model, x = with_library_norms(), images(4, 8)
    timm.utils.freeze(model)
    prepared = pickle.loads(pickle.dumps(calibrated(model, batch=x)))
    assert prepared[0].bn is not None and prepared[2].bn is not None
    fxquant.disable_all(prepared)
    for each in (model, prepared):
        timm.utils.unfreeze(each)
    assert snr(model.train()(x), prepared.train()(x)) > 80


def test_a_new_head_is_quantized_trained_saved_and_exported(tmp_path):
    def build(classes):
        return lively(timm.create_model("resnet10t", num_classes=classes))

    prepared, x = calibrated(build(10), batch=images(8, 32)), images(8, 32)
    scale = prepared.x_post_act_fake_quantizer.scale.clone()
    prepared.reset_classifier(3)
    assert "fc.weight_fake_quant.scale" in prepared.state_dict()
    assert torch.equal(prepared.x_post_act_fake_quantizer.scale, scale)
    before = prepared.fc.weight.clone()
    assert train(prepared, x, steps=2, rate=1e-4)(x).shape == (8, 3) and not torch.equal(prepared.fc.weight, before)
    assert not fxquant.get_plan(prepared).float_ops or "fc" not in [
        op.name for op in fxquant.get_plan(prepared).float_ops
    ]
    fxquant.save(prepared, tmp_path / "q.safetensors")
    assert torch.equal(fxquant.load(build(3), tmp_path / "q.safetensors").eval()(x), prepared(x))
    assert snr(prepared(x), run(export(prepared, tmp_path, x).onnx, x)) > 40


def test_a_new_head_after_equalization_gets_float_units():
    model, x = lively(Residual()), images(16)
    model.bn.weight.data *= torch.exp(torch.randn(16))
    prepared = fxquant.prepare_by_platform(model, "snpe")
    assert fxquant.equalize(prepared)
    fxquant.calibrate(prepared, [x], progress=False)
    model.fc, prepared.fc = nn.Identity(), nn.Identity()
    assert_equals_float(model, prepared, x)
    assert snr(model(x), prepared(x)) > 15


def test_sync_batch_norm_replaces_fused_norms():
    prepared, x = calibrated(lively(Residual())), images()
    before = prepared(x)
    converted = nn.SyncBatchNorm.convert_sync_batchnorm(prepared)
    assert torch.equal(converted(x), before) and converted.conv.bn is converted.bn


def test_gradient_checkpointing_can_be_switched_on():
    plain, x = calibrated(lively(timm.create_model("resnet10t", num_classes=4)), batch=images(4, 32)), images(4, 32)
    saving = copy.deepcopy(plain)
    saving.set_grad_checkpointing(True)
    saved = []
    for each in (plain, saving):
        saved.append(0)

        def count(tensor):
            saved[-1] += 1
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor):
            loss = each(x).square().mean()
        loss.backward()
    assert saved[1] < saved[0] / 2
    assert snr(*(each.conv1[0].weight.grad for each in (plain, saving))) > 40


def test_parametrizations_and_pruning_come_and_go(tmp_path):
    model, x = lively(Tunable()), images()
    parametrizations.weight_norm(model.head)
    prepared = calibrated(model)
    before = prepared(x)
    parametrize.remove_parametrizations(prepared.head, "weight")
    parametrizations.weight_norm(prepared.block[0])
    assert snr(before, prepared(x)) > 60
    parametrize.remove_parametrizations(prepared.block[0], "weight")
    for each in (model, prepared):
        prune.l1_unstructured(each.stem[0], "weight", 0.3)
    assert snr(model(x), prepared(x)) > 20
    assert_deploys(prepared, tmp_path, x)


def test_lora_on_a_traced_model(tmp_path):
    import peft

    model, x = lively(Residual()), images(16)
    config = peft.LoraConfig(r=2, target_modules=["conv", "fc"], init_lora_weights=False)
    adapted = []
    for each in (copy.deepcopy(model), calibrated(model, batch=x)):
        torch.manual_seed(1)
        adapted.append(peft.get_peft_model(each, copy.deepcopy(config)).eval())
    assert snr(model(x), adapted[0](x)) < 15 and 25 < snr(adapted[0](x), adapted[1](x)) < 70
    before = train(adapted[1], x, steps=1, rate=1e-3)(x)
    merged = adapted[1].merge_and_unload()
    assert snr(before, merged(x)) > 20
    assert_deploys(merged, tmp_path, x)


def test_copies_and_pickles_follow_their_own_changes():
    prepared, x = calibrated(lively(Tunable())), images()
    before, file = prepared(x), io.BytesIO()
    torch.save(prepared, file)
    for twin in (copy.deepcopy(prepared), torch.load(io.BytesIO(file.getvalue()), weights_only=False)):
        assert isinstance(twin, Tunable) and isinstance(twin, fx.GraphModule) and torch.equal(twin(x), before)
        twin.temperature = 2.0
        assert snr(before / 2, twin(x)) > 80 and torch.equal(prepared(x), before)


def test_a_graph_that_cannot_be_made_again_refuses_changes():
    def negate(module):
        output = module.graph.output_node()
        with module.graph.inserting_before(output):
            output.args = (module.graph.call_function(torch.neg, output.args),)

    prepared = calibrated(lively(Tunable()), config={"extra_passes": [negate]})
    handle = prepared.block.register_forward_hook(lambda *_: None)
    with pytest.raises(fxquant.FxquantError, match=r"hook on 'block'.*extra pass"):
        prepared(images())
    handle.remove()
    prepared.temperature = 2.0
    with pytest.raises(fxquant.FxquantError, match=r"'temperature' has changed.*extra pass"):
        prepared(images())


class Closures(nn.Module):
    """Each of its functions refers to the model, which a plain deep copy would go on sharing."""

    def __init__(self):
        super().__init__()
        self.body, self.head, self.features = cbr(3, 8), nn.Conv2d(16, 4, 1), {}
        self.body[0].register_forward_hook(lambda module, inputs, y: self.features.update(raw=y))
        self.finish = lambda x, head=self.head: head(x)

    def forward(self, x):
        return self.finish(torch.cat([self.body(x), self.features["raw"]], 1))


def test_closures_over_the_model_follow_it_into_the_prepared_one(tmp_path):
    model, x = lively(Closures()), images(16)
    prepared = calibrated(model, batch=x)
    assert not model.features and 20 < snr(model(x), prepared(x)) < 70
    before = model.head.weight.clone()
    train(prepared, x, steps=1)
    assert model.head.weight.grad is None and not torch.equal(prepared.head.weight, before)
    assert_deploys(prepared, tmp_path, x)


@pytest.mark.parametrize("index", [0, 1, 2])
def test_a_forward_that_was_replaced_before_preparing_is_kept(index, tmp_path):
    model, x = lively(Tunable()), images(16)
    step = model.block[index]
    step.forward = lambda x: 2 * type(step).forward(step, x.clone()) - 1
    prepared = calibrated(model, batch=x)
    assert 20 < snr(model(x), prepared(x)) < 70
    assert_deploys(prepared, tmp_path, x)


@pytest.mark.parametrize("undo", ["del", "assign"])
def test_a_layers_forward_can_be_patched_after_preparing_and_restored(undo, tmp_path):
    model, x = lively(Tunable()), images(16)
    prepared = calibrated(model, batch=x)
    layers = {each.block[0]: each.block[0].forward for each in (model, prepared)}
    for layer, original in layers.items():
        layer.forward = lambda x, original=original: -original(x)
    fxquant.calibrate(prepared, [x], progress=False)
    assert 20 < snr(model(x), prepared(x)) < 70 and not fxquant.get_plan(prepared).float_ops
    assert_deploys(prepared, tmp_path, x)
    for layer, original in layers.items():
        delattr(layer, "forward") if undo == "del" else setattr(layer, "forward", original)
    fxquant.calibrate(prepared, [x], progress=False)
    assert 20 < snr(model(x), prepared(x)) < 70
    assert 20 < snr(model.block[0](y := model.stem(x)), prepared.block[0](y)) < 70


def test_a_float_graph_module_is_prepared():
    from torchvision.models.feature_extraction import create_feature_extractor

    model = create_feature_extractor(lively(torchvision.models.resnet18()), ["layer1", "layer2"]).eval()
    prepared, x = calibrated(model, batch=images(4, 32)), images(4, 32)
    assert_equals_float(model, prepared, x)
    assert snr(model(x), copy.deepcopy(prepared)(x)) > 20
