"""The package as users meet it: its imports, its examples and its wheel."""

import json
import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


def python(*args, cwd, **environment):
    command = [sys.executable, *map(str, args)]
    done = subprocess.run(command, cwd=cwd, env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    return done.stdout


ROOT_FIRST = "from fxquant import prepare_by_platform as a, convert_deploy as b"
MODULE_FIRST = """
from fxquant.prepare_by_platform import prepare_by_platform as c, BackendType
from fxquant.convert_deploy import convert_deploy as d
import fxquant.prepare_by_platform as module
"""


@pytest.mark.parametrize("imports", [(ROOT_FIRST, MODULE_FIRST), (MODULE_FIRST, ROOT_FIRST)])
def test_both_ways_of_importing_in_either_order(imports, tmp_path):
    checks = """
import fxquant
assert a is c is fxquant.prepare_by_platform and b is d is fxquant.convert_deploy and callable(a) and callable(b)
assert module.BackendType is BackendType and all(getattr(fxquant, name) for name in fxquant.__all__)
print("fine")
"""
    assert python("-c", "\n".join([*imports, checks]), cwd=tmp_path) == "fine\n"


def test_importing_the_package_does_not_import_torch(tmp_path):
    assert (
        python("-c", "import sys, fxquant; fxquant.build_engine; print('torch' in sys.modules)", cwd=tmp_path)
        == "False\n"
    )


MQBENCH_SCRIPT = """
import torch, torchvision
from mqbench.prepare_by_platform import prepare_by_platform, BackendType
from mqbench.convert_deploy import convert_deploy
from mqbench.utils import deepcopy_graphmodule
from mqbench.utils.logger import logger, set_log_level
from mqbench.utils.state import enable_calibration_woquantization, enable_quantization

scheme = {"bit": 8, "symmetry": True, "per_channel": False, "pot_scale": False}
config = {"extra_qconfig_dict": {
    "w_observer": "MSEObserver", "a_observer": "EMAMSEObserver",
    "w_fakequantize": "FixedFakeQuantize", "a_fakequantize": "LearnableFakeQuantize",
    "w_qscheme": {**scheme, "per_channel": True, "p": 2.4}, "a_qscheme": {**scheme, "p": 2.4},
}}
model = prepare_by_platform(torchvision.models.squeezenet1_1(), BackendType.Tensorrt, config).eval()
enable_calibration_woquantization(model, quantizer_type="act_fake_quant")
model(torch.randn(2, 3, 64, 64))
enable_calibration_woquantization(model, quantizer_type="weight_fake_quant")
model(torch.randn(2, 3, 64, 64))
enable_quantization(model)
model.train()(torch.randn(2, 3, 64, 64)).sum().backward()
convert_deploy(deepcopy_graphmodule(model).eval(), BackendType.Tensorrt, {"data": [1, 3, 64, 64]})
"""


def test_an_mqbench_script_runs_from_the_wheel(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT / "fxquant", source / "fxquant")
    shutil.copytree(ROOT / "requirements", source / "requirements")
    for name in ("pyproject.toml", "setup.py", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    python("-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, cwd=source)
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(site)
    script = MQBENCH_SCRIPT.replace("mqbench", "fxquant") + "import fxquant; print(fxquant.__file__)"
    assert python("-c", script, cwd=tmp_path, PYTHONPATH=str(site)).startswith(str(site))
    assert "data" in json.loads((tmp_path / "mqbench_qmodel_clip_ranges.json").read_text())["tensorrt"]["blob_range"]


def test_the_quickstart(tmp_path):
    accuracies = [
        float(each) for each in re.findall(r"accuracy ([\d.]+)", python(ROOT / "examples/quickstart.py", cwd=tmp_path))
    ]
    assert len(accuracies) == 3 and min(accuracies) > 93 and abs(accuracies[1] - accuracies[2]) <= 0.3


def test_the_extension_example(tmp_path):
    output = python(ROOT / "examples/extend.py", cwd=tmp_path)
    assert "silu" in output and "sigmoid" not in output and "on_grid = True" in output
    assert "second.weight" in json.loads((tmp_path / "out" / "net_steps.json").read_text())


def test_the_distributed_example(tmp_path):
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", 2]
    output = python(*launcher, ROOT / "examples/distributed.py", cwd=tmp_path)
    assert float(re.search(r"accuracy ([\d.]+)", output)[1]) > 85 and "Verified" in output


LAYERS = """cli | integrations mix_precision tools utils.profiling utils.state | api
    | prepare_by_platform convert_deploy advanced_ptq
    | accel | analysis training | ptq | deploy | runtime | custom_quantizer | graph | nn | fake_quantize | observer
    | config | scheme | formats fusion_rules dla_rules | kinds utils | errors"""


def test_imports_point_down():
    depths = {name: depth for depth, names in enumerate(LAYERS.split("|")) for name in names.split()}

    def depth(module):
        parts = module.split(".")[1:]
        return depths.get(".".join(parts[:2]), depths.get(parts[0], -1))

    for path in (ROOT / "fxquant").rglob("*.py"):
        own = ".".join(path.relative_to(ROOT).with_suffix("").parts)
        imported = re.findall(r"^ *(?:from|import) (fxquant\.[\w.]+)", path.read_text("utf-8"), re.MULTILINE)
        assert not [name for name in imported if depth(name) < depth(own)], own


def test_any_is_rare():
    source = "".join(path.read_text("utf-8") for path in (ROOT / "fxquant").rglob("*.py"))
    assert len(re.findall(r"\bAny\b", source)) <= 20 * source.count("\n") / 1000
