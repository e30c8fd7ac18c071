"""Recurrent language models on ONNX Runtime: `quantize`, beside the runtime's per-channel quantize_dynamic.

python -m benchmarks.recurrent WIKITEXT WORK

WIKITEXT is a folder with WikiText-2's train.txt and test.txt. Each model is trained briefly to predict bytes, and is
scored at another length than the calibration's, in a plain session. On a CPU without VNNI the peer's products saturate,
so it is measured with `reduce_range` too.
"""

import argparse
import math
from pathlib import Path

import onnxruntime
import torch
import torch.nn.functional as F
from onnxruntime.quantization import quantize_dynamic
from torch import nn

import fxquant
from benchmarks import photos

AXES = {"ids": {0: "batch", 1: "length"}}


class ByteModel(nn.Module):
    def __init__(self, cls):
        super().__init__()
        self.table, self.head = nn.Embedding(256, 64), nn.Linear(192, 256)
        self.rnn = cls(64, 192, 2, batch_first=True)

    def forward(self, ids):
        return self.head(self.rnn(self.table(ids))[0])


def windows(path, count, length):
    text = torch.frombuffer(bytearray(path.read_bytes()), dtype=torch.uint8).unfold(0, length, 1)
    return text[torch.randint(len(text), (count,))].long()


def loss(logits, ids):
    return F.cross_entropy(logits[:, :-1].flatten(0, 1), ids[:, 1:].flatten())


def trained(cls, batches):
    optimizer = torch.optim.Adam((model := ByteModel(cls)).parameters(), 5e-3)
    for ids in batches:
        optimizer.zero_grad()
        loss(model(ids), ids).backward()
        optimizer.step()
    return model.eval()


def write_files(model, calibration, folder):
    """Yield each tool's name and file."""
    plain, example = folder / "float.onnx", calibration[0][:2]
    torch.onnx.export(model, (example,), plain, dynamo=False, input_names=["ids"], dynamic_axes=AXES)
    yield "float", plain
    for name, reduced in (("peer", False), ("peer-7-bit", True)):
        quantize_dynamic(plain, folder / f"{name}.onnx", per_channel=True, reduce_range=reduced)
        yield name, folder / f"{name}.onnx"
    for name, config in (("ours", None), ("ours-weight-only", {"layers": {"rnn": {"weight_only": True}}})):
        quantized = fxquant.quantize(model, calibration, "ONNXRuntime", config, progress=False)
        options = {"output_path": folder, "model_name": name, "dynamic_axes": AXES}
        yield name, fxquant.convert_deploy(quantized, "ONNXRuntime", dummy_input=example, **options).onnx


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ("wikitext", "work"):
        parser.add_argument(name, type=Path)
    args = parser.parse_args()
    for cls in (nn.LSTM, nn.GRU):
        torch.manual_seed(0)
        (folder := args.work / cls.__name__).mkdir(parents=True, exist_ok=True)
        batches = windows(args.wikitext / "train.txt", 300 * 16, 48).split(16)
        model, ids = trained(cls, batches), windows(args.wikitext / "test.txt", 16, 256)
        exact = model(ids).detach()
        for name, path in write_files(model, batches[:8], folder):
            session = onnxruntime.InferenceSession(path)
            logits = torch.from_numpy(session.run(None, {"ids": ids.numpy()})[0])
            figures = f"{photos.snr(exact, logits):.1f} dB, {loss(logits, ids) / math.log(2):.4f} bits for a byte"
            print(f"{cls.__name__}, {name}: {path.stat().st_size / 1000:.0f} KB, {figures}", flush=True)


if __name__ == "__main__":
    main()
