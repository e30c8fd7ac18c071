"""What it costs to keep ONNX Runtime from saturating: the logits' signal to noise for three kinds of weights.

python -m benchmarks.saturation PHOTOS [MODEL ...]

The last columns run the file of ``quantize`` on a few photos in a plain session: natively, and under valgrind, whose
CPU has no VNNI.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch

import fxquant
from benchmarks import photos

WEIGHTS = {"unbounded": {"bounded_pairs": False}, "bounded pairs": {}, "7 bits": {"bit": 7}}
PLAIN_SESSION = """
import os, sys
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
import numpy, onnxruntime
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = 1
session = onnxruntime.InferenceSession(sys.argv[1], options)
numpy.save(sys.argv[3], session.run(None, {session.get_inputs()[0].name: numpy.load(sys.argv[2])})[0])
"""


def in_plain_session(path, images, prefix):
    source, result = Path(path).with_name("x.npy"), Path(path).with_name("y.npy")
    np.save(source, images.numpy())
    subprocess.run([*prefix, sys.executable, "-c", PLAIN_SESSION, path, source, result], check=True)
    return torch.from_numpy(np.load(result))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos")
    parser.add_argument("models", nargs="*", default=["resnet18.tv_in1k", "mobilenetv2_100.ra_in1k"])
    parser.add_argument("--calibration", type=int, default=64)
    parser.add_argument("--evaluation", type=int, default=100)
    parser.add_argument("--emulated", type=int, default=4, help="photos for the last columns")
    args = parser.parse_args()
    print("| model | weights | calibrate | quantize | plain session | without VNNI |\n|---|---|---|---|---|---|")
    for name in args.models:
        model, settings = photos.pretrained(name)
        calibration, images, _ = photos.load(args.photos, settings, args.calibration, args.evaluation)
        exact, batches, few = photos.logits(model, images), calibration.split(16), images[: args.emulated]
        for label, scheme in WEIGHTS.items():
            config = {"extra_qconfig_dict": {"w_qscheme": scheme}}
            plain = fxquant.prepare_by_platform(model, "onnxruntime", config)
            fxquant.calibrate(plain, batches, progress=False)
            fitted = fxquant.quantize(model, batches, "onnxruntime", config, progress=False)
            levels = [photos.snr(exact, photos.logits(each, images)) for each in (plain, fitted)]
            with tempfile.TemporaryDirectory() as folder:
                file = fxquant.convert_deploy(fitted, "onnxruntime", None, few, folder, verify=False).onnx
                for prefix in [], ["valgrind", "-q", "--tool=none"]:
                    levels.append(photos.snr(exact[: len(few)], in_plain_session(file, few, prefix)))
            print(f"| {name} | {label} | {' | '.join(f'{level:.1f}' for level in levels)} |", flush=True)
