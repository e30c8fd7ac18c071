"""What `quantize` does for models of sequences: it chooses dynamic scales, and it leaves padding out."""

import pytest
import torch
import transformers
from torch import nn

import fxquant
from fxquant.utils.padding import padding_of
from tests.helpers import activation_quantizers, assert_deploys, snr


class Tokens(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm, self.last = nn.Linear(32, 32, bias=False), nn.LayerNorm(32), nn.Linear(32, 16)

    def forward(self, x, attention_mask=None):
        return self.last(self.norm(self.first(x)))


def tokens(count, spread):
    """Batches in which the tokens, or whole batches, differ in size by up to 1,000 times."""
    return [torch.randn(4, 24, 32) * 1000 ** torch.rand(spread) for _ in range(count)]


def schemes(model):
    return {op.name: str(op.activation.scheme) for op in fxquant.get_plan(model).ops}


@pytest.mark.parametrize(("spread", "scheme"), [((), "uint8 asymmetric dynamic"), ((24, 1), "int8 dynamic per token")])
def test_the_scale_is_chosen_by_error_and_travels_with_the_state(spread, scheme, tmp_path):
    model, batches, (x,) = Tokens().eval(), tokens(12, spread), tokens(1, spread)
    quantized = fxquant.quantize(model, batches, "onnxruntime", progress=False)
    static = {"extra_qconfig_dict": {"a_qscheme": {"dynamic": False}}}
    plain = fxquant.quantize(model, batches, "onnxruntime", static, progress=False)
    assert schemes(quantized)["first"] == scheme
    assert not any("dynamic" in each for each in schemes(plain).values())
    others = [*tokens(4, spread), torch.randn(4, 24, 32)]
    assert min(snr(model(each), quantized(each)) for each in others) > 35

    fresh = fxquant.prepare_by_platform(model, "onnxruntime", fxquant.get_config(quantized)).eval()
    for source in (plain, quantized, plain, quantized):
        fresh.load_state_dict(source.state_dict())
        assert torch.equal(fresh(x), source(x)) and schemes(fresh) == schemes(source)
    fxquant.save(quantized, path := tmp_path / "saved.safetensors")
    assert torch.equal(fxquant.load(model, path)(x), quantized(x))
    assert_deploys(fresh, tmp_path, x)
    fresh.train()(x).sum().backward()
    assert all(each.grad is not None for each in fresh.parameters())  # DDP waits for all.


def padded_batches(filling):
    generator, mask = torch.Generator().manual_seed(0), (torch.arange(24) < torch.tensor([[24], [9], [15], [3]])).long()
    values = (torch.randn(4, 24, 32, generator=generator) for _ in range(10))
    return [{"x": torch.where(mask[..., None] == 1, x, filling * x.roll(1)), "attention_mask": mask} for x in values]


@pytest.mark.parametrize("backend", ["tensorrt", "openvino"])
def test_what_the_padding_holds_changes_nothing(backend):
    model = Tokens().eval()
    quiet, loud = (fxquant.quantize(model, padded_batches(each), backend, progress=False) for each in (0, 1000))
    assert fxquant.get_accuracy(quiet) == fxquant.get_accuracy(loud)
    assert torch.equal(quiet(x := torch.randn(2, 5, 32)), loud(x))


def test_calibration_leaves_padding_out_whoever_makes_the_call():
    prepared = fxquant.prepare_by_platform(Tokens(), "onnxruntime")
    fxquant.calibrate(prepared, padded_batches(1000), lambda model, batch: model(*batch.values()), progress=False)
    assert all(each.scale < 0.05 for each in activation_quantizers(prepared).values())


def test_a_mask_is_not_taken_for_that_of_another_sequence():
    mask, other = torch.tensor([[1, 0, 0]]), torch.tensor([[1, 1, 0]])
    assert not padding_of({"attention_mask": mask, "decoder_input_ids": other})
    assert not padding_of({"attention_mask": mask, "labels": other}, is_encoder_decoder=True)
    assert padding_of({"attention_mask": mask, "labels": other})[1, 3].tolist() == [[False, True, True]]
    assert padding_of({"attention_mask": mask, "decoder_attention_mask": other})[1, 3].tolist() == [
        [False, False, True]
    ]
    assert not padding_of({"attention_mask": torch.tensor([[0.0, 0.0, -1e9]])})


@pytest.mark.parametrize("scheme", [{"dynamic": True}, {"per_token": True}])
def test_scales_from_the_config_are_kept_and_smoothed(scheme):
    model, batches = nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 32)), tokens(6, (32,))
    config = {"extra_qconfig_dict": {"a_qscheme": scheme}}
    quantized = fxquant.quantize(model, batches, "onnxruntime", config, progress=False)
    assert schemes(quantized) == schemes(fxquant.prepare_by_platform(model, "onnxruntime", config))
    assert snr(model(batches[0]), quantized(batches[0])) > 30


def test_stacked_experts_are_said_to_stay_in_float():
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_key_value_heads": 2}
    model = transformers.MixtralModel(transformers.MixtralConfig(num_hidden_layers=1, vocab_size=50, **sizes))
    quantized = fxquant.quantize(model, [torch.randint(50, (4, 6))], "onnxruntime", progress=False)
    assert "layers.0.mlp.experts" in {op.name for op in fxquant.get_plan(quantized).float_ops}
    assert any("experts" in note for note in fxquant.get_accuracy(quantized)["notes"])


def test_an_untraced_patch_embedding_keeps_its_result():
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "image_size": 16, "patch_size": 4}
    model = transformers.ViTModel(transformers.ViTConfig(num_hidden_layers=1, **sizes), add_pooling_layer=False).eval()
    quantized = fxquant.quantize(model, [torch.randn(20, 3, 16, 16)], "onnxruntime", progress=False)
    assert "embeddings.patch_embeddings.projection" in {op.name for op in fxquant.get_plan(quantized).float_ops}
    assert snr(model(x := torch.randn(4, 3, 16, 16))[0], quantized(x)[0]) > 50
