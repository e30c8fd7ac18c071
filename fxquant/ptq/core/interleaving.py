"""Runs many forward passes side by side, and stops them all at each layer in turn.

A method that fits one layer after another needs each layer's inputs on all the data, with the earlier layers already
fitted. Each pass therefore runs in a thread that sleeps in ``pause``. Every layer is then computed once for each
example, whatever the model's code looks like. Only one thread runs at a time.

Passes that share state, or wait for each other's lock, cannot overlap. They run from the start for each layer instead,
one after another, which gives the same result more slowly.
"""

import contextlib
import ctypes
import functools
import platform
import threading
import time
from collections.abc import Callable, Generator, Hashable, Sequence

import torch

from fxquant.utils.cuda import Placement

Pass = Callable[[], object]
Pauses = Generator[tuple[Hashable, dict[int, object]], None, None]
_IDLE_SECONDS = 1.0  # A pass that has used no processor time for so long is blocked.
_restarted = threading.local()  # Its ``pauses`` is a list while this thread runs a pass up to its first pause.


class _Cancelled(BaseException):
    """Ends a pass from within ``pause``."""


class _BlockedError(Exception):
    """A pass waits for something that a paused one holds."""


def run_to_pauses(passes: Sequence[Pass], interleave: bool) -> Pauses:
    """Yield each key at which passes have paused, with the value that each has left, by the index of the pass.

    No pass may pause at a key again once it has been yielded.
    """
    if interleave:
        with contextlib.suppress(_BlockedError):
            yield from interleaved(passes)
            return
    while pauses := {index: found for index, each in enumerate(passes) for found in _first_pause(each)}:
        key = next(iter(pauses.values()))[0]
        values = {index: value for index, (own, value) in pauses.items() if own == key}
        del pauses
        yield key, values
        values.clear()


def pause(key: Hashable, value: object) -> None:
    """Stop the calling pass until the caller of ``run_to_pauses`` has dealt with ``key``."""
    if getattr(_restarted, "pauses", None) is not None:
        _restarted.pauses.append((key, value))
        raise _Cancelled
    thread = threading.current_thread()
    assert isinstance(thread, _PassThread)
    thread.key, thread.value = key, value
    thread.stopped.release()
    thread.wait_for_turn()
    thread.value = None


def _first_pause(one_pass: Pass) -> list[tuple[Hashable, object]]:
    """Run a pass up to its first pause, and return that pause's key and value, if there is one."""
    pauses = _restarted.pauses = list[tuple[Hashable, object]]()
    try:
        with contextlib.suppress(_Cancelled), torch.no_grad():
            one_pass()
    finally:
        _restarted.pauses = None
    return pauses[:1]


def interleaved(passes: Sequence[Pass]) -> Pauses:
    """Do what ``run_to_pauses`` does, with a thread for each pass. Raise if the threads block each other."""
    threads, running = [_PassThread(each) for each in passes], None
    try:
        _return_free_memory()
        for running in threads:
            running.start()
            running.advance()
        while waiting := [each for each in threads if not each.finished]:
            key = waiting[0].key
            here = {index: each for index, each in enumerate(threads) if not each.finished and each.key == key}
            values = {index: each.value for index, each in here.items()}
            yield key, values
            values.clear()
            for running in here.values():
                running.advance()
            _return_free_memory()
    finally:
        for each in threads:
            each.cancelled = True
            each.turn.release()
            if each.ident is not None and each is not running:
                each.join()
        if running is not None and running.ident is not None:
            running.join()  # Last, since it may be waiting for a lock that another has only now let go.


class _PassThread(threading.Thread):
    def __init__(self, one_pass: Pass) -> None:
        super().__init__(daemon=True)
        self.one_pass, self.placement = one_pass, Placement()
        self.turn, self.stopped = threading.Semaphore(0), threading.Semaphore(0)
        self.key: Hashable = None
        self.value: object = None
        self.error: BaseException | None = None
        self.finished = self.cancelled = False

    def run(self) -> None:
        try:
            self.wait_for_turn()
            with self.placement.adopted(), torch.no_grad():
                self.one_pass()
        except _Cancelled:
            pass
        except BaseException as error:
            self.error = error
        self.finished, self.value = True, None
        self.stopped.release()

    def wait_for_turn(self) -> None:
        self.turn.acquire()
        if self.cancelled:
            raise _Cancelled

    def advance(self) -> None:
        """Let the pass run until it pauses or ends, and raise what it has raised."""
        self.turn.release()
        used = None
        while not self.stopped.acquire(timeout=_IDLE_SECONDS):
            earlier, used = used, self.processor_time()
            if earlier is not None and used - earlier < 1e-3:
                raise _BlockedError
        if self.error is not None:
            raise self.error

    def processor_time(self) -> float:
        try:
            return time.clock_gettime(time.pthread_getcpuclockid(self.ident or 0))
        except (AttributeError, OSError):  # Only some systems have a clock for each thread.
            return time.process_time()


def _return_free_memory() -> None:
    """Have glibc give up the memory that each thread has freed and still keeps, which adds up to gigabytes here."""
    if (glibc := _glibc()) is not None:
        glibc.malloc_trim(0)


@functools.cache  # Without glibc, libc_ver reads the whole interpreter.
def _glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
