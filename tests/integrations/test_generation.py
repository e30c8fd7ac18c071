"""Models that generate: their files in the real loops, and what the export refuses."""

import json
import os
import subprocess
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
import transformers

import fxquant
from fxquant.errors import ConfigError, VerificationError
from fxquant.integrations.transformers import export_for_generation, generation, with_decoder_inputs
from fxquant.integrations.transformers.rehearsal import Rehearsal
from fxquant.runtime.loading import load_runtime
from tests.integrations.hugging_face import SIZES, llama, quantized, text
from tests.test_docs import ROOT, blocks

slow = pytest.mark.skipif(not os.environ.get("FXQUANT_TEST_SLOW"), reason="set FXQUANT_TEST_SLOW=1")
TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
STACKS = {"vocab_size": 80, "d_model": 64, "decoder_start_token_id": 1, "init_std": 0.2, **TOKENS} | {
    f"{stack}_{name}": size
    for stack in ("encoder", "decoder")
    for name, size in (("layers", 1), ("attention_heads", 2), ("ffn_dim", 64))
}
LONGROPE = {"rope_type": "longrope", "original_max_position_embeddings": 512, "factor": 4.0} | {
    "short_factor": [1.0] * 16,
    "long_factor": [2.0] * 16,
}
FLOAT_ATTENTION = {"extra_quantizer_dict": {"exclude_attention": True}}


def decoder(kind, **options):
    config = transformers.AutoConfig.for_model(kind, **SIZES | TOKENS | options, initializer_range=0.2)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def bart():
    return transformers.BartForConditionalGeneration(transformers.BartConfig(**STACKS)).eval()


def t5():
    sizes = {"d_model": 64, "d_kv": 16, "d_ff": 64, "num_layers": 1, "num_heads": 2, "decoder_start_token_id": 0}
    return transformers.T5ForConditionalGeneration(transformers.T5Config(vocab_size=80, **sizes, **TOKENS)).eval()


def whisper():
    config = transformers.WhisperConfig(num_mel_bins=8, max_source_positions=20, begin_suppress_tokens=None, **STACKS)
    return transformers.WhisperForConditionalGeneration(config).eval()


def padded(rows, left):
    ids = torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, rows)), True, 0, "left" if left else "right")
    return {"input_ids": ids, "attention_mask": (ids != 0).long()}


def from_genai(folder, rows, count):
    load_runtime("onnxruntime")  # It turns telemetry off.
    og = pytest.importorskip("onnxruntime_genai")
    served, ids = og.Model(str(folder)), padded(rows, left=False)["input_ids"]
    params = og.GeneratorParams(served)
    params.set_search_options(max_length=ids.shape[1] + count, batch_size=len(rows))
    generator = og.Generator(served, params)
    generator.append_tokens(ids.numpy().astype(np.int32))
    while not generator.is_done():
        generator.generate_next_token()
    return [generator.get_sequence(row)[ids.shape[1] :].tolist() for row in range(len(rows))]


def check_in_genai(model, folder):
    for rows in ([[7]], [list(range(5, 75))], [[9, 8, 7, 6, 5], [11, 12]]):
        batch = padded(rows, left=True)
        expected = model.generate(**batch, max_new_tokens=6)[:, batch["input_ids"].shape[1] :]
        assert from_genai(folder, rows, 6) == expected.tolist()


def operators(path):
    return [node.op_type for node in onnx.load(path, load_external_data=False).graph.node]


def test_grouped_queries_with_quantized_attention_after_training(tmp_path):
    model = quantized(llama(num_key_value_heads=1, **TOKENS)).train()
    model(**text(), labels=text()["input_ids"]).loss.backward()
    torch.optim.SGD(model.parameters(), 1e-4).step()
    result = export_for_generation(model, text(), tmp_path)
    assert model.training and not result.notes
    assert 0 in result.verification["model.onnx"].sizes["past_sequence_length"]
    assert not result.verification["model.onnx"].unchecked and result.decoding.same == result.decoding.tokens
    assert {"RMSNormalization", "RotaryEmbedding", "Softmax"} <= set(operators(tmp_path / "model.onnx"))
    assert sorted(tmp_path.iterdir()) == list(result.files)
    check_in_genai(model.eval(), tmp_path)


def test_a_float_decoder_replaces_earlier_files_only_if_it_verifies(tmp_path, monkeypatch):
    model = llama(num_key_value_heads=1, **TOKENS)
    export, exported = generation._export, []

    def once(*args):
        exported[:] = exported or export(*args)
        return exported[0].clone(), exported[1]

    monkeypatch.setattr(generation, "_export", once)
    (tmp_path / "notes.txt").write_text("mine")
    tokenizer = transformers.BertTokenizer(vocab={"[UNK]": 0}, extra_special_tokens=["<a>"])
    export_for_generation(model, text(), tmp_path, tokenizer=tokenizer)
    assert "extra_special_tokens" not in (tmp_path / "tokenizer_config.json").read_text()  # Version 4 fails on a list.
    assert "<a>" in transformers.AutoTokenizer.from_pretrained(tmp_path).all_special_tokens
    check_in_genai(model, tmp_path)
    graph = onnx.load(tmp_path / "model.onnx").graph
    (attention,) = (node for node in graph.node if node.op_type == "Attention")
    assert attention.input[1:3] == ["present.0.key", "present.0.value"]
    assert graph.output[0].type.tensor_type.shape.dim[1].dim_value == 1

    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    with pytest.raises(VerificationError, match="logits of generate"):
        export_for_generation(
            llama(num_key_value_heads=1, **TOKENS), text(), tmp_path
        )  # It gets the first one's graph.
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before
    model.generation_config.suppress_tokens = [3]
    assert "suppress_tokens" in export_for_generation(model, text(), tmp_path, verify=False).notes[0]
    assert {file.name for file in before.keys() - {*tmp_path.iterdir()}} == {"tokenizer.json", "tokenizer_config.json"}


OPTIMUM = """
import sys, torch
from optimum import onnxruntime
folder, kind = sys.argv[1:]
batch, expected = torch.load(folder + "/case.pt")
found = getattr(onnxruntime, kind).from_pretrained(folder).generate(**batch, max_new_tokens=6)
assert found.tolist() == expected.tolist(), (found, expected)
"""


def check_in_optimum(model, folder, kind, batch):
    """Optimum needs transformers 4, so it runs only where FXQUANT_TEST_OPTIMUM names a Python that has it."""
    if python := os.environ.get("FXQUANT_TEST_OPTIMUM"):
        torch.save((batch, model.generate(**batch, max_new_tokens=6)), folder / "case.pt")
        subprocess.run(
            [python, "-c", OPTIMUM, folder, kind], check=True, env=os.environ | {"ORT_DISABLE_TELEMETRY": "1"}
        )


@pytest.mark.parametrize("make", [whisper, pytest.param(t5, marks=slow), pytest.param(bart, marks=slow)])
def test_an_encoder_decoder_stores_its_weights_once(make, tmp_path):
    model = make()
    batch = {"input_features": torch.randn(3, 8, 40)} if make is whisper else text(3)
    batches = with_decoder_inputs(model, [batch], 6)
    config = FLOAT_ATTENTION | {"extra_qconfig_dict": {"a_qscheme": {"dynamic": True}}}
    model = fxquant.calibrate(fxquant.prepare_by_platform(model, "onnxruntime", config), batches, progress=False)
    result = export_for_generation(model, batches[0], tmp_path)
    assert result.decoding.same == result.decoding.tokens and len(result.verification) == 3

    first, later = (
        {
            (entry.value, x.data_type)
            for x in onnx.load(tmp_path / name, load_external_data=False).graph.initializer
            for entry in x.external_data
            if entry.key == "offset"
        }
        for name in ("decoder_model.onnx", "decoder_with_past_model.onnx")
    )
    assert len(later) > 6 and later < first and len(first - later) == 2  # The cross-attention's keys and values.
    check_in_optimum(model, tmp_path, "ORTModelForSpeechSeq2Seq" if make is whisper else "ORTModelForSeq2SeqLM", batch)


@slow
@pytest.mark.parametrize(("kind", "options"), [("gpt2", {}), ("qwen2", {"num_key_value_heads": 1}), ("opt", {})])
def test_other_decoders_with_all_logits(kind, options, tmp_path):
    model = quantized(decoder(kind, **options), FLOAT_ATTENTION)
    export_for_generation(model, text(), tmp_path, all_logits=True)
    check_in_genai(model, tmp_path)
    check_in_optimum(model, tmp_path, "ORTModelForCausalLM", padded([[9, 8, 7], [11]], left=True))


@slow
def test_the_manual(tmp_path, monkeypatch):
    load_runtime("onnxruntime")
    monkeypatch.chdir(tmp_path)
    names = {"texts": (ROOT / "docs/generation.md").read_text("utf-8").split("\n\n")[1:12:3]}
    for sample in blocks(ROOT / "docs/generation.md", "python"):
        exec(sample, names)
    assert json.loads(Path("t5/config.json").read_text())["model_type"] == "t5"
    assert names["words"].decode(names["generator"].get_sequence(0)).startswith("The capital of France is ")


def test_decoder_inputs_are_the_generated_tokens_up_to_each_end():
    model, batch = bart(), text(4)
    model.generation_config.forced_eos_token_id = None
    generated = model.generate(**batch, max_new_tokens=6)
    model.generation_config.eos_token_id = generated[0, 3].item()
    completed, labelled = with_decoder_inputs(model, [batch, batch | {"labels": generated}], 6)
    assert "decoder_input_ids" not in labelled and "decoder_input_ids" not in batch
    lengths = completed["decoder_attention_mask"].sum(1)
    assert lengths[0] == generated[0, 1:].tolist().index(generated[0, 3]) + 1
    for row, length in enumerate(lengths):
        assert completed["decoder_input_ids"][row, :length].tolist() == generated[row, :length].tolist()
    assert with_decoder_inputs(llama(), [batch])[0].keys() == batch.keys()


def test_right_padding_is_tried():
    assert Rehearsal(decoder("gpt2"), text(), False).takes_right_padding()
    assert not Rehearsal(decoder("mpt"), text(), False).takes_right_padding()  # Its bias counts the padding.


def with_own_rule():
    model = llama()
    prepare = model.prepare_inputs_for_generation

    class Shifted(type(model)):
        def prepare_inputs_for_generation(self, *args, **kwargs):
            found = prepare(*args, **kwargs)
            return found | {"input_ids": found["input_ids"] // 2}

    model.__class__ = Shifted
    return model


@pytest.mark.parametrize(
    ("make", "example", "message"),
    [
        (lambda: decoder("mistral", num_key_value_heads=1, sliding_window=64), text(), "window of 64 tokens"),
        (lambda: decoder("mamba"), text(), "LinearAttentionLayer in its cache"),
        (lambda: llama(rope_parameters=LONGROPE), text(), "inv_freq' from call to call"),
        (with_own_rule, text(), "generate does more"),
        (lambda: quantized(llama(), backend="tensorrt"), text(), "prepared for Tensorrt"),
        (lambda: llama().model, text(), "no model of transformers that generates"),
        (llama, "Some text", "must be a dict with a batch of input_ids"),
        (llama, text() | {"pixel_values": torch.ones(1)}, "'pixel_values'"),
        (llama, text() | {"attention_mask": torch.ones(2)}, "must have the shape"),
    ],
)
def test_refusals(make, example, message, tmp_path):
    with pytest.raises(fxquant.FxquantError, match=message):
        export_for_generation(make(), example, tmp_path)
    assert not list(tmp_path.iterdir())


def test_a_checkpoint_keeps_its_config(tmp_path):
    (model := llama()).save_pretrained(tmp_path)
    with pytest.raises(ConfigError, match="another folder"):
        export_for_generation(model, text(), tmp_path)
