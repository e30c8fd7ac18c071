"""A training step off the CPU, with no GPU: the bytes that it saves, and what it would launch, over float's.

python -m benchmarks.launches [--models ...] [--tool fxquant] [--calls-only] [--list]

The step runs on the meta device, at the batch sizes that qat_step.py uses on a GPU, without its optimizer.
"calls" counts each operator and each compiled kernel once. "launches" counts a kernel by the Triton code that Inductor
writes for an H100, and still an operator once. cuDNN's operators launch several kernels each, and float has more of
those, so this overstates the ratio. qat_step.py counts the real launches on a GPU.
"""

import argparse
import collections
import copy
import sys
import warnings
from pathlib import Path
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from fxquant.accel import compiler
from fxquant.accel.layouts import is_channels_last
from tests.gpu import triton_source

sys.path.insert(0, str(Path(__file__).parent))
import qat_step

_NO_LAUNCH = ("empty", "_unsafe_view", "detach", "alias", "scalar_tensor")


class Counter(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.operators, self.kernels = collections.Counter(), []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if not (function.is_view or any(each in function.__name__ for each in _NO_LAUNCH)):
            self.operators[function.__name__] += 1
        result = function(*args, **kwargs or {})
        # cuDNN keeps its input's layout, and the meta device does not.
        if function is torch.ops.aten.convolution.default and is_channels_last(args[0]):
            return result.contiguous(memory_format=torch.channels_last)
        if function is torch.ops.aten.convolution_backward.default and is_channels_last(args[1]):
            return tuple(
                x.contiguous(memory_format=torch.channels_last) if x is not None and x.dim() == 4 else x for x in result
            )
        return result

    def kernel(self, kernel, *args):
        self.kernels.append(triton_source.Call(kernel, args))
        with _disable_current_modes():
            return kernel.eager(*args)


def count(model, x):
    """Return the saved bytes and the counter of a second step, which finds its constants made."""
    model, saved = model.to("meta").train(), {}
    own = {each.untyped_storage()._cdata for each in model.parameters()}

    def note(tensor):
        saved[tensor.untyped_storage()._cdata] = tensor.untyped_storage()
        return tensor

    for _ in range(2):
        counter = Counter()
        saved.clear()
        model.zero_grad()
        with (
            mock.patch.object(compiler.Kernel, "compiled", lambda *args, c=counter: c.kernel(*args)),
            mock.patch.object(compiler.worth_compiling, "condition", lambda *_: not torch.is_grad_enabled()),
            torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor),
            counter,
        ):
            y = model(x)
            getattr(y, "logits", y).square().sum().backward()
    return sum(each.nbytes() for key, each in saved.items() if key not in own), counter


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--models", nargs="+", default=["resnet18", "mobilenet_v2"], choices=list(qat_step.CASES))
    parser.add_argument("--tool", default="fxquant", choices=list(qat_step.OURS))
    parser.add_argument("--calls-only", action="store_true", help="generate no Triton code, which takes a minute")
    parser.add_argument("--list", action="store_true", help="print the operators and the kernels")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    print("| | saved | calls | launches | float's calls |\n|---|---|---|---|---|")
    for name in args.models:
        model, x, _ = qat_step.build(name, torch.device("cpu"), batch=2)
        prepared, (batch, size) = qat_step.OURS[args.tool](copy.deepcopy(model), x), qat_step.CASES[name][1]
        x = torch.empty((batch, 3, size, size) if x.dim() == 4 else (batch, size), dtype=x.dtype, device="meta")
        (float_bytes, theirs), (our_bytes, ours) = count(model, x), count(prepared, x)
        calls, launches = triton_source.distinct(ours.kernels), ours.operators.total()
        if not args.calls_only:
            launches += sum(each.count * triton_source.Program(each).launches for each in calls)
        total = theirs.operators.total()
        ratios = our_bytes / float_bytes, (ours.operators.total() + len(ours.kernels)) / total, launches / total
        print(f"| {name} | {' | '.join(f'{each:.2f}' for each in ratios[: 3 - args.calls_only])} | {total} |")
        if args.list:
            print(f"float: {dict(theirs.operators.most_common())}\nours: {dict(ours.operators.most_common())}")
            print("\n".join(f"{each.count:5} {each}"[:120] for each in calls), flush=True)


if __name__ == "__main__":
    main()
