"""The seam between a prepared model and ``deploy/torch_onnx/``, which takes over when the user's own code exports it.

Nothing below ``deploy/`` imports it: it is loaded here, by name.
"""

import functools
import importlib
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import nn

from fxquant.errors import ExportError


class _Thread(threading.local):
    is_handled = False


_thread = _Thread()


@contextmanager
def handling_export() -> Iterator[None]:
    """Tell the prepared models that this thread calls that their quantizers are taken care of."""
    earlier, _thread.is_handled = _thread.is_handled, True
    try:
        yield
    finally:
        _thread.is_handled = earlier


def _is_exporting() -> bool:
    return torch.compiler.is_exporting()


# Earlier releases of Dynamo answer that question with True under torch.compile too, unless they really ask it. This is
# what torch.compiler.assume_constant_result does, less the seconds that it takes to import Dynamo.
vars(_is_exporting)["_dynamo_marked_constant"] = True


def is_newly_exported() -> bool:
    """Return whether one of torch's exporters is calling, and nothing takes care of the quantizers yet."""
    if torch.compiler.is_dynamo_compiling():
        if _is_exporting():  # torch.onnx.export tries that after any error, and must not get a float graph from it.
            raise ExportError("A prepared model leaves Q/DQ nodes only in an export with strict=False.")
        return False
    is_exporting = torch.compiler.is_exporting() or (torch.jit.is_tracing() and torch.onnx.is_in_onnx_export())
    return is_exporting and not _thread.is_handled


def call_exported[Result](
    module: nn.Module, function: Callable[..., Result], /, *args: object, **kwargs: object
) -> Result:
    """Return the result of a method of ``module``, whose quantizers leave Q/DQ nodes meanwhile."""
    calls = importlib.import_module("fxquant.deploy.torch_onnx.calls")
    return calls.exported_call(module, functools.partial(function, *args, **kwargs))
