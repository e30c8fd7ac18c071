"""Takes each architecture of the zoo through prepare, calibrate, a training step and export, with no config.

Then it runs ``quantize`` for each backend, and compares that with plain calibration on other inputs.

python benchmarks/sweep.py [--only PATTERN ...] [--no-export] [--no-training] [--backends ...]
"""

import argparse
import copy
import fnmatch
import itertools
import math
import tempfile
import time
import warnings
from dataclasses import dataclass

import torch
import zoo
from torch.utils._python_dispatch import TorchDispatchMode

import fxquant
from fxquant.utils.trees import map_tensors, tensors_in

aten = torch.ops.aten


class WorkCounter(TorchDispatchMode):
    """Counts multiply-adds, and judges by the operands' values, not by the plan, which of them are quantized."""

    total = quantized = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        name = func.overloadpacket
        if name is aten.convolution:
            operands, work = args[:2], (args[0] if args[6] else result).numel() * args[1][0].numel()
        elif name in (aten.mm, aten.bmm, aten.addmm, aten.baddbmm):
            operands = args[1:3] if name in (aten.addmm, aten.baddbmm) else args[:2]
            work = result.numel() * operands[0].shape[-1]
        elif "_linear_pointwise" in str(name):
            operands, work = args[:2], result.numel() * args[1].shape[1]
        elif "qconv_pointwise" in str(name):  # Its operands are integers.
            operands, work = (), result.numel() * args[3].numel() // result.shape[1]
        elif "scaled_dot_product" in str(name):
            self.total += 2 * args[0].numel() * args[1].shape[-2]
            return result
        else:
            return result
        self.total += work
        self.quantized += work * all(map(on_a_grid, operands))
        return result


def on_a_grid(x):
    if x.numel() == 0 or len(x.flatten()[:: max(1, x.numel() // 4093)].unique()) <= 256:
        return True
    for rows in (x.flatten(1), x.transpose(0, 1).flatten(1), x.flatten(0, -2).T):
        codes = rows[:8] / rows[:8].abs().amax(1, keepdim=True).clamp(min=1e-30) * 127
        if (codes - codes.round()).abs().max() < 1e-2:
            return True
    return False


@dataclass
class Outcome:
    seconds: float = math.nan
    untraced: int = 0
    equals_float: bool = False
    share: float = 0.0
    trains: bool = False
    export: str = "not tried"
    agreement: float = math.nan  # Of the exported file with the simulation, in dB.
    noise: float = math.nan  # Of the simulation against float, in dB.


def floats(outputs):
    return [tensor for _, tensor in tensors_in(outputs, "y") if tensor.is_floating_point()]


def snr(reference, other):
    if [each.shape for each in reference] != [each.shape for each in other]:
        return math.nan
    reference, other = (torch.cat([t.flatten().double() for t in each]) for each in (reference, other))
    return 10 * ((reference.square().sum() + 1e-60) / ((reference - other).square().sum() + 1e-60)).log10().item()


def seeded(model, inputs):
    torch.manual_seed(0)
    with torch.no_grad():
        return floats(model(*inputs))


def build(name):
    torch.manual_seed(0)
    model, inputs, training_inputs = zoo.build(name)
    for parameter in model.parameters():  # Zero-initialized heads and branches would hide any error before them.
        if not parameter.any():
            torch.nn.init.normal_(parameter, std=0.05)
    for module in model.modules():
        if getattr(module, "momentum", None):
            module.momentum = 1.0  # One training pass then gives statistics that keep activations in scale.
    return model, inputs, training_inputs


def check(name, export=True):
    model, inputs, training_inputs = build(name)
    start = time.perf_counter()
    prepared = fxquant.prepare_by_platform(model, "tensorrt")
    outcome = Outcome(time.perf_counter() - start, len(fxquant.get_plan(prepared).untraced))

    fxquant.disable_all(prepared)
    ratios = []
    for training, given in ((True, training_inputs), (False, inputs)):
        reference = seeded(model.train(training), given)
        ratios.append(snr(reference, seeded(prepared.train(training), given)))
    outcome.equals_float = all(ratio > 80 or not any(t.any() for t in reference) for ratio in ratios)

    fxquant.calibrate(prepared, [inputs], lambda each, batch: each(*batch), progress=False)
    with WorkCounter() as counter:
        simulated = seeded(prepared, inputs)
    outcome.share, outcome.noise = counter.quantized / counter.total, snr(reference, simulated)
    if export:
        outcome.export, outcome.agreement = deploy(model, prepared, inputs, simulated)

    before = copy.deepcopy(dict(prepared.named_parameters()))
    optimizer = torch.optim.SGD(prepared.train().parameters(), 1e-3)
    sum(each.square().mean() for each in floats(prepared(*training_inputs)) if each.requires_grad).backward()
    optimizer.step()
    after = dict(prepared.named_parameters())
    moved = any(not torch.equal(value, after[key]) for key, value in before.items())
    outcome.trains = moved and all(each.isfinite().all() for each in after.values())
    return outcome


def others_like(inputs):
    """Return other values for the same call. Each tensor is shuffled, but a mask is kept."""

    def shuffled(x):
        return x.flatten()[torch.randperm(x.numel())].view_as(x) if x.is_floating_point() or x.max() > 1 else x

    return map_tensors(shuffled, inputs)


def check_quantize(name, backend, export=True):
    """Return the seconds that ``quantize`` takes, its dB and plain calibration's, and how the export went."""
    model, inputs, training_inputs = build(name)
    seeded(model.train(), training_inputs)
    batches, fresh = ([others_like(inputs) for _ in range(count)] for count in (5, 2))
    options = {"forward": lambda each, batch: each(*batch), "progress": False}
    start = time.perf_counter()
    quantized = fxquant.quantize(model.eval(), batches, backend, **options)
    seconds = time.perf_counter() - start
    plain = fxquant.prepare_by_platform(model, backend, {"extra_quantizer_dict": {"exclude_attention": True}})
    fxquant.calibrate(plain, batches, **options)

    def levels(calls):
        exact, *others = ([y for x in calls for y in seeded(each, x)] for each in (model, quantized, plain))
        return [snr(exact, each) for each in others]

    ours, theirs = levels(fresh)
    if ours < theirs - 1:  # On four examples, chance alone moves the difference by 2 dB.
        ours, theirs = levels([others_like(inputs) for _ in range(24)])
    exported = deploy(model, quantized, inputs, seeded(quantized, inputs), backend)[0] if export else "not tried"
    if export and backend.lower() == "onnxruntime" and hasattr(model, "generate"):
        exported += f"; with a cache: {deploy_with_cache(quantized, inputs)}"
    return f"{seconds:.0f}", f"{ours:.1f}", f"{theirs:.1f}", exported


def deploy(model, prepared, inputs, simulated, backend="tensorrt"):
    with tempfile.TemporaryDirectory() as folder:
        try:
            result = fxquant.convert_deploy(prepared, backend, dummy_input=inputs, output_path=folder)
            runner = fxquant.create_runner(result.onnx)
            given = [tensor.numpy() for _, tensor in tensors_in(inputs, "x")]
            outputs = runner.run(dict(zip(runner.input_names, given, strict=True)))
        except fxquant.FxquantError as error:
            try:
                torch.onnx.export(model, inputs, verbose=False)
            except Exception:
                return "float does not either", math.nan
            return f"FAILS: {str(error)[:300]!r}", math.nan
    return "yes", snr(simulated, floats([torch.from_numpy(each) for each in outputs.values()]))


def deploy_with_cache(quantized, inputs):
    from fxquant.integrations.transformers import export_for_generation

    with tempfile.TemporaryDirectory() as folder:
        decoding = export_for_generation(quantized, {quantized.main_input_name: inputs[0]}, folder).decoding
    return f"{decoding.same} of {decoding.tokens} tokens"


def training_cells(name, export):
    o = check(name, export)
    cells = [f"{o.seconds:.1f}", o.untraced, o.equals_float, f"{o.share:.1%}", o.trains, o.export]
    return [*cells, f"{min(o.agreement, 150):.0f}", f"{o.noise:.0f}"]


def print_table(heading, function, cases, export):
    print(f"| {heading} |")
    for case in cases:
        try:
            cells = function(*case, export)
        except Exception as error:
            cells = [f"FAILS: {error!r:.300}"]
        print(f"| {' | '.join(map(str, [*case, *cells]))} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", default=["*"])
    parser.add_argument("--no-export", action="store_true")
    parser.add_argument("--no-training", action="store_true", help="leave out the first table")
    parser.add_argument("--backends", nargs="*", default=["tensorrt", "onnxruntime", "snpe"], help="for quantize")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    fxquant.set_kernel_mode("eager")
    names = [name for name in zoo.NAMES if any(fnmatch.fnmatch(name, pattern) for pattern in args.only)]
    if not args.no_training:
        heading = "model | prepare, s | Python forwards | equals float | work quantized | trains | exports"
        heading += " | file vs simulation, dB | simulation vs float, dB"
        print_table(heading, training_cells, [(name,) for name in names], not args.no_export)
    heading = "model | backend | quantize, s | its dB | plain calibration's dB | exports"
    print_table(heading, check_quantize, itertools.product(names, args.backends), not args.no_export)


if __name__ == "__main__":
    main()
