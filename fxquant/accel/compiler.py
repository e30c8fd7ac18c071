"""Runs a plain torch function eagerly, or through ``torch.compile`` once a job is long enough to gain from it."""

import copy
import logging
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from fxquant.accel.registry import fast_path
from fxquant.accel.trial import Trial
from fxquant.utils import lowering
from fxquant.utils.logger import logger

_Arguments = tuple[object, ...]
_Graph = Callable[..., Sequence[Tensor]]
_LARGE = 1 << 16  # The compiler shapes its loops by the first tensor, so a smaller one gets code of its own.
_MIN_ON_CPU = 64  # On fewer elements than this, compiled code gains nothing.
LONG_SUM = 4096  # Sums of more terms than this are compiled apart from shorter ones.
_MOST_SHAPES = 4096


def will_compile() -> bool:
    """Return whether the kernels are compiled, or will be if the job lasts."""
    return lowering.kernel_mode != "eager" and Kernel.compiler_works


@fast_path("compiled_kernels")
def worth_compiling(kernel: "Kernel[Any]", x: Tensor) -> bool:
    """Return whether to run the compiled form of ``kernel`` on ``x``. Asking counts ``x`` as work done."""
    if torch.is_grad_enabled():  # A backward pass that is itself being differentiated.
        return False
    if not will_compile() or torch.compiler.is_compiling():
        return False
    if not (x.is_cuda or (x.is_cpu and x.numel() >= _MIN_ON_CPU)):
        return False
    Kernel._work += x.numel() / kernel.patience
    return lowering.kernel_mode == "compiled" or Kernel._work > 1


class Kernel[Result]:
    """One function of tensors and hashable constants, with an eager and a compiled way to run it.

    ``torch.compile`` checks its guards in every call, which takes longer than a small kernel. So only the first
    call with given shapes goes through it. Later ones go straight to the graph that it chose.
    """

    compiler_works = True
    # The elements that are handled eagerly in about the time that compiling takes. Counting work rather than time
    # makes the switch happen at the same step in every run. All kernels switch together.
    patience = 10_000_000_000
    _work = 0.0

    def __init__(self, function: Callable[..., Result]) -> None:
        self.eager = function
        self._compiled: Callable[..., Result] | None = None
        self._shortcuts: dict[_Arguments, Callable[[_Arguments], Result]] = {}
        self._graph_calls: list[tuple[_Graph, _Arguments, Sequence[Tensor]]] = []

    def __call__(self, x: Tensor, *args: object) -> Result:
        return self.compiled(x, *args) if worth_compiling(self, x) else self.eager(x, *args)

    def compiled(self, *args: Any) -> Result:
        """Run on plain tensors that need no gradient. Where compiling fails, the eager function takes over."""
        key = tuple([(a.shape, a.stride(), a.dtype, a.device) if isinstance(a, Tensor) else a for a in args])
        if (shortcut := self._shortcuts.get(key)) is not None:
            return shortcut(args)
        if args[0].is_cuda and torch.cuda.is_current_stream_capturing():  # Compiling waits for the device.
            return self.eager(*args)
        args = tuple(_normal(a) if isinstance(a, Tensor) and a.is_inference() else a for a in args)
        try:
            result = self._guarded(*args)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            result = self.eager(*args)  # If the input is at fault, this raises the clearer error.
            Kernel.compiler_works = False
            logger.warning("Running the slower eager kernels, as compiling failed: %s", str(error).split("\n")[0])
        calls, self._graph_calls = self._graph_calls, []
        if len(self._shortcuts) > _MOST_SHAPES:
            self._shortcuts.clear()
        if len(calls) == 1 and (shortcut := _shortcut(args, result, *calls[0])):
            self._shortcuts[key] = shortcut
        return result

    def _guarded(self, *args: Any) -> Result:
        if self._compiled is None:
            logging.getLogger("torch.utils.cpp_extension").setLevel(logging.ERROR)  # It warns of a missing GPU.
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # Inductor's imports warn of deprecations inside torch.
                self._compiled = torch.compile(self.eager, dynamic=True, backend=self._build)
                return self._guarded(*args)
        with _fixed_settings(args[0].device.type):
            return self._compiled(*args)

    def _build(self, graph: torch.fx.GraphModule, examples: list[Any]) -> _Graph:
        from torch import _inductor

        _keep_to_small_tensors(graph)
        trial = Trial(copy.deepcopy(graph), _inductor.compile(graph, examples, _options()), self.eager.__name__)
        is_whole = not graph.compile_subgraph_reason.graph_break  # type: ignore[union-attr]

        def run(*inputs: object) -> Sequence[Tensor]:
            outputs = trial.function_for(inputs)(*inputs)
            if is_whole and trial.chosen is not None:
                self._graph_calls.append((trial.chosen, inputs, outputs))
            return outputs

        return run


class BackwardKernel[Result](Kernel[Result]):
    """A kernel that makes all kernels compile sooner: it shows that a model is being trained, which takes long."""

    patience = 150_000_000


def _keep_to_small_tensors(graph: torch.fx.GraphModule) -> None:
    """If all of a graph's example tensors are small, add that to its guards. Asking a symbolic size does so."""
    values = [node.meta["example_value"] for node in graph.graph.find_nodes(op="placeholder")]
    sizes = [each.numel() for each in values if isinstance(each, Tensor)]
    symbolic: list[Any] = [size for size in sizes if isinstance(size, torch.SymInt)]
    if symbolic and (largest := max(symbolic, key=lambda size: size.node.hint)).node.hint < _LARGE:
        bool(largest < _LARGE)


@torch.inference_mode(False)
def _normal(x: Tensor) -> Tensor:
    """Return the memory of an inference tensor as a normal tensor, so that it needs no compilation of its own."""
    empty = torch.empty(0, dtype=x.dtype, device=x.device)
    return empty.set_(x.untyped_storage(), x.storage_offset(), x.shape, x.stride())


def _shortcut(
    args: _Arguments, result: Any, graph: _Graph, inputs: _Arguments, outputs: Sequence[Tensor]
) -> Callable[[_Arguments], Any] | None:
    """Return a function that hands other tensors to ``graph`` as this call did, or None if that cannot be told."""
    given = {id(each): n for n, each in enumerate(args) if isinstance(each, Tensor)}
    made = {id(each): n for n, each in enumerate(outputs)}
    single = isinstance(result, Tensor)
    picks = [made.get(id(each), -1) for each in ([result] if single else result or ())]
    sources = [given.get(id(each), -1) if isinstance(each, Tensor) else len(args) + n for n, each in enumerate(inputs)]
    if -1 in picks + sources or len(given) < sum(isinstance(each, Tensor) for each in args):
        return None
    sizes = tuple(None if isinstance(each, Tensor) else each for each in inputs)

    def call(args: _Arguments) -> object:
        args += sizes
        outputs = graph(*[args[n] for n in sources])
        return outputs[picks[0]] if single else tuple([outputs[n] for n in picks])

    return call


@contextmanager
def _fixed_settings(device: str) -> Iterator[None]:
    """Make training, evaluation and autocast all reuse one compilation, as well as sizes that happen to be equal."""
    from torch._dynamo import config
    from torch.fx.experimental import _config as shapes

    with (
        torch.inference_mode(False),
        torch.no_grad(),
        torch.autocast(device, enabled=False),
        shapes.patch(use_duck_shape=False),  # type: ignore[attr-defined]
        config.patch(recompile_limit=256, specialize_float=True),
    ):
        yield


def _options() -> dict[str, Any]:
    from torch._inductor import list_options

    wanted = {
        "compile_threads": 1,  # A pool of compiler processes takes longer to start than these kernels to build.
        "cpp.dynamic_threads": True,
        # Naming the width puts it into the key of the disk cache. Else a CPU of another width may get wrong code.
        "cpp.simdlen": {"AVX512": 512, "AVX2": 256}.get(torch.backends.cpu.get_cpu_capability()),
        "cpp.vec_exp_u20": True,  # The inline exponential, which torch's own attention uses too.
        "size_asserts": False,  # The guards have checked them.
        "realize_reads_threshold": 32,  # Computing a value twice is cheaper here than storing it.
        "realize_acc_reads_threshold": 32,
        "realize_opcount_threshold": 128,
        "split_reductions": False,  # The kernels sum in two stages anyway, and each further one is a launch.
        "aggressive_fusion": True,  # Small sums then share a launch even if they read different tensors.
        "eager_numerics.division_rounding": True,  # Triton's default division would move values across ties.
    }
    return {name: value for name, value in wanted.items() if name in list_options()}
