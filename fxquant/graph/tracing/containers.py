"""Notices and undoes what a forward does to the lists, dicts and sets that it can reach."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor

_Container = list[object] | dict[Any, object] | set[object]


class ContainerSnapshot:
    """The contents, at one moment, of the containers among ``values`` and of those nested in them."""

    def __init__(self, values: Iterable[object]) -> None:
        self.saved: list[tuple[_Container, Any]] = []  # Each container, with a copy of its contents.
        self._collect(tuple(values), depth=4)

    def _collect(self, value: object, depth: int) -> None:
        if isinstance(value, list | dict | set):
            self.saved.append((value, dict(value) if isinstance(value, dict) else list(value)))
        if depth and isinstance(value, list | tuple | dict):
            for item in _items(value):
                if not isinstance(item, int | float | str | Tensor):
                    self._collect(item, depth - 1)

    def changed(self) -> bool:
        """Return whether any container holds other objects now."""
        return any(_differ(now, then) for now, then in self.saved)

    def restore(self) -> None:
        """Give each container its old contents."""
        for now, then in self.saved:
            if _differ(now, then):
                now.clear()
                (now.extend if isinstance(now, list) else now.update)(then)


def _items(container: Iterable[object]) -> Iterable[object]:
    return container.values() if isinstance(container, dict) else container


def _differ(first: Iterable[object], second: Iterable[object]) -> bool:
    return list(map(id, _items(first))) != list(map(id, _items(second)))
