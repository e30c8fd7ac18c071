"""A prepared model has its class's methods, and each of its parts can be called, quantized as it is in the whole."""

import copy

import pytest
import timm
import torch
import torchvision
from torch import fx, nn

import fxquant
from tests.helpers import assert_deploys, calibrated, cbr, images, lively, snr


class Autoencoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = nn.Sequential(cbr(3, 8), cbr(8, 8)), nn.Sequential(cbr(8, 8), nn.Conv2d(8, 3, 1))
        self.probe = nn.Conv2d(8, 2, 1)

    def encode(self, x):
        return self.encoder(x)

    def forward(self, x):
        return self.decoder(self.encode(x))

    def classify(self, x):
        return self.probe(self.encode(x))


@pytest.mark.parametrize("backend", ["tensorrt", "onnxruntime"])
@pytest.mark.parametrize("name", ["resnet10t", "mobilenetv3_small_050", "test_vit", "test_convnext"])
def test_timm_methods_run_quantized(name, backend):
    model = lively(timm.create_model(name, num_classes=10))
    x = images(2, 160 if "vit" in name else 64)
    prepared = calibrated(model, backend, batch=x)
    features = prepared.forward_features(x)
    assert isinstance(prepared, type(model))
    assert 10 < snr(model.forward_features(x), features) < 70
    assert snr(prepared(x), prepared.forward_head(features)) > 60


def test_the_parts_of_a_resnet_add_up_to_the_whole():
    model, x = lively(torchvision.models.resnet18()), images(2, 32)
    prepared, y = calibrated(model, batch=x), x
    assert isinstance(prepared, fx.GraphModule)
    for name in ("conv1", "bn1", "relu", "maxpool", "layer1", "layer2", "layer3", "layer4", "avgpool"):
        y = getattr(prepared, name)(y)
    assert snr(prepared(x), prepared.fc(y.flatten(1))) > snr(model(x), prepared(x)) + 6


def test_a_prepared_sequential_has_the_users_items():
    model, x = lively(nn.Sequential(cbr(3, 8), cbr(8, 8), nn.Conv2d(8, 2, 1))), images()
    prepared = calibrated(model)
    assert len(prepared) == len(list(prepared)) == 3 and prepared[-1].out_channels == 2
    assert snr(prepared(x), prepared[2](prepared[:2](x))) > 60


def test_a_layer_that_forward_does_not_reach_runs_in_float_as_the_plan_says():
    model, x = lively(Autoencoder()), images()
    prepared = calibrated(model)
    assert "probe" in [op.name for op in fxquant.get_plan(prepared).float_ops]
    assert torch.equal(prepared.classify(x), model.probe(prepared.encode(x)))


@pytest.mark.parametrize("backend", ["tensorrt", "onnxruntime"])
def test_a_part_is_exported(backend, tmp_path):
    prepared, x = calibrated(lively(Autoencoder()), backend), images()
    assert_deploys(prepared.encoder, tmp_path, x)
    assert_deploys(prepared.decoder, tmp_path, prepared.encoder(x).detach())


class Serving(nn.Module):
    def __init__(self, net):
        super().__init__()
        self.net, self.register = net, nn.Conv2d(3, 3, 1)

    def forward(self, x):
        return self.net(self.register(x - 0.5)).softmax(1)


@pytest.mark.parametrize("part", ["", "encoder"])
def test_a_wrapper_is_exported(part, tmp_path):
    prepared = calibrated(lively(Autoencoder()))
    assert_deploys(Serving(prepared.get_submodule(part)).eval(), tmp_path, images())


def test_a_wrapper_of_parts_for_two_backends_is_refused(tmp_path):
    both = nn.Sequential(*(calibrated(Autoencoder(), each) for each in ("tensorrt", "onnxruntime")))
    with pytest.raises(fxquant.FxquantError, match="Tensorrt and ONNXRuntime"):
        fxquant.convert_deploy(both, "tensorrt", dummy_input=images(), output_path=tmp_path)


def test_a_wrapper_becomes_int8_with_the_ranges_that_it_has():
    served, x = Serving(calibrated(lively(Autoencoder()), "onnxruntime")).eval(), images()
    assert snr(served(x), fxquant.convert_to_int8(served, 0.01 * x)(x)) > 45


@pytest.mark.parametrize("backend", ["tensorrt", "onnxruntime"])
def test_switching_a_part_reaches_its_activations(backend):
    model, x = lively(Autoencoder()), images()
    prepared = calibrated(model, backend)
    before = prepared(x)
    fxquant.disable_all(prepared.encoder)
    assert snr(model.encoder(x), prepared.encoder(x)) > 100 > snr(model(x), prepared(x))
    fxquant.enable_quantization(prepared.encoder)
    assert torch.equal(prepared(x), before)


def test_a_part_cannot_be_calibrated_without_the_whole():
    with pytest.raises(fxquant.FxquantError, match="whole"):
        fxquant.calibrate(calibrated(Autoencoder()).encoder, [images()])


def test_a_part_cannot_be_saved_without_the_whole(tmp_path):
    with pytest.raises(fxquant.FxquantError, match="whole"):
        fxquant.save(calibrated(Autoencoder()).encoder, tmp_path / "part.safetensors")


def unquantized(prepared):
    fxquant.disable_all(plain := copy.deepcopy(prepared))
    return plain


def test_lightning_fits_a_prepared_module():
    import pytorch_lightning as pl

    class Task(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = Autoencoder()

        def forward(self, x):
            return self.net(x)

        def training_step(self, batch, index):
            losses.append((self.net(batch) - batch).square().mean())
            return losses[-1]

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.02)

    losses, x, task = [], images(), Task()
    torch.optim.swa_utils.update_bn([x], task)
    prepared = calibrated(task, batch=x)
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    loader = torch.utils.data.DataLoader([x] * 5, batch_size=None)
    pl.Trainer(max_epochs=1, accelerator="cpu", enable_model_summary=False, **quiet).fit(prepared.train(), loader)
    assert losses[-1] < losses[0] and 20 < snr(unquantized(prepared)(x), prepared(x)) < 70
