"""What real training scripts do to a model."""

import copy
import subprocess
import sys

import pytest
import timm.utils
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import fxquant
from tests.graph import models
from tests.helpers import Residual, assert_deploys, calibrated, flat, images, lively, snr, train

traced_or_not = pytest.mark.parametrize("build", [Residual, models.ShapeBranch, models.Transformer])


@traced_or_not
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast(build, dtype):
    prepared, x = calibrated(lively(build())), images()
    expected = prepared(x)
    with torch.autocast("cpu", dtype):
        assert snr(expected, prepared(x)) > 20
        loss = prepared.train()(x).float().square().mean()
    loss.backward()
    assert all(
        p.dtype == torch.float32 and p.grad.isfinite().all() for p in prepared.parameters() if p.grad is not None
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_casting_keeps_scales_in_float32(dtype, tmp_path):
    prepared, x = calibrated(lively(Residual())), images()
    expected, scale = prepared(x), prepared.x_post_act_fake_quantizer.scale.clone()
    y = prepared.to(dtype)(x.to(dtype))
    assert y.dtype == dtype and snr(expected, y) > 25 and torch.equal(prepared.x_post_act_fake_quantizer.scale, scale)
    assert_deploys(train(prepared, x.to(dtype)).float(), tmp_path, x)


@traced_or_not
def test_all_state_moves_with_the_model(build):
    prepared = calibrated(build()).to("meta")
    assert prepared.train()(images().to("meta")).is_meta


@pytest.mark.parametrize("average", [timm.utils.ModelEmaV2, timm.utils.ModelEmaV3])
def test_ema_copies(average, tmp_path):
    prepared, x = calibrated(lively(Residual())), images()
    ema = average(prepared, decay=0.9)
    for _ in range(3):
        ema.update(train(prepared, x, steps=1, rate=1e-3))
    assert ema.module.state_dict()["fc.weight_fake_quant.fake_quant_enabled"] == 1
    assert 10 < snr(prepared(x), ema.module(x)) < 100
    assert_deploys(ema.module, tmp_path, x)


@pytest.mark.parametrize("build", [Residual, models.FunctionalDropout, models.Spellings, models.StochasticDepth])
def test_torch_compile(build):
    prepared, x = calibrated(lively(build())), images()
    torch.compiler.reset()
    compiled = torch.compile(
        copy.deepcopy(prepared), backend="aot_eager", fullgraph=build is not models.StochasticDepth
    )
    assert snr(prepared(x), compiled(x)) > 60
    for each in (prepared, compiled):
        torch.manual_seed(0)
        train(each, x, steps=1, rate=1e-3)
    assert snr(list(prepared.parameters()), list(compiled.parameters())) > 60
    assert snr(*([each.grad for each in model.parameters()] for model in (prepared, compiled))) > 60


def test_torch_compile_keeps_the_quantizers_of_untraced_code():
    prepared, x = calibrated(lively(models.Wrapped())), images()
    names = list(prepared.state_dict())
    assert torch.equal(torch.compile(prepared, backend="eager")(x), prepared(x))
    assert list(prepared.state_dict()) == names


@traced_or_not
def test_data_parallel_and_its_replicas(build):
    prepared, x = calibrated(lively(build())), images()
    assert torch.equal(nn.DataParallel(prepared)(x), prepared(x))
    # With no second device DataParallel makes no replica, so make one the way it does.
    replicas = {module: module._replicate_for_data_parallel() for module in prepared.modules()}
    for module, replica in replicas.items():
        replica._modules = {name: replicas.get(child) for name, child in module._modules.items()}
        replica._former_parameters = {name: p if p is None else p * 1 for name, p in module._parameters.items()}
        vars(replica).update(replica._former_parameters)
    assert torch.equal(replicas[prepared](x), prepared(x))


class Reads(TorchDispatchMode):
    """Counts the operations that would make the host wait for a GPU."""

    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count += any(
            name in str(func) for name in ("_local_scalar_dense", "is_nonzero", "aten.nonzero", "aten.equal")
        )
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("observer", fxquant.prepare_by_platform.ObserverDict)
def test_no_host_synchronization(observer):
    prepared = calibrated(Residual(), "onnxruntime", {"extra_qconfig_dict": {"a_observer": observer}})
    for switch in (fxquant.enable_all, fxquant.enable_quantization):
        switch(prepared)
        # The meta device takes a GPU's paths, and not those for a CPU alone.
        moved, x = copy.deepcopy(prepared).to("meta"), images().to("meta")
        with Reads() as reads:
            for training in (True, False):
                flat(moved.train(training)(x))[0].sum().backward()
        assert reads.count == 0


def test_two_processes_under_torchrun(tmp_path):
    launch = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    command = [sys.executable, *launch, "--local-addr=127.0.0.1", "-m", "tests.distributed_job", str(tmp_path)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr[-4000:]
    assert done.stdout.count("all checks passed") == 2
