"""Runs many forward passes side by side, stopping them all at each layer in turn.

A method that fits one layer after another needs, at each layer, its inputs on all the data, with the earlier
layers already fitted. Each pass runs in a thread that sleeps in ``pause``, so every layer is computed once per
example whatever the model's code looks like. Only one thread runs at a time.

Passes that share state, or wait for each other's lock, cannot overlap. They run from the start for each layer instead,
one after another, which gives the same result more slowly.
"""

import contextlib
import ctypes
import functools
import platform
import threading
import time
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import torch


class _Cancelled(BaseException):
    pass


class _BlockedError(Exception):
    """A pass waits for something that a paused one holds."""


class _Replay(threading.local):
    stops: list[tuple[Hashable, Any]] | None = None  # Set while this thread runs a pass only up to its first pause.


_replay = _Replay()
_IDLE_SECONDS = 1.0  # A pass that has used no processor time for so long is blocked.


class _Pass(threading.Thread):
    def __init__(self, job: Callable[[], Any]) -> None:
        super().__init__(daemon=True)
        self.job = job
        self.go, self.stopped = threading.Semaphore(0), threading.Semaphore(0)
        self.key: Hashable = None
        self.payload: Any = None
        self.error: BaseException | None = None
        self.finished = self.cancelled = False

    def run(self) -> None:
        try:
            self.wait()
            with torch.no_grad():
                self.job()
        except _Cancelled:
            pass
        except BaseException as error:
            self.error = error
        self.finished, self.payload = True, None
        self.stopped.release()

    def wait(self) -> None:
        self.go.acquire()
        if self.cancelled:
            raise _Cancelled

    def advance(self) -> None:
        self.go.release()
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


def pause(key: Hashable, payload: Any) -> None:
    """Stop the calling pass until the caller of ``lockstep`` has dealt with ``key``."""
    if _replay.stops is not None:
        _replay.stops.append((key, payload))
        raise _Cancelled
    current = threading.current_thread()
    assert isinstance(current, _Pass)
    current.key, current.payload = key, payload
    current.stopped.release()
    current.wait()
    current.payload = None


def lockstep(jobs: Sequence[Callable[[], Any]], interleave: bool = True) -> Iterator[tuple[Any, dict[int, Any]]]:
    """Yield each key at which passes have paused, with their payloads by the number of the job.

    The jobs must not pause at a key again once it has been yielded.
    """
    if interleave:
        with contextlib.suppress(_BlockedError):
            yield from interleaved(jobs)
            return
    while stops := {number: stop for number, job in enumerate(jobs) for stop in _first_stop(job)}:
        key = next(iter(stops.values()))[0]
        payloads = {number: payload for number, (own, payload) in stops.items() if own == key}
        del stops
        yield key, payloads
        payloads.clear()


def _first_stop(job: Callable[[], Any]) -> list[tuple[Hashable, Any]]:
    """Run ``job`` up to its first pause, and return that pause's key and payload, if there is one."""
    stops = _replay.stops = list[tuple[Hashable, Any]]()
    try:
        with contextlib.suppress(_Cancelled), torch.no_grad():
            job()
    finally:
        _replay.stops = None
    return stops[:1]


def interleaved(jobs: Sequence[Callable[[], Any]]) -> Iterator[tuple[Any, dict[int, Any]]]:
    """Do what ``lockstep`` does, with a thread for each job. It raises if the threads block each other."""
    passes, running = [_Pass(job) for job in jobs], None
    try:
        _return_free_memory()
        for running in passes:
            running.start()
            running.advance()
        while waiting := [each for each in passes if not each.finished]:
            key = waiting[0].key
            here = {number: each for number, each in enumerate(passes) if not each.finished and each.key == key}
            payloads = {number: each.payload for number, each in here.items()}
            yield key, payloads
            payloads.clear()
            for running in here.values():
                running.advance()
            _return_free_memory()
    finally:
        for each in passes:
            each.cancelled = True
            each.go.release()
            if each.ident is not None and each is not running:
                each.join()
        if running is not None and running.ident is not None:
            running.join()  # Last, since it may be waiting for a lock that another has only now let go.


def _return_free_memory() -> None:
    """glibc keeps what a thread has freed for that thread alone, which adds up to gigabytes here."""
    if (glibc := _glibc()) is not None:
        glibc.malloc_trim(0)


@functools.cache
def _glibc() -> ctypes.CDLL | None:
    """Cached, since elsewhere ``libc_ver`` reads the whole interpreter."""
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def in_pairs(payloads: dict[int, Any]) -> list[tuple[Any, Any]]:
    """The payloads of jobs 0 and 1, 2 and 3 and so on, where both have paused."""
    return [(payloads[n], payloads[n + 1]) for n in payloads if n % 2 == 0 and n + 1 in payloads]


def most_pairs() -> int:
    """How many pairs of passes to run at most. Each thread that calls torch keeps a pool of OpenMP threads."""
    return max(8, 1024 // torch.get_num_threads())
