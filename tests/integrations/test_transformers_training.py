"""Trainer, and the checkpoints of PEFT's adapters."""

import peft
import pytest
import torch
import transformers
from transformers import AutoModelForSequenceClassification

import fxquant
from fxquant.nn.ranges import quantizers
from tests.integrations.hugging_face import bert, output, quantized, slow, text

ROWS = [{name: x[row] for name, x in text().items()} | {"labels": row % 2} for row in range(8)]


@pytest.fixture(autouse=True)
def no_collection(monkeypatch):
    """Trainer collects garbage several times in a run, which takes longer than the steps."""
    monkeypatch.setattr("gc.collect", lambda *_: 0)


def trainer(model, folder, **options):
    settings = {"per_device_train_batch_size": 4, "max_steps": 4, "save_steps": 2, "learning_rate": 1e-3} | options
    arguments = transformers.TrainingArguments(folder, report_to="none", use_cpu=True, disable_tqdm=True, **settings)
    return transformers.Trainer(model, arguments, train_dataset=ROWS, eval_dataset=ROWS)


def with_adapter(model):
    return peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["query", "value"], task_type="SEQ_CLS"))


def with_trained_scales(model):
    for quantizer in quantizers(model).values():
        quantizer.requires_grad_(True)
    return model


BUILDERS = {
    "prepared": lambda: fxquant.prepare_by_platform(bert(), "onnxruntime"),
    "adapter last": lambda: with_trained_scales(with_adapter(quantized(bert()))),
    "adapter first": lambda: with_trained_scales(quantized(with_adapter(bert()))),
}


@pytest.mark.parametrize("kind", ["prepared", "adapter last", pytest.param("adapter first", marks=slow)])
def test_a_resumed_run_ends_where_the_whole_one_does(kind, tmp_path):
    def trained(checkpoint):
        torch.manual_seed(0)
        trainer(model := BUILDERS[kind](), tmp_path).train(resume_from_checkpoint=checkpoint)
        return model.eval()

    whole, resumed = trained(None), trained(tmp_path / "checkpoint-2")
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict(), rtol=0, atol=0)
    if "adapter" not in kind:
        loaded = AutoModelForSequenceClassification.from_pretrained(tmp_path / "checkpoint-4")
        assert torch.equal(output(loaded), output(whole))


def test_the_best_model_is_loaded_at_the_end(tmp_path):
    best = {"load_best_model_at_end": True, "metric_for_best_model": "loss", "greater_is_better": True}
    job = trainer(model := quantized(bert()), tmp_path, eval_strategy="steps", eval_steps=2, **best)
    job.train()
    first, last = (AutoModelForSequenceClassification.from_pretrained(tmp_path / f"checkpoint-{n}") for n in (2, 4))
    assert torch.equal(output(model.eval()), output(first)) and not torch.equal(output(model), output(last))


@pytest.mark.filterwarnings("error::UserWarning:peft")
def test_an_adapter_brings_its_scales_to_a_saved_base(tmp_path):
    (base := quantized(bert())).save_pretrained(tmp_path / "base")
    with_adapter(base).save_pretrained(tmp_path / "of no folder")
    with pytest.raises(OSError, match="fxquant quantized"):
        peft.AutoPeftModelForSequenceClassification.from_pretrained(tmp_path / "of no folder")
    adapted = with_adapter(AutoModelForSequenceClassification.from_pretrained(tmp_path / "base"))
    trainer(with_trained_scales(adapted), tmp_path, max_steps=2).train()
    for cls in (peft.AutoPeftModelForSequenceClassification, AutoModelForSequenceClassification):
        assert torch.equal(output(cls.from_pretrained(tmp_path / "checkpoint-2")), output(adapted.eval()))


@slow
def test_an_adapter_that_transformers_adds_keeps_the_scales(tmp_path):
    quantized(bert()).save_pretrained(tmp_path / "base")
    model = AutoModelForSequenceClassification.from_pretrained(tmp_path / "base")
    model.add_adapter(peft.LoraConfig(r=2, target_modules=["query"], init_lora_weights=False))
    for quantizer in quantizers(model).values():
        quantizer.scale.data *= 1.5
    model.save_pretrained(tmp_path / "adapter")
    loaded = AutoModelForSequenceClassification.from_pretrained(tmp_path / "adapter")
    assert torch.equal(output(loaded), output(model.eval()))
