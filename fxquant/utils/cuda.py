"""The settings of CUDA that fitting and measuring must carry into a thread, switch off, or work around."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only


class Placement:
    """Where the thread that makes this puts its work. A new thread would start on GPU 0, in the default streams."""

    def __init__(self) -> None:
        in_use = torch.cuda.is_initialized()
        self._default_device, self._gpu = torch.get_default_device(), torch.cuda.current_device() if in_use else None
        streams = {gpu: torch.cuda.current_stream(gpu) for gpu in range(torch.cuda.device_count() if in_use else 0)}
        self._streams = [stream for gpu, stream in streams.items() if stream != torch.cuda.default_stream(gpu)]

    @contextmanager
    def adopted(self) -> Iterator[None]:
        """Make a new thread work in the same place. It keeps the GPU and the streams until it ends."""
        for stream in self._streams:
            torch.cuda.set_stream(stream)
        if self._gpu is not None:
            torch.cuda.set_device(self._gpu)
        with nullcontext() if self._default_device.type == "cpu" else self._default_device:
            yield


def on_the_cpu[**Arguments, Result](function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Decorate a function that works on CPU copies, so that it does even if the default device is another."""

    @functools.wraps(function)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        with nullcontext() if torch.get_default_device().type == "cpu" else torch.device("cpu"):
            return function(*args, **kwargs)

    return call


@contextmanager
def without_tf32() -> Iterator[None]:
    """Keep all bits of float32 operands. TF32, which is cuDNN's default, alone moves an output by about 60 dB.

    torch has an older and a newer switch, and raises on reading the older while they disagree. So both are set.
    """
    backends: Any = torch.backends
    cudnn, matmul = backends.cudnn, backends.cuda.matmul
    with ExitStack() as undo:
        if torch.cuda.is_initialized():
            for each in (cudnn.conv, cudnn.rnn, matmul, backends.mkldnn.matmul):
                undo.callback(setattr, each, "fp32_precision", each.fp32_precision)
            undo.callback(setattr, cudnn, "allow_tf32", cudnn.conv.fp32_precision == "tf32")
            with suppress(RuntimeError):  # The user has set only the newer one.
                undo.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
            cudnn.allow_tf32 = False
            torch.set_float32_matmul_precision("highest")
            cudnn.conv.fp32_precision = cudnn.rnn.fp32_precision = "ieee"
        yield


def deterministic_gradients() -> AbstractContextManager[object]:
    """Let a backward pass through the user's model run under ``torch.use_deterministic_algorithms(True)``.

    On CUDA, torch then refuses the gradients of adaptive pooling, reflection padding, bicubic resizing and others,
    though the model itself runs. Those are computed on the CPU, so the result is still reproducible.
    """
    needed = torch.are_deterministic_algorithms_enabled() and torch.cuda.is_initialized()
    return _CpuFallback() if needed else nullcontext()


class _CpuFallback(TorchDispatchMode):
    def __torch_dispatch__(
        self, function: Any, types: object, args: Sequence[object] = (), kwargs: Mapping[str, object] | None = None
    ) -> object:
        try:
            return function(*args, **kwargs or {})
        except RuntimeError as error:
            if "does not have a deterministic implementation" not in str(error) or function._schema.is_mutable:
                raise
        device = next(each.device for each in tree_leaves(args) if isinstance(each, Tensor))
        args, kwargs = tree_map_only(Tensor, Tensor.cpu, (args, kwargs))
        return tree_map_only(Tensor, lambda each: each.to(device), function(*args, **kwargs or {}))
