"""Runs a tracer so that neither other threads nor an interrupt can notice.

To trace, torch.fx patches ``nn.Module`` for the whole process. Here that happens in a thread of its own, which no
signal can stop halfway, one tracer at a time, and the patches let the calls of all other threads through.
"""

import _thread
import contextvars
import threading
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, TypeVar

import torch
from torch import fx

_T = TypeVar("_T")
_ONE_AT_A_TIME = threading.Lock()


def isolated(tracer: fx.Tracer, trace: Callable[[], _T], cancel: Callable[[], None] = lambda: None) -> _T:
    """Return ``trace()``, which uses ``tracer``. After an interrupt, ``cancel`` is to make it end soon."""
    device, gpu = torch.get_default_device(), torch.cuda.current_device() if torch.cuda.is_initialized() else None
    outcome: dict[str, Any] = {}
    running, context = threading.Lock(), contextvars.copy_context()

    def work() -> None:
        try:
            with _ONE_AT_A_TIME, nullcontext() if device.type == "cpu" else device:
                if gpu is not None:
                    torch.cuda.set_device(gpu)
                outcome["result"] = context.run(_only_in_this_thread, tracer, trace)
        except BaseException as error:
            outcome["error"] = error
        finally:
            outcome["done"] = True
            running.release()

    running.acquire()
    try:
        # An interrupt can break the handshake in threading.Thread.start.
        _thread.start_new_thread(work, ())
        # A signal that reaches the other thread does not end this wait, and Python 3.11 stalls a thread that has a
        # trace function until the main one has handled it.
        while not running.acquire(timeout=0.02):
            pass
    except BaseException:
        cancel()
        if "done" not in outcome:
            running.acquire(timeout=5)
        raise
    if "error" in outcome:
        raise outcome.pop("error")
    return outcome["result"]


def _only_in_this_thread(tracer: fx.Tracer, trace: Callable[[], _T]) -> _T:
    own, get_ident = threading.get_ident(), threading.get_ident
    call_module, read = (getattr(type(tracer), name) for name in ("call_module", "getattr"))

    def call_here(module: Any, forward: Any, args: Any, kwargs: Any) -> Any:
        return call_module(tracer, module, forward, args, kwargs) if get_ident() == own else forward(*args, **kwargs)

    def read_here(name: str, value: Any, cache: Any) -> Any:
        return read(tracer, name, value, cache) if get_ident() == own else value

    # These stay in place, since another thread may be inside a patch just as it is removed.
    vars(tracer).update(call_module=call_here, getattr=read_here)
    return trace()
