"""The command line on folders of transformers."""

import json
import random
import shutil

import onnx
import pytest
import torch
import transformers
from PIL import Image
from typer.testing import CliRunner

import fxquant
from fxquant.cli.app import app
from fxquant.cli.options import Quantize
from fxquant.cli.pretrained.data import open_examples
from fxquant.cli.pretrained.models import load_model, load_processor
from tests.helpers import snr
from tests.integrations.hugging_face import SIZES, bert, llama, slow
from tests.test_docs import ROOT, blocks

WORDS = [f"w{number}" for number in range(75)]


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    torch.manual_seed(0)
    folder, choose = tmp_path_factory.mktemp("project"), random.Random(0).choices
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS]
    tokenizer = transformers.BertTokenizer({token: number for number, token in enumerate(tokens)})
    for name, model in (("encoder", bert()), ("decoder", llama()), ("bare", bert(transformers.BertModel))):
        model.save_pretrained(folder / name)
        if name != "bare":
            tokenizer.save_pretrained(folder / name)
    lines = [" ".join(choose(WORDS, k=length)) for length in (*range(2, 13), 40)]
    (folder / "texts.txt").write_text("\ufeff" + "\r\n \r\n".join(lines), "utf-8", newline="")
    (folder / "wide.txt").write_text("w1 w2\nw3", "utf-16")
    (folder / "rows.csv").write_text("text\nw1")
    return folder


@pytest.fixture
def cli(project, monkeypatch):
    monkeypatch.chdir(project)

    def run(line, code=0):
        result = CliRunner().invoke(app, [*line.split(), "--json"], catch_exceptions=False)
        assert result.exit_code == code, result.output
        return json.loads(result.stdout)

    return run


def examples(folder, data, **flags):
    model = load_model(options := Quantize(model=str(folder), data=data, **flags))
    return open_examples(data, options, model, load_processor(options, model), 99)


@slow
def test_an_encoder_goes_from_text_to_a_file_of_any_length(cli, caplog, monkeypatch):
    monkeypatch.setattr("fxquant.analysis.deployment.Deployment.timings", lambda *_: {})  # It makes a second export.
    result = cli("quantize hf:encoder --data texts.txt --packed")
    assert result["verified"] and "1 of the 12 texts that are used are cut to 32 tokens" in caplog.text
    inputs = transformers.AutoTokenizer.from_pretrained("out")(
        ["w1 w2 w3", "w4", "w5"], padding=True, return_tensors="pt"
    )
    saved = transformers.AutoModelForSequenceClassification.from_pretrained("out/model_checkpoint")
    served = fxquant.create_runner("out/model.onnx", "onnxruntime").run({k: x.numpy() for k, x in inputs.items()})
    assert snr(saved(**inputs).logits, torch.from_numpy(served["logits"])) > 30
    planned = cli("plan out/model_checkpoint")
    assert planned["backend"] == "ONNXRuntime" and any(layer["weight"] for layer in planned["layers"])


@slow
def test_a_decoder_is_exported_in_int4_with_its_cache(cli):
    result = cli("quantize decoder --data texts.txt --length 8 --config int4 --out cached")
    assert result["quantized_perplexity"] == pytest.approx(result["float_perplexity"], rel=0.5)
    assert "MatMulNBits" in {node.op_type for node in onnx.load("cached/model.onnx").graph.node}
    assert "generation loop" in cli("verify decoder cached/model.onnx", code=1)["error"]


def test_int4_is_a_config(cli):
    assert any("int4" in str(layer["weight"]) for layer in cli("plan decoder --config int4")["layers"])


@slow
def test_the_manual(project, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    shutil.copytree(project / "encoder", "sentence-transformers/all-MiniLM-L6-v2")  # A folder comes before the hub.
    names = {"texts": ["w1 w2 w3", "w4 w5", "w6"] * 4}
    for sample in blocks(ROOT / "docs/transformers.md", "python"):
        exec(sample, names)
    inputs = names["tokenizer"](["A text to embed."], return_tensors="pt")
    assert snr(names["adapted"](**inputs).last_hidden_state, torch.from_numpy(names["hidden"])) > 30


def test_a_decoder_reads_running_text(project):
    found = examples(project / "decoder", project / "texts.txt", length=16)
    ids = torch.cat([batch["input_ids"] for batch in found])
    words = (project / "texts.txt").read_text("utf-8-sig").split()
    assert ids.shape == (7, 16) and ids.flatten().tolist() == [5 + WORDS.index(word) for word in words[:112]]


def test_images_go_through_the_processor(tmp_path):
    transformers.ViTModel(transformers.ViTConfig(**SIZES, image_size=16, patch_size=8)).save_pretrained(tmp_path)
    processor = transformers.ViTImageProcessor(size={"height": 16, "width": 16}, image_mean=0.25, image_std=2.0)
    processor.save_pretrained(tmp_path)
    (photos := tmp_path / "photos").mkdir()
    (image := Image.effect_noise((30, 3), 50).convert("RGB")).save(photos / "a.png")
    expected = processor(image, return_tensors="pt")["pixel_values"]
    assert torch.equal(examples(tmp_path, photos).inputs(1)["pixel_values"], expected)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("quantize encoder --data wide.txt", "Save it as UTF-8"),
        ("quantize encoder --data rows.csv", "holds records"),
        ("quantize encoder --data texts.txt --length 33", "more than the 32 tokens"),
        ("quantize encoder --data texts.txt --out encoder", "another --out"),
        ("quantize decoder --data texts.txt", "less than two pieces of 256"),
        ("quantize bare --data texts.txt", "has no tokenizer"),
        ("plan bare --model-class AutoModelForMaskedLM", "would be random"),
        ("plan bare --model-class AutoModle", "Did you mean 'AutoModel'"),
        ("plan hf:.", "no config.json"),
        ("plan timm:resnet18 --model-class AutoModel", "for a model of transformers"),
    ],
)
def test_bad_input_is_named(cli, line, message):
    assert message in cli(line, code=1)["error"]


def test_a_model_s_own_code_runs_only_if_asked_for(cli, project, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(project / "modules"))
    (folder := project / "custom").mkdir()
    (folder / "config.json").write_text(json.dumps({"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}))
    (folder / "own.py").write_text("raise RuntimeError('it ran')")
    assert "it ran" not in (refusal := cli("plan custom", code=1)["error"]) and "--run-code" in refusal
    assert "it ran" in cli("plan custom --run-code", code=1)["error"]
