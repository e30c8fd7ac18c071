"""Top-1 of MobileNetV2 on Tiny ImageNet after low-bit QAT, by fxquant and by its peers.

python benchmarks/qat_accuracy.py path/to/tiny-imagenet-200 [--device cuda] [--steps 2000]

All tools start from one float model, and get the same calibration images, batches, loss and optimizer. The control is
that float model, trained alike. Each run leaves a file in --out and is not repeated, so the script resumes, and several
processes can share the work by --tools, --bits and --seeds once the float model is there.
"""

import argparse
import copy
import json
import statistics
import sys
import time
from collections import Counter
from functools import cache, partial
from pathlib import Path

import low_bit_peers as peers
import timm
import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

import fxquant

sys.path.append(str(Path(__file__).parents[1] / "examples"))
import tiny_imagenet

BATCH, CALIBRATION_BATCHES, BN_BATCHES = 32, 8, 12
DECAY = {"sgd": 1e-4, "adamw": 0.05}


def config(bit):
    schemes = {"w_qscheme": {"bit": bit, "per_channel": True}, "a_qscheme": {"bit": bit, "symmetry": False}}
    return {"extra_qconfig_dict": schemes}


def from_quantize(model, bit, batches):
    return fxquant.quantize(model, batches, "academic", config(bit), progress=False)


def from_calibrate(model, bit, batches):
    return fxquant.calibrate(fxquant.prepare_by_platform(model, "academic", config(bit)), batches, progress=False)


TOOLS = {
    "float": lambda model, bit, batches: model,
    "fxquant": from_quantize,
    "fxquant-calibrate": from_calibrate,
    "brevitas": peers.brevitas,
    "torch.ao": peers.torch_ao,
    "modelopt": peers.modelopt,
}
OPTIONAL = {  # These run only if --tools names them. The peers have their default quantizers here.
    "fxquant-unbounded": from_calibrate,
    "brevitas-default": partial(peers.brevitas, percentile=99.999),
    "torch.ao-default": partial(peers.torch_ao, learned=False),
    "modelopt-default": partial(peers.modelopt, mse=False),
}


def float_model(classes, training, args):
    """The model of examples/tiny_imagenet.py, which is fine-tuned once and kept."""
    path = args.out / "float.pt"
    if not path.exists():
        torch.manual_seed(0)
        model = tiny_imagenet.pretrained(classes).to(args.device)
        tiny_imagenet.train(model, training, 2, 0.01, args.device)
        torch.save(model.state_dict(), path)
    model = timm.create_model("mobilenetv2_100", num_classes=len(classes))
    model.load_state_dict(torch.load(path, "cpu"))
    return model.to(args.device).eval()


def stream(data, seed, count, device):
    """Yields so many shuffled, flipped batches, which depend on nothing but the seed."""
    generator = torch.Generator().manual_seed(seed)
    epochs = [torch.randperm(len(data[0]), generator=generator) for _ in range(count * BATCH // len(data[0]) + 1)]
    for chosen in torch.cat(epochs).split(BATCH)[:count]:
        x = (data[0][chosen] / 255 - tiny_imagenet.MEAN) / tiny_imagenet.STD
        x = torch.where(torch.rand(BATCH, 1, 1, 1, generator=generator) < 0.5, x, x.flip(3))
        yield x.to(device, memory_format=torch.channels_last), data[1][chosen].to(device)


def train(model, batches, args, bounded=True):
    # With a rate of their own, however close, scales take the optimizer's steps as they are.
    parameters = (
        model.parameters() if bounded else fxquant.parameter_groups(model, DECAY[args.optimizer], args.rate * 1.001)
    )
    if args.optimizer == "sgd":
        optimizer = torch.optim.SGD(parameters, args.rate, momentum=0.9, weight_decay=DECAY["sgd"])
    else:
        optimizer = torch.optim.AdamW(parameters, args.rate, weight_decay=DECAY["adamw"])
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.steps)
    model.train()
    for x, y in batches:
        optimizer.zero_grad()
        F.cross_entropy(model(x), y, label_smoothing=0.1).backward()
        optimizer.step()
        schedule.step()
    for module in model.eval().modules():
        if hasattr(module, "disable_observer"):  # torch.ao would go on observing the validation images.
            module.disable_observer()


@torch.no_grad()
def top1(model, data, device):
    batches = ((x.to(device, memory_format=torch.channels_last), y) for x, y in tiny_imagenet.batches(data, 50))
    return 100 * sum((model(x).argmax(1).cpu() == y).sum().item() for x, y in batches) / len(data[0])


@torch.no_grad()
def reestimate_bn(model, batches):
    """What fxquant.reestimate_bn does, for any tool's model. Only the BNs are in train mode."""
    for norm in model.modules():
        if isinstance(norm, torch.nn.BatchNorm2d):
            norm.reset_running_stats()
            norm.train().momentum = None
    peers.run(model, batches)
    model.eval()


class Widths(TorchFunctionMode):
    """Counts the products by the bits that their operands need, going by the values that they really hold."""

    def __init__(self):
        super().__init__()
        self.found = Counter()

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function in (F.conv2d, F.linear):
            x, weight = (getattr(each, "value", each) for each in args[:2])
            in_a_channel = (weight.flatten(1).sort().values.diff() != 0).sum(1).max().item() + 1
            self.found[f"W{(in_a_channel - 1).bit_length()}A{(len(x.unique()) - 1).bit_length()}"] += 1
        return function(*args, **(kwargs or {}))


def widths(model, x):
    fxquant.set_acceleration(False)  # Fast paths would hide the products.
    with Widths() as counter:
        peers.run(model, [x])
    fxquant.set_acceleration(True)
    return dict(counter.found)


def measure(tool, model, seed, training, validation, args):
    """Trains a calibrated model. Each seed has its own order of batches, and the next --images validation images."""
    start = time.perf_counter()
    torch.manual_seed(seed)
    order = torch.randperm(len(validation[0]), generator=torch.Generator().manual_seed(0))
    validation = [each[order.roll(-seed * args.images)[: args.images]] for each in validation]
    images = [x for x, _ in stream(training, 1000 + seed, BN_BATCHES, args.device)]
    result = {"untrained": top1(model, validation, args.device)} if tool == "fxquant" else {}
    train(model, stream(training, seed, args.steps, args.device), args, bounded=tool != "fxquant-unbounded")
    result |= {"widths": widths(model, images[0][:8]), "trained": top1(model, validation, args.device)}
    if tool.startswith("fxquant"):
        fxquant.reestimate_bn(model, images, progress=False)
    else:
        reestimate_bn(model, images)
    return result | {"reestimated": top1(model, validation, args.device), "seconds": time.perf_counter() - start}


def spread(values):
    return f"{statistics.mean(values):.1f}" + (f" ± {statistics.stdev(values):.1f}" if len(values) > 1 else "")


def print_table(results):
    """Prints means and standard deviations. A loss is from the control, each at the better of its two columns."""

    def best(runs):
        return max(statistics.mean(run[key] for run in runs) for key in ("trained", "reestimated"))

    print("| Tool | Bits | Seeds | Untrained | Top-1 | With BN re-estimated | Loss | Products |\n" + "|---" * 8 + "|")
    for (tool, bit), runs in results.items():
        keys = ("untrained", "trained", "reestimated")
        cells = [spread([run[key] for run in runs]) if key in runs[0] else "" for key in keys]
        loss = f"{best(results['float', 32]) - best(runs):.1f}" if ("float", 32) in results else ""
        products = ", ".join(f"{count} {name}" for name, count in runs[0]["widths"].items() if tool != "float")
        print(f"| {tool} | {bit} | {len(runs)} | {' | '.join(cells)} | {loss} | {products} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--out", type=Path, default=Path("out/qat_accuracy"))
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--tools", nargs="+", default=list(TOOLS), choices=list(TOOLS | OPTIONAL))
    parser.add_argument("--bits", nargs="+", type=int, default=[4, 3])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--images", type=int, default=1000, help="How many validation images each run is scored on.")
    parser.add_argument("--optimizer", choices=list(DECAY), default="sgd")
    parser.add_argument("--rate", type=float, default=0.005, help="The default is the float model's, for 32 images.")
    args = parser.parse_args()
    torch.set_flush_denormal(True)  # The dead channels of this model slow a CPU down.
    folder = args.out / f"{args.optimizer}-{args.rate}-{args.steps}-{args.images}"
    folder.mkdir(parents=True, exist_ok=True)
    classes, training, validation = tiny_imagenet.load(args.data)
    model, results = float_model(classes, training, args), {}
    calibration = [x for x, _ in stream(training, 999, CALIBRATION_BATCHES, args.device)]

    @cache
    def calibrated(tool, bit):
        return (TOOLS | OPTIONAL)[tool](copy.deepcopy(model).to(memory_format=torch.channels_last), bit, calibration)

    entries = [(tool, bit) for tool in args.tools for bit in ([32] if tool == "float" else args.bits)]
    for seed in args.seeds:
        for tool, bit in entries:
            path = folder / f"{tool}-{bit}-{seed}.json"
            if not path.exists():
                result = measure(tool, copy.deepcopy(calibrated(tool, bit)), seed, training, validation, args)
                path.write_text(json.dumps(result))
                print(path.stem, path.read_text(), flush=True)
            results.setdefault((tool, bit), []).append(json.loads(path.read_text()))
    print_table(results)


if __name__ == "__main__":
    main()
