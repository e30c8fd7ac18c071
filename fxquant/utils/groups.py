"""Union-find."""

from collections.abc import Hashable


class Groups[T: Hashable]:
    """Disjoint sets. An item that was never joined is a group of its own."""

    def __init__(self) -> None:
        self._parent: dict[T, T] = {}

    def find(self, item: T) -> T:
        """Return the item that stands for the group of ``item``."""
        trail = []
        while item in self._parent:
            trail.append(item)
            item = self._parent[item]
        self._parent.update(dict.fromkeys(trail, item))
        return item

    def join(self, item: T, leader: T) -> None:
        """Move the group of ``item`` into that of ``leader``."""
        item, leader = self.find(item), self.find(leader)
        if item != leader:
            self._parent[item] = leader
