"""Runs a tracer so that it disturbs no other thread, and so that an interrupt cannot leave torch patched.

To trace, torch.fx patches ``nn.Module`` for the whole process. Here that happens in a thread of its own, which no
signal can stop halfway, one tracer at a time, and the patches let the calls of all other threads through.
"""

import _thread
import contextvars
import threading
from collections.abc import Callable, Mapping, Sequence

from torch import fx, nn

from fxquant.utils.cuda import Placement

_ONE_AT_A_TIME = threading.Lock()


def isolated(tracer: fx.Tracer, trace: Callable[[], fx.Graph], cancel: Callable[[], None] = lambda: None) -> fx.Graph:
    """Return ``trace()``, which uses ``tracer``. After an interrupt, ``cancel`` is called to make it end soon."""
    placement = Placement()
    outcome: list[fx.Graph | BaseException] = []
    running, context = threading.Lock(), contextvars.copy_context()

    def work() -> None:
        try:
            with _ONE_AT_A_TIME, placement.adopted():
                _ignore_other_threads(tracer)
                graph = context.run(trace)
            outcome.append(graph)
        except BaseException as error:
            outcome.append(error)
        finally:
            running.release()

    running.acquire()
    try:
        # An interrupt can break the handshake in threading.Thread.start.
        _thread.start_new_thread(work, ())
        # A signal that reaches the other thread would not end one long wait.
        while not running.acquire(timeout=0.02):
            pass
    except BaseException:
        cancel()
        if not outcome:
            running.acquire(timeout=5)
        raise
    if isinstance(outcome[0], fx.Graph):
        return outcome[0]
    raise outcome.pop()  # type: ignore[misc]


def _ignore_other_threads(tracer: fx.Tracer) -> None:
    own, get_ident = threading.get_ident(), threading.get_ident
    call_module, read = (getattr(type(tracer), name) for name in ("call_module", "getattr"))

    def call_here(
        module: nn.Module, forward: Callable[..., object], args: Sequence[object], kwargs: Mapping[str, object]
    ) -> object:
        return call_module(tracer, module, forward, args, kwargs) if get_ident() == own else forward(*args, **kwargs)

    def read_here(name: str, value: object, cache: object) -> object:
        return read(tracer, name, value, cache) if get_ident() == own else value

    # These stay in place, since another thread may be inside a patch just as it is removed.
    vars(tracer).update(call_module=call_here, getattr=read_here)
