"""What 16 steps of distillation do to a pretrained model at 8 bits, by recipe.

python benchmarks/qat_recipes.py path/to/photos [--models ...]

The columns are the SNR of the logits in dB, and the KL divergence of the class probabilities, both against float.
"""

import argparse
import copy
from functools import partial

import photos
import torch
import torch.nn.functional as F

import fxquant

SGD = partial(torch.optim.SGD, lr=1e-3, momentum=0.9, weight_decay=1e-4)
ADAMW = partial(torch.optim.AdamW, lr=1e-6)


def distilled(quantized, model, batches, optimizer, freeze_bn_at):
    quantized, distill = copy.deepcopy(quantized).train(), fxquant.Distillation(model, temperature=2.0)
    optimizer = optimizer(quantized.parameters())
    fxquant.freeze_at(quantized, optimizer, bn=freeze_bn_at)
    for x in batches:
        optimizer.zero_grad()
        distill(quantized(x), x).backward()
        optimizer.step()
    return quantized.eval()


def reestimated(quantized, batches):
    fxquant.reestimate_bn(quantized := copy.deepcopy(quantized), batches, progress=False)
    return quantized


def rows(model, batches):
    calibrated = fxquant.calibrate(fxquant.prepare_by_platform(model, "tensorrt"), batches[:8], progress=False)
    yield "calibrate", calibrated
    yield "calibrate, reestimate_bn", reestimated(calibrated, batches)
    yield "calibrate, SGD, BN frozen after 2 steps", (trained := distilled(calibrated, model, batches, SGD, 2))
    yield "the same, and reestimate_bn", reestimated(trained, batches)
    yield "quantize", (fitted := fxquant.quantize(model, batches[:8], progress=False))
    yield "quantize, AdamW, BN frozen", distilled(fitted, model, batches, ADAMW, 0)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--models", nargs="+", default=["mobilenetv2_100.ra_in1k", "mobilenetv3_small_100.lamb_in1k"])
    args = parser.parse_args()
    torch.set_flush_denormal(True)
    for name in args.models:
        torch.manual_seed(0)
        model, config = photos.pretrained(name)
        training, held_out, _ = photos.load(args.data, config, 128, 60)
        reference = photos.logits(model, held_out)
        for label, result in rows(model, training.split(8)):
            logits = photos.logits(result, held_out)
            divergence = F.kl_div(logits.log_softmax(1), reference.softmax(1), reduction="batchmean")
            print(f"| {name} | {label} | {photos.snr(reference, logits):.1f} | {divergence:.3f} |", flush=True)


if __name__ == "__main__":
    main()
