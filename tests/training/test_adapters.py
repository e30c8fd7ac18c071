"""PEFT's LoRA on transformers, whose attention stays Python and whose feed-forward blocks are traced."""

import copy

import peft
import pytest
import torch
import transformers

import fxquant
from fxquant.errors import CheckpointError
from tests.helpers import Residual, assert_deploys, calibrated, export, images, lively, run, snr

SIZES = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}


def bert():
    config = transformers.BertConfig(**SIZES, initializer_range=0.2, max_position_embeddings=8)
    return transformers.BertForSequenceClassification(config).eval()


def llama():
    config = transformers.LlamaConfig(**SIZES, initializer_range=0.2, use_cache=False, tie_word_embeddings=True)
    return transformers.LlamaForCausalLM(config).eval()


TASKS = {bert: "SEQ_CLS", llama: "CAUSAL_LM"}


def with_adapters(model, task=None, targets="all-linear"):
    torch.manual_seed(1)
    config = peft.LoraConfig(r=2, lora_alpha=1, target_modules=targets, init_lora_weights=False, task_type=task)
    return peft.get_peft_model(model, config).eval()


def text():
    return {"input_ids": torch.randint(1, 32, (32, 8), generator=torch.Generator().manual_seed(0))}


@torch.no_grad()
def logits(model):
    return model(**text()).logits


def assert_trains_adapters_alone(model):
    model.train()(**text()).logits.square().sum().backward()
    trained = {name for name, each in model.eval().named_parameters() if each.grad is not None}
    assert {name for name, _ in model.named_parameters() if "lora_" in name and name.endswith(".weight")} <= trained
    assert all("lora_" in name or "modules_to_save" in name for name in trained)


def assert_is_a_whole_model(merged, float_twin, folder):
    """It has the plan of its float twin, and is saved, loaded and exported like any other."""
    plan = fxquant.get_plan(merged)
    fresh = calibrated(float_twin, plan.backend, fxquant.get_config(merged), text())
    assert sorted(plan.rows()) == sorted(fxquant.get_plan(fresh).rows())
    fxquant.save(merged, folder / "saved")
    assert torch.equal(logits(fxquant.load(float_twin, folder / "saved")), logits(merged))


@pytest.mark.parametrize("adapters_first", [True, False])
@pytest.mark.parametrize(("build", "backend"), [(bert, "onnxruntime"), (llama, "tensorrt")])
def test_adapters_train_and_merge(build, backend, adapters_first, tmp_path):
    model = build()
    reference = with_adapters(copy.deepcopy(model), TASKS[build])
    if adapters_first:
        adapted = calibrated(reference, backend, batch=text())
    else:
        adapted = with_adapters(calibrated(model, backend, batch=text()), TASKS[build])
    expected = logits(reference)
    floor = snr(expected, logits(model)) + 8  # Adapters without effect would give 8 dB less.
    assert floor < snr(expected, logits(adapted)) < 60
    assert_trains_adapters_alone(adapted)
    merged = adapted.merge_and_unload()
    assert type(merged).__name__ == type(model).__name__ and floor < snr(expected, logits(merged)) < 60
    assert_is_a_whole_model(merged, reference.merge_and_unload(), tmp_path)
    assert snr(logits(merged), run(export(merged, tmp_path, text()["input_ids"]).onnx, text()["input_ids"])[0]) > 40


def test_a_result_of_quantize_merges_with_its_config(tmp_path):
    reference = with_adapters(bert(), "SEQ_CLS")
    layers = {
        "*.query": {"exclude": True},
        "*.lora_A": {"exclude": True},
        "base_model.model.bert.pooler.dense.base_layer": {"w_qscheme": {"bit": 7}},
    }
    quantized = fxquant.quantize(reference, [text()], "tensorrt", {"layers": layers}, progress=False)
    merged = copy.deepcopy(quantized).merge_and_unload()
    assert snr(logits(reference), logits(merged)) > 25 and snr(logits(reference), logits(quantized)) > 25
    ops = {op.name: op for op in fxquant.get_plan(merged).ops}
    assert ops["bert.encoder.layer.0.attention.self.query"].reason and ops["bert.pooler.dense"].weight.scheme.bit == 7
    assert_is_a_whole_model(merged, reference.merge_and_unload(), tmp_path)


def test_merging_lets_a_bn_fold(tmp_path):
    reference, x = with_adapters(lively(Residual()), targets=["conv", "fc"]), images(16)
    merged = calibrated(reference, batch=x).merge_and_unload()
    assert isinstance(merged, torch.fx.GraphModule) and merged.conv.bn is merged.bn
    assert snr(reference(x), merged(x)) > 25
    assert_deploys(merged, tmp_path, x)


def test_adapters_on_a_prepared_model_are_calibrated_and_taken_off_again(tmp_path):
    model = bert()
    adapted = with_adapters(calibrated(model, batch=text()), targets=["query", "value"])
    fxquant.save(adapted.get_base_model(), path := tmp_path / "adapted")
    with pytest.raises(CheckpointError, match=r"lacks .*lora_A"):
        fxquant.load(model, path)
    twin = with_adapters(bert(), targets=["query", "value"]).get_base_model()
    assert torch.equal(logits(fxquant.load(twin, path)), logits(adapted))
    fxquant.calibrate(adapted, [text()], progress=False)
    base = adapted.unload()
    assert snr(logits(model), logits(base)) > 25
    assert_is_a_whole_model(base, model, tmp_path)


def test_an_excluded_head_is_in_float_though_it_is_tied_to_the_embedding():
    config = {"extra_qconfig_dict": {"w_qscheme": {"bit": 4}}, "layers": {"lm_head": {"exclude": True}}}
    quantized = calibrated(llama(), config=config, batch=text())
    hidden = quantized.model(**text()).last_hidden_state
    assert torch.equal(quantized(**text()).logits, hidden @ quantized.model.embed_tokens.weight.T)
