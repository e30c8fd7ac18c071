"""Dynamic scales, padding, embeddings, recurrent layers and INT4 on the device, against the CPU."""

import pytest
import torch
from torch import nn

import fxquant
from tests.helpers import export, run, snr

pytestmark = pytest.mark.real_device


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.lstm, self.norm = nn.Embedding(200, 64), nn.LSTM(64, 64, batch_first=True), nn.LayerNorm(64)
        self.mlp, self.head = nn.Sequential(nn.Linear(64, 128), nn.GELU(), nn.Linear(128, 64)), nn.Linear(64, 200)
        self.head.weight = self.table.weight

    def forward(self, ids, attention_mask):
        return self.head(self.mlp(self.norm(self.lstm(self.table(ids))[0]))) * attention_mask[..., None]


@pytest.mark.parametrize("config", [None, "int4", {"extra_qconfig_dict": {"a_qscheme": {"per_token": True}}}])
def test_quantize_trains_saves_and_exports(config, device, tmp_path):
    model, mask = Tagger().eval(), (torch.arange(24) < torch.tensor([[24], [9], [15], [20]])).long()
    *data, batch = ({"ids": torch.randint(200, (4, 24)), "attention_mask": mask} for _ in range(13))
    exact = model(**batch)
    level = snr(exact, fxquant.quantize(model, data, "onnxruntime", config, progress=False)(**batch))
    quantized = fxquant.quantize(model.to(device), data, "onnxruntime", config, progress=False)
    there = [x.to(device) for x in batch.values()]
    assert snr(exact, quantized(*there)) > level - 1.5
    assert snr(exact, run(export(quantized, tmp_path, *there).onnx, *batch.values())) > level - 1.5
    fxquant.save(quantized, path := tmp_path / "saved.safetensors", packed=True, example_inputs=tuple(there))
    assert snr(quantized(*there), fxquant.load(model, path)(*there)) > 60
    with torch.autocast(device.type):
        quantized.train()(*there).float().square().mean().backward()
    assert all(each.grad.isfinite().all() and each.grad.any() for each in quantized.mlp[0].parameters(recurse=False))
