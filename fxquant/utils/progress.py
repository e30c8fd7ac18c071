"""Progress: a bar on a terminal, and a plain line now and then in a log."""

import contextlib
import sys
import time
from collections.abc import Iterable, Iterator, Sized

from rich.console import Console
from rich.progress import track

_SECONDS_BETWEEN_LINES = 10


def with_progress[T](items: Iterable[T], description: str, show: bool = True, total: int | None = None) -> Iterator[T]:
    """Yield ``items``, and show how many are done."""
    with contextlib.suppress(TypeError):  # A DataLoader over a stream has __len__, but no length.
        total = len(items) if isinstance(items, Sized) else total
    console = Console(stderr=True)
    if not show:
        yield from items
    elif console.is_terminal or console.is_jupyter:
        yield from track(items, description, total=total, console=console, transient=True)
    else:
        shown = time.monotonic()
        for done, item in enumerate(items, 1):
            yield item
            if done == total or time.monotonic() - shown > _SECONDS_BETWEEN_LINES:
                print(f"{description}: {done}{f'/{total}' if total else ''}", file=sys.stderr, flush=True)
                shown = time.monotonic()
