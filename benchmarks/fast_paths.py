"""What each fast path gains: the time and the bytes saved for backward without it, over those with it.

python benchmarks/fast_paths.py [--models ...] [--jobs step evaluation ptq] [--paths ...] [--rounds 5]

Each path that a job uses is left out in turn, alternating with runs that have all paths. A ratio of 1.10 means that the
job takes a tenth more without the path. The row "nothing" leaves out no path, and so shows the noise.

Some paths need another, and go with it. The paths of chains and of float convolutions need channels_last.
pointwise_matrices and padded_gradient are mostly reached through float_product, and compiled_quantizers needs
compiled_kernels. The fused paths gain little without compiled_kernels.
"""

import argparse
import copy
import statistics
import time
import warnings
from collections import defaultdict
from contextlib import ExitStack, nullcontext
from unittest import mock

import timm
import torch
import torchvision
from qat_step import Job

import fxquant
from fxquant.accel.registry import FAST_PATHS, left_out

SHAPES = {
    "resnet18": (8, 3, 160, 160),
    "mobilenet_v2": (32, 3, 64, 64),
    "efficientnet_b0": (8, 3, 128, 128),
    "deit_tiny_patch16_224": (4, 3, 224, 224),
}
PTQ_MODELS = ("resnet18", "mobilenet_v2", "deit_tiny_patch16_224")
JOBS = ("step", "evaluation", "ptq")
NOTHING = "nothing"


def build(name, shape, **options):
    torch.manual_seed(0)
    model = (timm.create_model if "deit" in name else torchvision.models.get_model)(name, **options)
    x = torch.randn(shape)
    torch.optim.swa_utils.update_bn([x], model)
    return model.eval(), x


def jobs_of(name, wanted):
    """Yield the name of each job, the function to time, and a function that gives the bytes saved for backward."""
    if "step" in wanted or "evaluation" in wanted:
        model, x = build(name, SHAPES[name])
        prepared = fxquant.calibrate(fxquant.prepare_by_platform(model, "tensorrt"), [x], progress=False)
        labels = torch.randint(1000, x.shape[:1])
        if "evaluation" in wanted:
            yield "evaluation", Job(prepared.eval(), x, labels).evaluate, None
        if "step" in wanted:
            yield "step", Job(prepared.train(), x, labels).step, lambda: saved_bytes(prepared, x)
    if "ptq" in wanted and name in PTQ_MODELS:
        small = {"depth": 2, "img_size": 96} if "deit" in name else {}
        model, x = build(name, (32 if "mobile" in name else 8, 3, 96, 96), **small)
        prepared, batches = fxquant.prepare_by_platform(model, "tensorrt"), [x.roll(n, -1) for n in range(4)]
        yield "calibration", lambda: fxquant.calibrate(prepared, batches, progress=False), None
        if "deit" in name:  # Only fitting uses oneDNN's matrix product directly.
            yield "rounding", lambda: fxquant.round_weights(copy.deepcopy(prepared), batches, progress=False), None


def saved_bytes(model, x):
    """Return the bytes, other than parameters, that a forward pass saves for the backward pass."""
    sizes, own = {}, {each.untyped_storage().data_ptr() for each in model.parameters()}

    def note(tensor):
        sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        model(x)
    return sum(size for address, size in sizes.items() if address not in own)


def paths_used_by(run):
    """Run a job, and return the names of the paths whose conditions held at least once."""
    used = set()

    def recording(name, condition):
        def call(*args, **kwargs):
            if holds := condition(*args, **kwargs):
                used.add(name)
            return holds

        return call

    with ExitStack() as stack:
        for name, path in FAST_PATHS.items():
            stack.enter_context(mock.patch.object(path, "condition", recording(name, path.condition)))
        run()
    return used


def without(name, function):
    with nullcontext() if name == NOTHING else left_out(name):
        return function()


def seconds(name, run):
    start = time.perf_counter()
    without(name, run)
    return time.perf_counter() - start


def time_ratios(run, names, rounds):
    """Return the median of each path's ratios. A run without the path is compared with its two neighbours in time."""
    for name in names:  # Leaving out a path may need a kernel that has not been compiled yet.
        without(name, run)
    ratios, before = defaultdict(list), seconds(NOTHING, run)
    for _ in range(rounds):
        for name in names:
            slow, after = seconds(name, run), seconds(NOTHING, run)
            ratios[name].append(2 * slow / (before + after))
            before = after
    return {name: statistics.median(values) for name, values in ratios.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--models", nargs="+", default=list(SHAPES), choices=list(SHAPES))
    parser.add_argument("--jobs", nargs="+", default=JOBS, choices=JOBS)
    parser.add_argument("--paths", nargs="+", default=list(FAST_PATHS), choices=list(FAST_PATHS))
    parser.add_argument("--rounds", type=int, default=5, help="evaluation, which is short, gets twice as many")
    parser.add_argument("--kernels", default="compiled", choices=["compiled", "eager"], help="PTQ is always eager")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    best = {name: {} for name in (NOTHING, *args.paths)}  # For each path: the largest ratios, and where they were met.
    for model in args.models:
        fxquant.set_kernel_mode("eager")
        for job, run, measure_bytes in jobs_of(model, args.jobs):
            is_ptq = job not in ("step", "evaluation")
            fxquant.set_kernel_mode("eager" if is_ptq else args.kernels)  # By default, short PTQ compiles nothing.
            run()
            used = paths_used_by(run)
            names = [name for name in best if name in used or name == NOTHING]
            rounds = 2 * args.rounds if job == "evaluation" else min(args.rounds, 3) if is_ptq else args.rounds
            columns = {"time": time_ratios(run, names, rounds)}
            if measure_bytes is not None:
                sizes = {name: without(name, measure_bytes) for name in names}
                columns["saved"] = {name: size / sizes[NOTHING] for name, size in sizes.items()}
            print(f"\n{model}, {job}, {1000 * seconds(NOTHING, run):.0f} ms: {', '.join(columns)}")
            for name in names:
                print(f"| {name} | {' | '.join(f'{each[name]:.2f}' for each in columns.values())} |", flush=True)
                for column, ratios in columns.items():
                    best[name][column] = max(best[name].get(column, (0, "")), (ratios[name], f"{model}, {job}"))
    print("\n| Left out | Largest ratio of time | Largest ratio of saved bytes |\n|---|---|---|")
    for name, found in best.items():
        cells = ("{:.2f} ({})".format(*found[each]) if each in found else "not used" for each in ("time", "saved"))
        print(f"| {name} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
