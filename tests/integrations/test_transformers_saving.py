"""save_pretrained and from_pretrained."""

import abc
import sys

import pytest
import torch
import transformers
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForSequenceClassification
from transformers.quantizers.auto import AUTO_QUANTIZATION_CONFIG_MAPPING

import fxquant
from fxquant.analysis.comparison import Comparison
from fxquant.errors import CheckpointError, ConfigError
from tests.helpers import snr
from tests.integrations.hugging_face import bert, llama, output, quantized, text

LAYERS = {"*.query": {"exclude": True}, "bert.pooler": {"w_qscheme": {"bit": 7}}, "classifier": {"exclude": True}}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    torch.manual_seed(0)
    model, folder = quantized(bert(), {"layers": LAYERS}), tmp_path_factory.mktemp("saved")
    model.save_pretrained(folder)
    return model, folder


def test_every_bit_comes_back(saved):
    model, folder = saved
    loaded, report = AutoModelForSequenceClassification.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()) and not any(each.training for each in loaded.modules())
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)
    assert torch.equal(output(loaded), output(model)) and str(fxquant.get_plan(loaded)) == str(fxquant.get_plan(model))
    assert torch.equal(output(fxquant.load(bert(), folder / "model.safetensors")), output(model))


@pytest.mark.parametrize(("dtype", "packed"), [(torch.bfloat16, False), (torch.float32, True)])
def test_a_tied_decoder_in_shards_replaces_an_earlier_save(dtype, packed, tmp_path):
    model = llama(attn_implementation="eager").to(dtype)
    model.save_pretrained(tmp_path)
    model = quantized(model)
    model.save_pretrained(tmp_path, max_shard_size="20KB", packed=packed)
    assert len(list(tmp_path.glob("model-*"))) > 1 and not (tmp_path / "model.safetensors").exists()
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path)
    assert loaded.lm_head.weight is loaded.model.embed_tokens.weight and loaded.lm_head.weight.requires_grad
    assert torch.equal(output(loaded), output(model))
    assert torch.equal(output(AutoModel.from_pretrained(tmp_path)), output(model.model))
    other = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float64)
    assert other.lm_head.weight.dtype == torch.float64 and snr(output(model), output(other)) > 15


def test_other_classes_get_the_quantized_base(saved, tmp_path, caplog):
    model, folder = saved
    assert torch.equal(output(AutoModel.from_pretrained(folder)), output(model.bert))
    tagger = transformers.AutoModelForTokenClassification.from_pretrained(folder)  # Its base has no pooler.
    assert torch.equal(output(tagger.bert), output(model.bert)) and "in float: classifier" in caplog.text
    tagger.save_pretrained(tmp_path)
    assert torch.equal(output(type(tagger).from_pretrained(tmp_path)), output(tagger))
    wider = AutoModelForSequenceClassification.from_pretrained(tmp_path, num_labels=5, ignore_mismatched_sizes=True)
    assert torch.equal(output(wider.bert), output(model.bert)) and output(wider).shape == (3, 5)


def test_a_part_is_saved_by_itself(saved, tmp_path):
    saved[0].bert.save_pretrained(tmp_path)
    loaded = AutoModel.from_pretrained(tmp_path)
    assert torch.equal(loaded(**text()).pooler_output, saved[0].bert(**text()).pooler_output)


def test_a_float_copy_is_saved_in_float(saved, tmp_path):
    model = fxquant.to_float(AutoModelForSequenceClassification.from_pretrained(saved[1]))
    assert not hasattr(model.config, "quantization_config")
    with pytest.raises(ConfigError, match="for a quantized model"):
        model.save_pretrained(tmp_path, packed=True)
    model.save_pretrained(tmp_path)
    assert "fxquant" not in (tmp_path / "config.json").read_text()
    assert torch.equal(output(type(model).from_pretrained(tmp_path)), output(model))


def test_a_damaged_file_is_refused(saved, tmp_path):
    saved[0].save_pretrained(tmp_path)
    data = (file := tmp_path / "model.safetensors").read_bytes()
    file.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))
    with pytest.raises(CheckpointError, match="checksum"):
        AutoModel.from_pretrained(tmp_path)


@pytest.mark.parametrize("cls", [AutoModel, transformers.BertForSequenceClassification])
def test_without_the_import_the_error_names_it(cls, saved, monkeypatch):
    monkeypatch.delitem(AUTO_QUANTIZATION_CONFIG_MAPPING, "fxquant")  # A new process would take 10 seconds.
    with pytest.raises(ValueError, match=r"Run `import fxquant\.integrations\.transformers`"):
        cls.from_pretrained(saved[1])


def test_a_module_with_an_abstract_first_base_is_prepared():
    class Outer(abc.ABC, torch.nn.Module):  # As those of sentence-transformers are.
        def __init__(self):
            super().__init__()
            self.inner = bert()

        def forward(self, **inputs):
            return self.inner(**inputs)

    model = Outer().eval()
    assert 10 < snr(output(model), output(quantized(model))) < 60


def test_a_comparison_leaves_padding_out():
    comparison, exact = Comparison(bert()), torch.randn(8, 8, 4)
    comparison.add(text(), exact, exact * 1.01 + (text()["attention_mask"] == 0)[..., None])
    assert comparison.figures()["snr_db"] == pytest.approx(40, abs=0.1)


def test_another_release_of_transformers_still_prepares(monkeypatch):
    class Own(transformers.BertModel):
        pass

    model = Own(transformers.BertConfig(num_hidden_layers=1, hidden_size=12, intermediate_size=12, vocab_size=9))
    monkeypatch.setattr(sys.modules["transformers"], "__version__", "4.57.1")
    with pytest.warns(UserWarning, match="With transformers 4.57.1, from_pretrained cannot"):
        assert fxquant.get_plan(fxquant.prepare_by_platform(model, "onnxruntime")).ops


_SIZES = {"num_hidden_layers": 1, "hidden_size": 48, "intermediate_size": 16, "num_attention_heads": 2}


def test_a_tower_does_not_open_in_float(tmp_path):
    config = transformers.CLIPConfig(text_config=_SIZES | {"vocab_size": 99}, vision_config=_SIZES | {"image_size": 32})
    batch = {"input_ids": torch.randint(99, (2, 5)), "pixel_values": torch.randn(2, 3, 32, 32)}
    prepared = fxquant.prepare_by_platform(transformers.CLIPModel(config).eval(), "onnxruntime")
    fxquant.calibrate(prepared, [batch], progress=False).save_pretrained(tmp_path)
    for tower in (transformers.CLIPVisionModel, transformers.CLIPTextModel):
        with pytest.raises(ValueError, match="open the whole model with its own class"):
            tower.from_pretrained(tmp_path)
    assert torch.equal(AutoModel.from_pretrained(tmp_path)(**batch).image_embeds, prepared(**batch).image_embeds)


def test_tying_again_changes_nothing_and_resizing_is_refused():
    model = transformers.RobertaForMaskedLM(transformers.RobertaConfig(vocab_size=99, **_SIZES)).eval()
    prepared = fxquant.prepare_by_platform(model, "onnxruntime", {"extra_qconfig_dict": {"embeddings": True}})
    before = fxquant.calibrate(prepared, [ids := torch.randint(99, (2, 5))], progress=False)(ids).logits
    prepared.tie_weights()
    with pytest.raises(ConfigError, match="Resize it in the float model"):
        prepared.resize_token_embeddings(120)
    assert torch.equal(prepared(ids).logits, before)
    assert model.resize_token_embeddings(120).num_embeddings == 120
