"""What each of two ranks does in test_training_scripts.py."""

import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import fxquant
from fxquant.ptq.core import ranks
from tests.graph import models
from tests.helpers import Residual, activation_quantizers, images, lively, snr, train


def scales(model):
    return {name: each.scale.item() for name, each in activation_quantizers(model).items()}


def assert_same_on_all_ranks(value):
    everyone = [None, None]
    dist.all_gather_object(everyone, value)
    assert everyone[0] == everyone[1], everyone


def check_quantize(rank, model):
    """Rank 1 alone has the bright images."""
    torch.manual_seed(rank)
    shard = (images(16) * (1 + 3 * rank)).split(4)
    together = fxquant.quantize(model, shard, progress=False)
    assert_same_on_all_ranks({name: x.tolist() for name, x in together.state_dict().items() if torch.is_tensor(x)})
    assert_same_on_all_ranks(fxquant.get_accuracy(together))
    assert snr(model(bright := 4 * images()), DistributedDataParallel(together)(bright)) > 35
    ranks._WAIT_SECONDS = 0.5
    if rank == 0:
        alone = fxquant.quantize(model, shard, progress=False)
        assert scales(alone) == scales(fxquant.quantize(model, shard, progress=False, sync=False)) != scales(together)
    dist.barrier()
    ranks._WAIT_SECONDS = 60
    assert_same_on_all_ranks(scales(fxquant.quantize(model, shard if rank else [], progress=False)))


def check_bounded_steps(model, data):
    """Adam's first step is larger than the weights' scales, which are sharded."""
    config = {"extra_qconfig_dict": {"w_fakequantize": "LearnableFakeQuantize"}}
    sharded = fxquant.calibrate(fxquant.prepare_by_platform(model, "tensorrt", config), data, progress=False)
    before = sharded.conv.weight_fake_quant.scale.detach().clone()
    optimizer = torch.optim.Adam(fully_shard(sharded).parameters(), 1e-3)
    sharded(data[1]).square().sum().backward()
    optimizer.step()
    assert 0.009 < (sharded.conv.weight_fake_quant.scale.full_tensor() / before - 1).abs().max() < 0.011


def main(folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    torch.manual_seed(0)
    data = [images(size=8), 3 * images()]
    model = lively(Residual())

    # Calibration equals one process seeing all the data, even where the ranks take different branches.
    for each in (model, lively(models.ShapeBranch())):
        together = fxquant.calibrate(fxquant.prepare_by_platform(each, "tensorrt"), [data[rank]], progress=False)
        alone = fxquant.calibrate(fxquant.prepare_by_platform(each, "tensorrt"), data, progress=False, sync=False)
        assert scales(together) == scales(alone)
        assert_same_on_all_ranks([name for name, _ in together.named_parameters()])

    # By hand, as MQBench scripts do, from a model that is wrapped already.
    config = {"extra_qconfig_dict": {"a_observer": "EMAMinMaxObserver", "w_fakequantize": "LearnableFakeQuantize"}}
    wrapped = DistributedDataParallel(fxquant.prepare_by_platform(DistributedDataParallel(model), "tensorrt", config))
    fxquant.enable_calibration(wrapped)
    with torch.no_grad():
        wrapped.eval()(data[rank])
    fxquant.enable_quantization(wrapped)
    assert_same_on_all_ranks(scales(train(wrapped, data[rank])))

    # BN statistics: each rank counts by its examples, and may have none.
    for parts in ([data[1][:1], data[1][1:]], [data[1], data[1][:0]]):
        estimated = fxquant.calibrate(fxquant.prepare_by_platform(model, "academic"), data, progress=False)
        fxquant.disable_all(estimated)
        fxquant.reestimate_bn(estimated, [parts[rank]] if len(parts[rank]) else [], progress=False)
        torch.testing.assert_close(estimated.stem[1].running_mean, model.stem[0](data[1]).mean((0, 2, 3)))

    # A rank with no data, in a calibration by hand.
    fxquant.enable_calibration(idle := fxquant.prepare_by_platform(model, "tensorrt"))
    if rank:
        idle(data[rank])
    fxquant.enable_quantization(idle)
    assert_same_on_all_ranks(scales(idle))

    # A head that only training reaches.
    head = models.AuxiliaryHead()
    auxiliary = fxquant.prepare_by_platform(head, "tensorrt")
    fxquant.calibrate(auxiliary, [data[rank]], progress=False)
    assert_same_on_all_ranks(scales(train(DistributedDataParallel(auxiliary, find_unused_parameters=True), data[rank])))

    sharded, plain = (
        fxquant.calibrate(fxquant.prepare_by_platform(model, "tensorrt"), data, progress=False) for _ in range(2)
    )
    fully_shard(sharded.conv)  # A layer whose BN belongs to the root.
    fully_shard(sharded.first)  # A block, which the graph does not call.
    fully_shard(sharded)
    for each in (sharded, plain):
        torch.manual_seed(0)
        train(each, data[1], steps=2)
    fxquant.save(sharded, folder / f"{rank}.safetensors")
    assert snr(plain(data[1]), fxquant.load(model, folder / f"{rank}.safetensors")(data[1])) > 40
    check_bounded_steps(model, data)
    check_quantize(rank, model)
    dist.destroy_process_group()
    print("all checks passed")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
