"""The report, in a real browser."""

import html
import json
import os
import re
import shutil
import subprocess

import pytest
import torch
from ruamel.yaml import YAML
from torch import nn

import fxquant
from tests.detectors import Yolo, squares
from tests.helpers import Residual, calibrated, export, lively, snr
from tests.ptq.models import Transformer, smooth

HOSTILE = '<img src=x onerror="document[`title`]=1">$x_{$ & [é]'
CHECK = """<script>addEventListener("load", () => {
  const column = n => [...document.querySelectorAll("tbody tr")].map(row => row.cells[n].textContent);
  const names = column(1);
  document.querySelectorAll("th button")[6].click();
  const facts = {names, sorted: column(6), first: column(1)[0], title: document.title,
    images: [...document.images].map(each => each.naturalWidth), config: document.querySelector("#config")?.textContent,
    overflow: document.documentElement.scrollWidth - innerWidth, height: document.body.scrollHeight,
    requests: performance.getEntriesByType("resource").map(each => each.name)};
  facts.boxes = [...document.querySelectorAll(".box")].map(box => {
    const own = box.getBoundingClientRect(), all = box.parentNode.querySelector("img").getBoundingClientRect();
    return [box.className, box.textContent, (own.left - all.left) / all.width, (own.bottom - all.top) / all.height];
  });
  document.body.textContent = "FACTS" + JSON.stringify(facts) + "END";
})</script>"""


def in_browser(path):
    browser = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if browser is None:
        pytest.skip("needs Chromium")
    (checked := path.with_name("checked.html")).write_text(path.read_text("utf-8") + CHECK, "utf-8")
    flags = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"]
    flags += ["--disable-component-update", "--disable-sync", f"--user-data-dir={path.parent / 'profile'}"]
    flags += ["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)
    page = subprocess.run([browser, *flags, "--dump-dom", checked.as_uri()], capture_output=True, timeout=120).stdout
    return json.loads(html.unescape(re.search("FACTS(.*)END", page.decode())[1]))


def test_the_verdict_and_a_config_that_helps(tmp_path):
    model, x = lively(Residual()), smooth(32)
    prepared = calibrated(model, "onnxruntime", {"layers": {"conv": {"w_qscheme": {"bit": 3}}}}, smooth(64))
    batches = ((part, model(part).argmax(1)) for part in x.split(8))
    summary = fxquant.report(model, prepared, batches, tmp_path / "r.html", exported=export(prepared, tmp_path, x[:5]))
    figures = summary.figures
    assert (figures["examples"], figures["float_top1"], figures["verified"]) == (32, 100, True)
    assert figures["snr_db"] == pytest.approx(snr(model(x), prepared(x)), abs=0.1) and "Top-1" in summary._repr_html_()
    facts = in_browser(summary.path)
    assert facts["first"] == "conv" and len(facts["images"]) == 5 and all(facts["images"]) and not facts["requests"]
    better = calibrated(model, "onnxruntime", YAML(typ="safe").load(facts["config"]), smooth(64))
    assert snr(model(x), better(x)) > figures["snr_db"] + 6


def test_lost_boxes_are_drawn_where_they_are(tmp_path):
    model, (images, targets) = Yolo(), squares(3)
    blind = calibrated(model, "onnxruntime", batch=images / 10)  # It clips the bright squares away.
    targets[2] |= {"name": HOSTILE, "window": [0, 0, 64, float(targets[2]["boxes"][0, 3])]}
    summary = fxquant.report(model, blind, [(images[2:], targets[2:])], tmp_path / "r.html")
    assert (summary.figures["kept_boxes"], summary.figures["most_changed"]) == (0, [HOSTILE])
    facts = in_browser(summary.path)
    assert [box[0] for box in facts["boxes"]] == ["box lost", "box float"] and "<b>blue</b> 0.9" in facts["boxes"][0][1]
    assert facts["boxes"][0][2:] == pytest.approx([targets[2]["boxes"][0, 0].item() / 64, 1], abs=0.01)
    assert (
        facts["images"][:2] == [64, 64] and facts["title"] != "1" and facts["overflow"] <= 0 and not facts["requests"]
    )


def test_work_counts_attention_and_a_foreign_file_does_not_verify(tmp_path):
    model, x = Transformer(), smooth(8)
    whole, part = calibrated(model), calibrated(model, config={"extra_quantizer_dict": {"exclude_attention": True}})
    assert fxquant.report(model, whole, [x], tmp_path / "r.html").figures["quantized_work"] == 100
    figures = fxquant.report(model, part, [x], tmp_path / "r.html", exported=export(whole, tmp_path, x).onnx).figures
    weighted = 48 * 32 + 4 * 32 * 32 + 2 * 32 * 64 + 32 * 10
    assert figures["quantized_work"] == pytest.approx(100 * weighted / (weighted + 2 * 16 * 32))
    assert figures["verified"] is False


class Deep(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleDict({HOSTILE if n == 7 else f"block_{n}": nn.Linear(8, 8) for n in range(500)})
        self.layers[HOSTILE].weight.data *= 99

    def forward(self, x):
        for layer in self.layers.values():
            x = x + 0.05 * layer(x) if x.shape[0] else x
        return x


def test_500_layers_and_names_that_look_like_markup(tmp_path):
    model, x = Deep(), torch.randn(16, 8)
    summary = fxquant.report(model, calibrated(model, batch=x), [x], tmp_path / "r.html", title=HOSTILE)
    facts = in_browser(summary.path)
    assert len(facts["names"]) == 500 and facts["first"] == f"layers.{HOSTILE}" and facts["title"].startswith(HOSTILE)
    shares = [float(each.rstrip("%")) for each in facts["sorted"]]
    assert shares == sorted(shares, reverse=True) and all(facts["images"])
    assert facts["overflow"] <= 0 and facts["height"] < 3000 and "<img" not in summary._repr_html_()
    config = YAML(typ="safe").load(facts["config"])
    assert f"layers.{HOSTILE}" in [
        op.name for op in fxquant.get_plan(calibrated(model, config=config, batch=x)).float_ops
    ]
