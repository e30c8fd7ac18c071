"""Two ranks on one device. NCCL refuses that, so they talk through Gloo. Each rank runs this file as a script."""

import contextlib
import os
import subprocess
import sys
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

import fxquant
from tests.gpu.simulated import simulated_cuda
from tests.helpers import Residual, activation_quantizers, lively, snr
from tests.ptq.models import smooth

CONFIG = {"extra_qconfig_dict": {"a_observer": "PercentileObserver"}}


def example(device):
    torch.manual_seed(0)
    return lively(Residual()).to(device), [[smooth(16)], [1.5 * smooth(16)]]


def scales(model, batches):
    prepared = fxquant.calibrate(fxquant.prepare_by_platform(model, "academic", CONFIG), batches, progress=False)
    return {name: each.scale.detach().cpu() for name, each in activation_quantizers(prepared).items()}


def work(rank, device, folder):
    model, shares = example(device)
    alone = scales(model, shares[0] + shares[1])
    store = (folder / "store").as_uri()
    dist.init_process_group("gloo", init_method=store, rank=rank, world_size=2, timeout=timedelta(seconds=120))
    torch.testing.assert_close(scales(model, shares[rank]), alone)
    quantized = fxquant.quantize(model, shares[rank], progress=False, sync=True)
    assert {each.device for each in quantized.state_dict().values()} == {device}
    assert snr(model(x := shares[1 - rank][0].to(device)), quantized(x)) > 25
    torch.save({name: each.cpu() for name, each in quantized.state_dict().items()}, folder / f"{rank}.pt")
    dist.destroy_process_group()


def test_ranks_pool_their_data_and_end_with_one_model(device, tmp_path):
    command, settings = [sys.executable, "-m", "tests.gpu.test_two_ranks"], os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    root = Path(__file__).parents[2]
    ranks = [subprocess.Popen([*command, rank, str(device), tmp_path], cwd=root, env=settings) for rank in "01"]
    try:
        assert [each.wait(170) for each in ranks] == [0, 0]
    finally:
        for each in ranks:
            each.kill()
    torch.testing.assert_close(torch.load(tmp_path / "0.pt"), torch.load(tmp_path / "1.pt"), rtol=0, atol=0)


if __name__ == "__main__":
    with simulated_cuda() if os.environ.get("FXQUANT_TEST_DEVICE") == "simulated" else contextlib.nullcontext():
        work(int(sys.argv[1]), torch.device(sys.argv[2]), Path(sys.argv[3]))
