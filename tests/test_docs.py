"""The manual's samples run, and its links and names exist."""

import re
import shlex
from pathlib import Path

import pytest
import torch
import torchvision
import typer
from ruamel.yaml import YAML

import fxquant
from fxquant.cli.app import app
from fxquant.prepare_by_platform import FakeQuantizeDict, ObserverDict
from tests.helpers import Residual, calibrated, export, images, lively

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.MULTILINE | re.DOTALL)


PRETRAINED = ("ultralytics", "generation", "transformers")  # Their samples need models, and run in tests/integrations.
WITH_SAMPLES = [page for page in PAGES if blocks(page, "python") and page.stem not in PRETRAINED]


@pytest.mark.parametrize("page", WITH_SAMPLES, ids=lambda page: page.name)
def test_python_samples(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FXQUANT_CACHE", str(tmp_path / "cache"))
    model, x = lively(Residual()), images()
    batches = [(each, model(each).argmax(1)) for each in images(16).split(4)]
    names = {"model": model, "x": x, "images": x.numpy(), "batches": batches, "held_out": batches[:1]}
    if page.stem in ("engines", "runners", "aot"):
        export(calibrated(model), "out", x)
    state = {name: value.clone() for name, value in model.state_dict().items()}
    for sample in blocks(page, "python"):
        if "dla_core" in sample:
            with pytest.raises(fxquant.FxquantError, match="DLA"):
                exec(sample, names)
        else:
            exec(sample, names)
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)


def test_command_lines_and_configs_parse():
    lines = [line for page in PAGES for block in blocks(page, "sh") for line in block.splitlines()]
    commands = [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("fxquant ")]
    assert {name for name, *_ in commands} == set(typer.main.get_command(app).commands)
    for name, *arguments in commands:
        typer.main.get_command(app).commands[name].make_context(name, arguments)
    (config,) = blocks(ROOT / "docs/cli.md", "yaml")
    prepared = fxquant.prepare_by_platform(torchvision.models.resnet18(), "tensorrt", YAML(typ="safe").load(config))
    assert [op.name for op in fxquant.get_plan(prepared).float_ops] == ["fc"]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for file, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / file if file else page
        assert target.exists(), file
        headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE) if anchor else []
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]


def test_the_reference_is_complete():
    api, config, backends = ((ROOT / f"docs/{name}.md").read_text("utf-8") for name in ("api", "config", "backends"))
    assert not [name for name in fxquant.__all__ if f"`{name}`" not in api]
    classes = [name for name, cls in (ObserverDict | FakeQuantizeDict).items() if cls.__module__.startswith("fxquant.")]
    assert not [name for name in classes if f"`{re.sub('Observer|FakeQuantize', '', name)}`" not in config]
    assert not [each for each in fxquant.BackendType if f"| `{each.value}` |" not in backends]
