"""The manual's page and the example, on a small model."""

import contextlib
import re

from ultralytics.engine.trainer import BaseTrainer
from ultralytics.utils import DEFAULT_CFG, SETTINGS

from tests.integrations.yolo import checkpoint, dataset, slow
from tests.test_docs import ROOT, blocks
from tests.test_package import python


@slow
def test_the_samples(tmp_path, monkeypatch):
    dataset(tmp_path), checkpoint(tmp_path / "best.pt")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("ultralytics.cfg.SETTINGS", {**SETTINGS, "runs_dir": "runs"})
    monkeypatch.setattr("ultralytics.cfg.TESTS_RUNNING", False)
    monkeypatch.setattr(DEFAULT_CFG, "plots", False)
    names, save = {}, BaseTrainer.save_model

    def save_and_interrupt(trainer):
        if save(trainer) and trainer.epoch == 0:
            raise KeyboardInterrupt

    monkeypatch.setattr(BaseTrainer, "save_model", save_and_interrupt)
    for sample in blocks(ROOT / "docs/ultralytics.md", "python"):
        with contextlib.suppress(KeyboardInterrupt):
            exec(sample, names)
    assert names["result"].summary.figures["verified"]
    assert len((tmp_path / "runs/detect/qat/results.csv").read_text().splitlines()) == 4


@slow
def test_the_example(tmp_path):
    arguments = checkpoint(tmp_path / "best.pt"), dataset(tmp_path), "--epochs", 2, "--backend", "openvino"
    output = python(ROOT / "examples/ultralytics_yolo.py", *arguments, cwd=tmp_path)
    assert "Resuming training" in output and len(re.findall(r"(?:float|PTQ|QAT): mAP50-95 \d", output)) == 3
