"""An export replaces the earlier files of its name as a set, and touches no others."""

import shutil
from pathlib import Path

import pytest
import torch
from torch import nn

import fxquant
from fxquant.convert_deploy import convert_onnx
from tests.deploy.sessions import deploy
from tests.helpers import calibrated, cbr, images, lively


def small(backend="tensorrt"):
    return calibrated(lively(nn.Sequential(cbr(3, 4))), backend)


def contents(folder):
    return {each.name: each.read_bytes() for each in folder.iterdir()}


@pytest.fixture(scope="module")
def first_export(tmp_path_factory):
    torch.manual_seed(0)
    return deploy(small(), tmp_path_factory.mktemp("first"), images(), verify=False).onnx.parent


@pytest.fixture
def folder(first_export, tmp_path):
    return shutil.copytree(first_export, tmp_path / "out")


def test_each_backend_leaves_only_its_own_files_and_the_users(folder):
    others = {"net.engine", "net_notes.txt", "net_v2.onnx", "net_v2_calibration.cache"}
    for name in others:
        (folder / name).write_text("mine")
    for backend in ("onnxruntime", "tengine_u8", "tensorrt"):
        result = deploy(small(backend), folder, images(), deploy_to_qlinear=backend == "onnxruntime", verify=False)
        assert contents(folder).keys() == others | {each.name for each in result.files}
    assert all(contents(folder)[name] == b"mine" for name in others)


@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_text("damaged")])
def test_tables_go_even_if_their_model_is_lost(folder, damage):
    damage(folder / "net.onnx")
    convert_onnx(prepared := small(), None, images(), folder / "net.onnx")
    assert list(contents(folder)) == ["net.onnx"]
    assert fxquant.verify(prepared, folder / "net.onnx").table_cost is None


def test_an_interrupt_among_the_moves_restores_the_earlier_set(folder, monkeypatch):
    earlier, move, moves = contents(folder), Path.replace, []

    def interrupted(source, destination):
        moves.append(source)
        if len(moves) == len(earlier) + 2:  # The earlier files are out, and one new file is in.
            raise KeyboardInterrupt
        return move(source, destination)

    monkeypatch.setattr(Path, "replace", interrupted)
    with pytest.raises(KeyboardInterrupt):
        deploy(small(), folder, images(), verify=False)
    assert contents(folder) == earlier
