import copy
import itertools
import types

import pytest
import timm
import torch
import torchvision
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook

import fxquant
from fxquant.advanced_ptq import ptq_reconstruction
from fxquant.errors import CheckpointError, ConfigError
from fxquant.graph.sync.install import regions_of
from fxquant.ptq.blockwise.blocks import find_blocks, forward_by_blocks
from tests.helpers import Residual, UNet, assert_deploys, calibrated, cbr, flat, images, lively, snr
from tests.ptq.models import Functional, Mobile, Transformer, smooth

LOW = {
    "extra_qconfig_dict": {
        "w_qscheme": {"bit": 3, "per_channel": True},
        "a_qscheme": {"bit": 4, "symmetry": False},
        "w_fakequantize": "AdaRoundFakeQuantize",
        "a_fakequantize": "QDropFakeQuantize",
    }
}


def reconstructed(prepared, data, **config):
    return ptq_reconstruction(prepared, data, {"max_count": 60} | config, progress=False)


@pytest.mark.parametrize("pattern", ["layer", "block"])
@pytest.mark.parametrize("build", [Residual, UNet, Functional, lambda: Transformer(outliers=1)])
def test_it_lowers_the_error_and_leaves_an_ordinary_model(build, pattern):
    model, x, data = lively(build()), smooth(32), smooth(96).split(16)
    prepared = calibrated(model, "qdq", LOW, smooth(64)).train()
    before = copy.deepcopy(prepared.state_dict())
    result = reconstructed(prepared, data, pattern=pattern)
    torch.testing.assert_close(prepared.state_dict(), before, rtol=0, atol=0)
    assert prepared.training and snr(model(x), result(x)) > snr(model(x), prepared.eval()(x)) + 1.5
    fresh = fxquant.prepare_by_platform(model, "qdq", LOW).eval()
    fresh.load_state_dict(result.state_dict())
    assert torch.equal(flat(fresh(x))[0], flat(result(x))[0])


def test_descent_improves_on_the_closed_form_and_keeps_the_table_route_exact(tmp_path):
    model, x, data = Mobile(), smooth(64), smooth(128).split(16)
    prepared = calibrated(model, config={"extra_qconfig_dict": {"a_qscheme": {"bit": 6}}}, batch=smooth(64))
    start, result = (reconstructed(prepared, data, max_count=count) for count in (0, 100))
    assert snr(model(x), result(x)) > snr(model(x), start(x)) + 0.3
    assert not assert_deploys(result, tmp_path, x).notes


def test_mqbench_config_with_exclusions():
    shipped = {"pattern": "block", "scale_lr": 4e-5, "warm_up": 0.2, "weight": 0.01, "max_count": 20}
    shipped |= {"b_range": [20, 2], "keep_gpu": True, "round_mode": "learned_hard_sigmoid", "prob": 1.0}
    config = types.SimpleNamespace(**shipped, exclude_node_prefix=True, exclude_node=["first_0"])
    prepared = calibrated(lively(Residual()), "academic", LOW)
    result = ptq_reconstruction(prepared, [smooth(16), smooth(16)], config)
    assert (
        torch.equal(result.first[0].weight, prepared.first[0].weight) and result.first[0].weight_fake_quant.quantizing
    )
    assert not torch.equal(result.conv.weight, prepared.conv.weight)


def test_the_empty_module_name_stands_for_the_whole_model():
    prepared, data = calibrated(lively(Residual()), "academic", LOW), smooth(32).split(16)
    whole, named = (ptq_reconstruction(prepared, data, {"max_count": 0}, names) for names in (None, [""]))
    assert not torch.equal(named.conv.weight, prepared.conv.weight)
    torch.testing.assert_close(named.state_dict(), whole.state_dict(), rtol=0, atol=0)


def test_an_interrupted_run_resumes_to_the_same_result(tmp_path):
    prepared, data, path = calibrated(Mobile(), "qdq", LOW), smooth(32).split(16), tmp_path / "progress"
    whole = reconstructed(prepared, data, max_count=10)
    steps, limit = [], 15

    def count(*_):
        steps.append(None)
        if len(steps) == limit:
            raise KeyboardInterrupt

    with register_optimizer_step_post_hook(count):
        with pytest.raises(KeyboardInterrupt):
            reconstructed(prepared, data, max_count=10, checkpoint=path)
        resumed = reconstructed(prepared, data, max_count=10, checkpoint=path)
    blocks = find_blocks(next(regions_of(prepared)), single_layers=False)
    assert len(steps) == 10 * len(blocks) + 5, "only the interrupted block is fitted again"
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict(), rtol=0, atol=0)
    with pytest.raises(CheckpointError, match="other settings"):
        reconstructed(prepared, data, max_count=11, checkpoint=path)


def test_only_its_own_job_resumes(tmp_path):
    model, data, path = nn.Sequential(cbr(3, 4), nn.Conv2d(4, 2, 1)).eval(), images(8, 6), tmp_path / "progress"

    def run(model=model, config=LOW, ranges=data, data=data, **options):
        prepared, settings = calibrated(model, "qdq", config, ranges), {"max_count": 1, "checkpoint": path}
        return ptq_reconstruction(prepared, data.split(4), settings, progress=False, **options)

    first = run()
    torch.testing.assert_close(run(data=data[torch.randperm(8)]).state_dict(), first.state_dict(), rtol=0, atol=0)
    other_statistics = copy.deepcopy(model)
    other_statistics[0][1].running_mean += 0.01
    for change, message in (
        ({"model": other_statistics}, "other weights"),
        ({"config": None}, "other settings"),
        ({"graph_module_list": ["1"]}, "other settings"),
        ({"ranges": data * 3}, "other ranges"),
        ({"data": images(8, 6)}, "other data"),
        ({"forward": lambda each, batch: each(batch / 2)}, "other data"),
    ):
        with pytest.raises(CheckpointError, match=message):
            run(**change)
    path.write_bytes(path.read_bytes()[:-1] + b"7")
    with pytest.raises(CheckpointError, match="damaged"):
        run()


def test_the_memory_budget_limits_the_examples_in_flight():
    prepared, calls = calibrated(lively(Residual()), "qdq", LOW), []

    def forward(model, batch):
        calls.append(1)
        result = model(batch)
        calls.append(-1)
        return result

    ptq_reconstruction(prepared, smooth(640).split(16), {"max_count": 1, "memory_mib": 4}, forward=forward)
    assert max(itertools.accumulate(calls)) == 2 * 4  # Two models; a batch takes 1 MiB at the widest place.


@pytest.mark.parametrize("name", ["resnet18", "densenet121", "inception_next_atto", "efficientnet_b0"])
def test_blocks_cover_any_topology(name):
    model = torchvision.models.resnet18() if name == "resnet18" else timm.create_model(name)
    prepared, x = calibrated(model.eval(), batch=images(2, 32)), images(2, 32)
    region = next(regions_of(prepared))
    blocks = find_blocks(region, single_layers=False)
    forward = forward_by_blocks(region, blocks, lambda block, inputs: block.run(prepared, *inputs))
    assert torch.equal(forward(x), prepared(x)) and max(len(block.layers) for block in blocks) <= 9
    if name == "resnet18":
        assert [len(block.layers) for block in blocks] == [1, 2, 2, 3, 2, 3, 2, 3, 2, 1]


@pytest.mark.parametrize(
    ("config", "message"),
    [({"max_cuont": 1}, "max_count"), ({"pattern": "blok"}, "block"), ({"prob": 2}, "from 0 to 1"), (3, "a dict")],
)
def test_bad_configs(config, message):
    with pytest.raises(ConfigError, match=message):
        ptq_reconstruction(calibrated(Residual()), [images()], config)
