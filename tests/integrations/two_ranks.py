"""One rank of a QAT run under torchrun. Ultralytics runs DDP only on GPUs, so its choices of device are replaced."""

import sys
import types
from pathlib import Path
from unittest import mock

import torch
from torch import distributed
from torch.nn.parallel import DistributedDataParallel
from ultralytics import YOLO
from ultralytics.engine import validator

from fxquant.integrations.ultralytics import QatTrainer


class OnCpus(QatTrainer):
    def train(self):
        self.world_size = 2
        super().train()

    def _setup_ddp(self):
        distributed.init_process_group("gloo")


def without_devices(self, module, device_ids, construct=DistributedDataParallel.__init__, **options):
    construct(self, module, **options)


def on_cpu(*, device, backend=validator.AutoBackend, **options):
    return backend(device="cpu", **options)


if __name__ == "__main__":
    folder, no_gpu = Path(sys.argv[1]), types.SimpleNamespace(current_device=lambda: 0)
    with (
        mock.patch.object(torch, "set_num_threads"),
        mock.patch.object(DistributedDataParallel, "__init__", without_devices),
        mock.patch.multiple(validator, AutoBackend=on_cpu, get_torch_device_backend=lambda _: no_gpu),
    ):
        model = YOLO(folder / "float.pt")
        options = {"epochs": 2, "batch": 4, "device": "cpu", "plots": False, "lr0": 1e-5, "exist_ok": True}
        model.train(data=folder / "data.yaml", project=folder, trainer=OnCpus, **options)
    torch.save(model.trainer.model.module.state_dict(), folder / f"rank{distributed.get_rank()}.pt")
