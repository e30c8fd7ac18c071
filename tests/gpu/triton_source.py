"""What Inductor makes of the kernels for an H100, on a machine that has no GPU.

    python -m tests.gpu.triton_source resnet18 --autocast bfloat16     # Prints the launches of each kernel in a step.
    python -m tests.gpu.triton_source residual --check --source        # Also compiles, interprets and prints them.

The model is one of ``MODELS``, or of torchvision or timm. From Python:

    for call in distinct(recorded(step)):                  # ``step`` is any function that calls kernels.
        program = Program(call)
        print(call, call.count, program.launches)
        program.assembled()                                # PTX and machine code for sm_90.
        assert_matches_eager(program)                      # Triton's interpreter, on CPU tensors.

``calls_in_a_step`` records on the simulated CUDA device, so the fast paths are those of a GPU. The interpreter runs the
same source with the same grid as a GPU would, but on NumPy: it shows neither a race, nor fused multiply-adds, nor the
error of CUDA's fast ``exp``.
"""

import argparse
import contextlib
import importlib.util
import re
import tempfile
import types
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import numpy as np
import torch
import torch._inductor.compile_fx
import triton
import triton.language as tl
from torch._dynamo.device_interface import CudaInterface
from torch._inductor.fx_passes.joint_graph import UniformValueConstantFolder
from torch._inductor.graph import GraphLowering
from torch._inductor.runtime import triton_helpers, triton_heuristics
from torch.utils._pytree import tree_leaves, tree_map_only
from triton.backends.compiler import GPUTarget
from triton.runtime import interpreter

from fxquant.accel import compiler
from fxquant.accel.compiler import Kernel
from fxquant.utils import lowering
from tests.gpu.simulated import CUDA, simulated_cuda
from tests.helpers import Residual, UNet, calibrated, flat, images, lively
from tests.ptq.models import Mobile, Transformer

MODELS = {"residual": Residual, "unet": UNet, "mobile": Mobile, "transformer": Transformer}
H100 = types.SimpleNamespace(
    name="NVIDIA H100",
    gcnArchName="",
    major=9,
    minor=0,
    multi_processor_count=132,
    regs_per_multiprocessor=65536,
    max_threads_per_multi_processor=2048,
    max_threads_per_block=1024,
    warp_size=32,
    total_memory=80 << 30,
    L2_cache_size=50 << 20,
    shared_memory_per_block_optin=227 << 10,
)
_LAUNCH = re.compile(r"^[^#\n]*(\.run\(|extern_kernels\.|aten\.\w+[.(]|\.copy_\()", re.MULTILINE)


@dataclass
class Call:
    """A kernel with copies of its arguments as they were before it ran, and the number of calls that it stands for."""

    kernel: Kernel
    args: tuple
    count: int = 1

    def __str__(self):
        def brief(x):
            return f"{str(x.dtype).removeprefix('torch.')}{list(x.shape)}" if torch.is_tensor(x) else repr(x)

        return f"{self.kernel.eager.__name__}({', '.join(map(brief, self.args))})"


def _copies(args, device=None):
    """Copy tensors with their strides and offsets. Those that share memory still do."""
    storages, tensors = {}, {}

    def copy(x):
        old = x.untyped_storage().host if x.is_cuda else x.untyped_storage()
        if old._cdata not in storages:
            storages[old._cdata] = torch.UntypedStorage(old.nbytes(), device=device) if device else old.clone()
        empty = torch.empty(0, dtype=x.dtype, device=device or old.device)
        return tensors.setdefault(id(x), empty.set_(storages[old._cdata], x.storage_offset(), x.shape, x.stride()))

    return tree_map_only(torch.Tensor, copy, args)


def recorded(step):
    """Run ``step()`` as in a long job, and return the calls that would go to compiled kernels. They run eagerly."""
    calls = []

    def record(kernel, *args):
        calls.append(Call(kernel, _copies(args)))
        with torch.no_grad(), torch.autocast(args[0].device.type, enabled=False):
            return kernel.eager(*args)

    with (
        mock.patch.object(Kernel, "compiled", record),
        mock.patch.object(lowering, "kernel_mode", "compiled"),
    ):
        step()
    return calls


def distinct(calls):
    """Keep the largest of the calls that differ only in sizes above 1, since those share one compilation."""
    groups = {}
    for call in calls:
        key = tree_map_only(
            torch.Tensor,
            lambda x: (x.dtype, *[(size == 1, min(step, 2)) for size, step in zip(x.shape, x.stride(), strict=True)]),
            call.args,
        )
        groups.setdefault((call.kernel, repr(key)), []).append(call)
    largest = (max(group, key=lambda call: call.args[0].numel()) for group in groups.values())
    return [Call(call.kernel, call.args, len(group)) for call, group in zip(largest, groups.values(), strict=True)]


def calls_in_a_step(model, x, backend="tensorrt", autocast=None):
    """Return the kernel calls of one forward and backward pass of ``model``, prepared and calibrated on ``x``."""
    prepared = calibrated(model, backend, batch=x).train()

    def step():
        with torch.autocast("cuda", autocast, enabled=autocast is not None):
            outputs = flat(prepared(x.to(CUDA)))
        sum((each.float() - 1).square().mean() for each in outputs).backward()

    with simulated_cuda():
        prepared.to(CUDA)
        return recorded(step)


class _FoldingOnTheCpu(torch.overrides.TorchFunctionMode):
    """Inductor folds constants by computing them on their device."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        return function(*args, **tree_map_only(torch.device, lambda _: torch.device("cpu"), kwargs or {}))


def _fold(folder, run=UniformValueConstantFolder.run):
    with _FoldingOnTheCpu():
        return run(folder)


@contextlib.contextmanager
def _as_if_with_an_h100():
    with (
        mock.patch("torch.cuda.get_device_properties", lambda device=None: H100),
        mock.patch.object(CudaInterface, "get_device_properties", lambda device=None: H100),
        mock.patch("torch._inductor.scheduler.has_triton", lambda **_: True),
        mock.patch("torch.utils._triton.triton_hash_with_backend", lambda: "sm_90"),
        mock.patch.object(triton_helpers, "set_driver_to_gpu", lambda: None),
        mock.patch("torch._inductor.async_compile.AsyncCompile", mock.MagicMock()),
        mock.patch.object(UniformValueConstantFolder, "run", _fold),
        mock.patch("torch.cuda._DeviceGuard", contextlib.nullcontext),
        mock.patch("torch.cuda.set_device", lambda device: None),
        mock.patch.object(CudaInterface, "is_bf16_supported", lambda including_emulation=True: True),
        torch._functorch.config.patch(enable_autograd_cache=False),
    ):
        yield


class Program:
    """The code that Inductor generates for a call on CUDA.

    ``source`` is the wrapper with its Triton functions, and ``launches`` counts what it puts into the stream.
    """

    def __init__(self, call):
        self.call, self._folder, self._real = call, tempfile.TemporaryDirectory(), None
        function = call.kernel.eager  # Dynamo keeps its results on the code object, so it gets a copy of that.
        own = types.FunctionType(
            function.__code__.replace(), function.__globals__, None, function.__defaults__, function.__closure__
        )
        self._traced = torch.compile(own, dynamic=True, fullgraph=True, backend=self._build)
        self._trace()
        self.launches = len(_LAUNCH.findall(self.source.partition("def call(")[2].partition("def get_args")[0]))

    def _trace(self, args=None):
        """Dynamo sees meta tensors, so code that asks ``is_cpu`` takes the branch that it takes on CUDA."""
        stand_ins = _copies(self.call.args, "meta")
        self._real = args and dict(zip(map(id, tree_leaves(stand_ins)), tree_leaves(args), strict=True))
        with compiler._fixed_settings("cpu"), _as_if_with_an_h100():
            return self._traced(*stand_ins)

    def _build(self, graph, examples):
        examples = [node.meta["example_value"] for node in graph.graph.find_nodes(op="placeholder")]
        tensors = [each for each in examples if torch.is_tensor(each)]
        for node in graph.graph.nodes:
            moved = tree_map_only(torch.device, lambda d: CUDA if d.type == "meta" else d, (node.args, node.kwargs))
            node.args, node.kwargs = moved
        graph.recompile()
        for each in tensors:
            each.fake_device = CUDA
        with mock.patch.object(GraphLowering, "compile_to_module", lambda lowered: self._load(lowered)):
            built = torch._inductor.compile(graph, examples, compiler._options() | {"fx_graph_cache": False})
        for each in tensors:
            each.fake_device = torch.device("meta")

        def run(*inputs):
            if self._real is None:
                return graph_outputs
            return built(*[self._real[id(each)] if torch.is_tensor(each) else each for each in inputs])

        graph_outputs = [torch.empty(0) for _ in graph.graph.output_node().args[0]]
        return run

    def _load(self, lowered):
        self.source, path = lowered.codegen()[0].value, Path(self._folder.name, "wrapper.py")
        path.write_text(self.source)
        lowered.cache_key, lowered.cache_path, lowered.cache_linemap = "", str(path), []
        spec = importlib.util.spec_from_file_location("wrapper", path)
        spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
        self._tuners = [each for each in vars(module).values() if isinstance(each, triton_heuristics.CachingAutotuner)]
        module.empty_strided_cuda, module.get_raw_stream = _poisoned, lambda index: 0
        module.libdevice, module.core = _Libdevice(), tl.core  # The interpreter patches only the modules it sees.
        return module

    def assembled(self):
        """Compile each Triton function with ptxas, and return its forms by name: "ptx", "cubin" and others."""
        results = []
        for tuner in self._tuners:
            meta = tuner._create_compile_meta(config := tuner.configs[0])
            source = triton.compiler.ASTSource(tuner.fn, meta["signature"], meta["constants"], meta["configs"][0])
            with mock.patch.dict(tuner.fn.fn.__globals__, libdevice=triton_helpers.libdevice):
                options = tuner._create_compile_options(config, meta)
                results.append(triton.compile(source, GPUTarget("cuda", 90, 32), options).asm)
        return results

    def interpreted(self, *args):
        """Run the wrapper on CPU tensors that are laid out as those of the call."""
        with (
            mock.patch.object(triton_heuristics.CachingAutotuner, "run", _launch),
            mock.patch.object(triton.JITFunction, "__call__", _call_from_a_kernel),
            mock.patch.object(interpreter.ReduceOps, "generic_reduce", _reduce_by_halves),
            mock.patch.object(interpreter, "_convert_float", _convert_float),
            mock.patch.object(triton_helpers, "libdevice", _Libdevice()),
            np.errstate(all="ignore"),
        ):
            return self._trace(args)


def _poisoned(size, stride, dtype):
    """Allocate so that an element which no kernel writes will show."""
    return torch.empty_strided(size, stride, dtype=dtype).fill_(torch.nan if dtype.is_floating_point else 111)


def _launch(tuner, *args, stream):
    config, names = tuner.configs[0], tuner.fn.arg_names
    grid = triton_heuristics.GridExpr.from_meta(tuner.inductor_meta, config).eval_slow(
        dict(zip(names, args, strict=False))
    )
    blocks = {name: value for name, value in (config.kwargs | {"NUM_STAGES": 1}).items() if name in names}
    interpreter.InterpretedFunction(tuner.fn.fn).run(*args, grid=grid, warmup=False, **blocks)


def _call_from_a_kernel(function, *args, **kwargs):
    """Triton interprets its own library only if TRITON_INTERPRET was set at import, which rules out compiling."""
    return interpreter.InterpretedFunction(function.fn).rewrite()(*args, **kwargs)


def _reduce_by_halves(reduction, tensors):
    """The interpreter would call the combining function once for each element."""
    tensors, axis = reduction.unravel(tensors, reduction.axis)
    while tensors[0].handle.data.shape[axis] > 1:
        halves = [[reduction.to_tensor(half, x.dtype) for half in np.split(x.handle.data, 2, axis)] for x in tensors]
        combined = reduction.combine_fn(*[pair[0] for pair in halves], *[pair[1] for pair in halves])
        tensors = combined if isinstance(combined, tuple) else (combined,)
    return [
        reduction.to_tensor(x.handle.data if reduction.keep_dims else x.handle.data.squeeze(axis), x.dtype)
        for x in tensors
    ]


def _convert_float(data, source, target, rounding_mode):
    """The interpreter truncates to bfloat16, whereas a GPU rounds to the nearest."""
    types_ = {tl.float32: torch.float32, tl.float16: torch.float16, tl.bfloat16: torch.bfloat16}
    converted = torch.from_numpy(np.array(data)).view(types_[source]).to(types_[target])
    return converted.view(torch.uint32 if target == tl.float32 else torch.uint16).numpy()


class _Libdevice:
    """CUDA's library of mathematical functions, which the interpreter lacks."""

    def __getattr__(self, name):
        function = getattr(
            torch, {"nearbyint": "round", "isfinited": "isfinite", "finitef": "isfinite"}.get(name, name)
        )

        def call(*args):
            args = [interpreter.interpreter_semantic.to_tensor(each) for each in args]
            result = function(*[torch.from_numpy(np.array(each.handle.data)) for each in args])
            dtype = tl.int1 if result.dtype == torch.bool else args[0].dtype
            kind = tl.block_type(dtype, list(result.shape)) if any(each.shape for each in args) else dtype
            return tl.tensor(interpreter.TensorHandle(result.numpy(), dtype), kind)

        return call


def assert_matches_eager(program):
    """Compare the results, and the arguments too, which a kernel may write to.

    One value in 10,000 may be further off, since a sum that differs in its last bit can round to the next code.
    """
    ours, theirs = _copies(program.call.args), _copies(program.call.args)
    with torch.no_grad():
        actual, expected = (program.interpreted(*ours), ours), (program.call.kernel.eager(*theirs), theirs)
    for number, (a, b) in enumerate(zip(tree_leaves(actual), tree_leaves(expected), strict=True)):
        if torch.is_tensor(b):
            assert (a.shape, a.dtype) == (b.shape, b.dtype), f"{program.call}: tensor {number}"
            precision = max(1e-4, 2 * torch.finfo(b.dtype).eps) if b.is_floating_point() else 0
            size = b.double().nan_to_num(0, 0, 0).abs().mean().item()
            wrong = ~torch.isclose(a.double(), b.double(), precision, precision * size, equal_nan=True)
            assert wrong.sum() <= b.numel() // 10_000, f"{program.call}: {wrong.sum()} values of tensor {number} differ"


def main():
    parser = argparse.ArgumentParser(description="Print the CUDA launches of each kernel in a training step.")
    parser.add_argument("model")
    parser.add_argument("--backend", default="tensorrt")
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--size", type=int, help="of the images: 16 for the tests' own models, else 64")
    parser.add_argument("--autocast", choices=["bfloat16", "float16"])
    parser.add_argument("--only", default="", help="a part of the name of the kernels to look at")
    parser.add_argument("--source", action="store_true", help="print the generated code")
    parser.add_argument("--check", action="store_true", help="assemble it, and compare it with the eager function")
    options = parser.parse_args()
    if options.model in MODELS:
        model = MODELS[options.model]()
    else:
        import timm
        import torchvision

        known = options.model in torchvision.models.list_models()
        model = (torchvision.models.get_model if known else timm.create_model)(options.model)
    x = images(options.batch, options.size or (16 if options.model in MODELS else 64))
    dtype, total = options.autocast and getattr(torch, options.autocast), 0
    print("calls launches kernel")
    for call in distinct(calls_in_a_step(lively(model), x, options.backend, dtype)):
        if options.only in call.kernel.eager.__name__:
            program = Program(call)
            total += call.count * program.launches
            print(f"{call.count:5} {program.launches:8} {call}", flush=True)
            if options.source:
                print(program.source)
            if options.check:
                program.assembled()
                assert_matches_eager(program)
    print(f"{total} launches of compiled kernels in a step")


if __name__ == "__main__":
    main()
