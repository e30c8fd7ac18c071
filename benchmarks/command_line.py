"""Seconds for each command, as a process of its own, on a tiny model and on large ones with random weights.

python benchmarks/command_line.py [--models ...]
"""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import safetensors.torch
import timm
import torch
from PIL import Image

# The size of the input, and the numbers of images to calibrate and to measure on.
MODELS = {"test_resnet": (64, 2560, 2000), "resnet152": (224, 32, 32), "vit_base_patch16_224": (224, 32, 32)}


def timed(label, *args):
    start = time.perf_counter()
    done = subprocess.run([sys.executable, *map(str, args)], capture_output=True, text=True, check=False)
    failure = f" failed: {done.stderr.strip().splitlines()[-1]}" if done.returncode else ""
    print(f"| {label} | {time.perf_counter() - start:.2f} |{failure}", flush=True)


def write_inputs(name, size, count, folder):
    torch.manual_seed(0)
    model, generator = timm.create_model(name), np.random.default_rng(0)
    for parameter in model.parameters():  # A head of zeros would leave nothing to fit.
        if not parameter.any():
            torch.nn.init.normal_(parameter, std=0.02)
    torch.optim.swa_utils.update_bn([torch.randn(4, 3, size, size)], model)
    safetensors.torch.save_file(model.state_dict(), folder / "weights.safetensors")
    (folder / "images").mkdir()
    for number in range(count):
        blocks = generator.integers(256, size=(12, 16, 3), dtype=np.uint8)
        Image.fromarray(blocks).resize((2 * size, 3 * size // 2)).save(folder / "images" / f"{number}.jpg")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=list(MODELS), choices=list(MODELS))
    args = parser.parse_args()
    timed("--help", "-m", "fxquant", "--help")
    timed("import torch and timm", "-c", "import torch, timm")
    timed("the same, and prepare_by_platform", "-c", "import torch, timm; from fxquant import prepare_by_platform")
    for name in args.models:
        size, calibration, evaluation = MODELS[name]
        with tempfile.TemporaryDirectory() as temporary:
            folder, model = Path(temporary), f"timm:{name}"
            write_inputs(name, size, calibration + evaluation, folder)
            print(f"\n{name}, {calibration} + {evaluation} images")
            data = ("--weights", folder / "weights.safetensors", "--data", folder / "images", "--size", size)
            data += ("--evaluation", evaluation)
            onnx = folder / "out" / "model.onnx"
            commands = {
                "plan": ("plan", model),
                "quantize": ("quantize", model, *data, "--calibration", calibration, "--out", onnx.parent),
                "verify": ("verify", model, onnx),
                "bench": ("bench", model, onnx, *data),
                "bench on OpenVINO": ("bench", model, onnx, *data, "--runtime", "openvino"),
                "build": ("build", onnx, "--compute-capability", "8.9"),
            }
            for label, command in commands.items():
                timed(label, "-m", "fxquant", *command)


if __name__ == "__main__":
    main()
