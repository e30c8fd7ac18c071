"""QAT on the device: against the CPU, under autocast, and inside the usual wrappers."""

import copy
import itertools

import pytest
import timm
import torch
import torch.distributed as dist
import torch.nn.functional as F
import torchvision
from torch import nn
from torch.distributed.fsdp import fully_shard

import fxquant
from fxquant.accel.compiler import Kernel
from fxquant.utils import lowering
from tests.helpers import Residual, UNet, assert_equals_float, calibrated, flat, images, lively, snr, train
from tests.ptq.models import Transformer

KERNEL_MODES = ["eager", pytest.param("compiled", marks=pytest.mark.real_device)]
MODELS = {
    "residual": (Residual, 16),
    "unet": (UNet, 16),
    "transformer": (lambda: Transformer(outliers=1), 16),
    "mobilenet_v3": (lambda: torchvision.models.mobilenet_v3_small(dropout=0.0), 64),
    "vit": (lambda: timm.create_model("test_vit"), 160),
    "convnext": (lambda: timm.create_model("test_convnext"), 64),
}


def example(name):
    build, size = MODELS[name]
    model, x = build(), images(8, size)
    for each in model.modules():
        if isinstance(each, nn.Dropout):
            each.p = 0.0
    torch.optim.swa_utils.update_bn([x], model)
    return model.eval(), x


def gradients(model, x, dtype=None):
    model.train().zero_grad()
    with torch.autocast(x.device.type, dtype, enabled=dtype is not None):
        outputs = flat(model(x))
    sum((each.float() - 1).square().mean() for each in outputs).backward()
    return [each.grad.cpu() for each in model.parameters() if each.grad is not None]


@pytest.mark.parametrize("backend", ["tensorrt", "onnxruntime"])
@pytest.mark.parametrize("name", ["residual", "unet", "transformer"])
def test_off_equals_float(name, backend, device, exact_products):
    model, x = (each.to(device) for each in example(name))
    prepared = fxquant.prepare_by_platform(model, backend)
    assert {each.device for each in prepared.state_dict().values()} == {device}
    assert_equals_float(model, prepared, x)


@pytest.mark.parametrize("backend", ["tensorrt", "onnxruntime"])
@pytest.mark.parametrize("name", ["residual", "unet", "transformer", "vit", "convnext"])
def test_a_moved_model_computes_as_on_the_cpu(name, backend, device, exact_products):
    """Ties that round the other way must cost far less than quantization does."""
    model, x = example(name)
    prepared = calibrated(model, backend, batch=x)
    moved, y = copy.deepcopy(prepared).to(device), prepared(x)
    assert snr(y, [each.cpu() for each in flat(moved(x.to(device)))]) > snr(model(x), y) + 6
    assert snr(gradients(prepared, x), gradients(moved, x.to(device))) > 25
    assert snr(prepared.eval()(x), moved.cpu().eval()(x)) > snr(model(x), y)


@pytest.mark.parametrize("mode", KERNEL_MODES)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("name", ["residual", "transformer", "mobilenet_v3", "vit"])
def test_it_learns_under_autocast(name, dtype, mode, device):
    model, x = (each.to(device) for each in example(name))
    fxquant.set_kernel_mode(mode)
    with torch.autocast(device.type, dtype):
        prepared, losses = calibrated(model, batch=x).train(), []
    optimizer = torch.optim.SGD(fxquant.parameter_groups(prepared, 0.0), 0.02)
    scaler = torch.amp.GradScaler(device.type, init_scale=256.0)
    for _ in range(8):
        optimizer.zero_grad()
        with torch.autocast(device.type, dtype):
            losses.append(F.cross_entropy(prepared(x).flatten(1), torch.arange(8, device=device) % 2))
        scaler.scale(losses[-1]).backward()
        scaler.step(optimizer)
        scaler.update()
    assert losses[-1] < losses[0] and all(each.isfinite().all() for each in prepared.parameters())
    assert Kernel.compiler_works


@pytest.mark.parametrize("mode", KERNEL_MODES)
@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
@pytest.mark.parametrize("name", ["residual", "transformer"])
def test_fast_paths_give_the_references_gradients(name, dtype, mode, device, exact_products, monkeypatch):
    """Under autocast they may be as far from the gradients in float32 as the reference is, but hardly farther."""
    model, x = (each.to(device) for each in example(name))
    prepared, x = calibrated(model, batch=x), images(32, 32).to(device)
    fxquant.set_kernel_mode(mode)

    def found(accelerated, dtype):
        monkeypatch.setattr(lowering, "acceleration", accelerated)
        return gradients(copy.deepcopy(prepared), x, dtype)

    exact = found(False, None)
    least = min(30, snr(exact, found(False, dtype)) - 4)
    for _ in range(2):  # The second call of a compiled kernel skips torch's guards.
        assert snr(exact, found(True, dtype)) > least
    assert Kernel.compiler_works


@pytest.mark.real_device
@pytest.mark.parametrize(
    ("name", "backend", "mode"),
    [
        *itertools.product(["residual", "mobilenet_v3", "vit"], ["tensorrt", "onnxruntime", "academic"], ["eager"]),
        ("residual", "tensorrt", "compiled"),
    ],
)
def test_a_step_never_waits_for_the_device(name, backend, mode, device):
    if device.type != "cuda":
        pytest.skip("needs a GPU")
    model, x = (each.to(device) for each in example(name))
    prepared = calibrated(model, backend, batch=x)
    fxquant.set_kernel_mode(mode)
    train(prepared, x, steps=2)  # A compiled kernel's first result is read, to compare it with the reference.
    torch.cuda.set_sync_debug_mode("error")
    try:
        train(prepared, x, steps=1)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert prepared(x).isfinite().all()


@pytest.mark.real_device
def test_torch_compile_takes_the_whole_model(device, exact_products):
    model, x = (each.to(device) for each in example("residual"))
    prepared = calibrated(model, batch=x)
    compiled = torch.compile(copy.deepcopy(prepared), fullgraph=True)
    assert snr(gradients(prepared, x), gradients(compiled, x)) > 25


@pytest.mark.real_device
def test_data_parallel_replicas_calibrate_and_train(device, exact_products):
    model, x = (each.to(device) for each in example("residual"))
    expected = calibrated(model, batch=x)
    parallel = nn.DataParallel(fxquant.prepare_by_platform(model, "tensorrt"), [device.index] * 2)
    fxquant.calibrate(parallel, [x], progress=False)
    assert snr(expected(x), parallel.eval()(x)) > snr(model(x), expected(x))
    assert snr(gradients(expected, x[:4]), gradients(parallel, x[:4].repeat(2, 1, 1, 1))) > 20


@pytest.fixture
def one_rank(device, tmp_path, monkeypatch):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    backend = "nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, init_method=(tmp_path / "store").as_uri(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def by_block(model):
    fully_shard(model.first)
    return fully_shard(model)


@pytest.mark.real_device
@pytest.mark.parametrize("wrap", [nn.parallel.DistributedDataParallel, by_block])
def test_distributed_wrappers_train_as_the_bare_model(wrap, one_rank, device, exact_products, tmp_path):
    model, x = (each.to(device) for each in example("residual"))
    bare = fxquant.quantize(lively(model), [x, x.flip(2)], progress=False)
    wrapped = train(wrap(copy.deepcopy(bare)), x)
    fxquant.save(wrapped, tmp_path / "model.safetensors")
    assert snr(train(bare, x)(x), fxquant.load(model, tmp_path / "model.safetensors")(x)) > 35
