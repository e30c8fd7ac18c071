"""Keeps the quantizers of a region, so that they find their tensors again when it is planned anew."""

from collections import Counter
from collections.abc import Collection, Hashable

from torch import fx, nn

from fxquant.graph.attach import attach
from fxquant.graph.origin import origin_of
from fxquant.graph.region import Region
from fxquant.nn import QuantizedLayer
from fxquant.utils.modules import device_of

_Key = tuple[nn.Module | None, Hashable]  # The user's module that a node calls, if it matters which, and all else.


class QuantizerCache:
    """The modules that were inserted into a region, by the node that each serves and the settings it was made with."""

    def __init__(self) -> None:
        self._placed: dict[_Key, tuple[nn.Module, str]] = {}  # The parent of each, and its name there.
        self._spare: dict[_Key, nn.Module] = {}
        self._counts: Counter[_Key] = Counter()
        self._absent: set[nn.Module] = set()

    def attach(self, region: Region, node: fx.Node, name: str, made: nn.Module, *settings: Hashable) -> str:
        """Add to the region the module that served ``node`` before, or else ``made``, and return its path."""
        key = self._key(region, node, type(made).__name__, *settings)
        path = attach(region.module, name, self._spare.pop(key, made).to(device_of(region.module)))
        parent, _, name = path.rpartition(".")
        self._placed[key] = region.module.get_submodule(parent), name
        return path

    def restore(self, region: Region, node: fx.Node, layer: nn.Module, name: str, *settings: Hashable) -> None:
        """Give the layer that ``node`` calls the child that it had before, if any, in place of a new one."""
        key = self._key(region, node, name, *settings)
        if key in self._spare:
            layer.add_module(name, self._spare.pop(key).to(device_of(layer)).train(layer.training))
        self._placed[key] = layer, name

    def release(self, present: Collection[nn.Module]) -> None:
        """Take all inserted modules out of the model. Forget those whose layer is not ``present`` twice in a row."""
        for key, (parent, name) in self._placed.items():
            if (module := parent._modules.pop(name, None)) is not None:
                self._spare[key] = module
        absent = {layer for layer, _ in self._spare if layer is not None and layer not in present}
        self._spare = {key: each for key, each in self._spare.items() if key[0] not in absent & self._absent}
        self._placed, self._counts, self._absent = {}, Counter(), absent - self._absent

    def _key(self, region: Region, node: fx.Node, *settings: Hashable) -> _Key:
        module, origin = region.called(node), origin_of(node)
        place: Hashable = origin.key if origin else node.name
        if isinstance(module, QuantizedLayer):
            place = module.bn is not None or module.merged, module.fused_activation
        elif module is not None and next(module.parameters(), None) is None:  # Another like it would do the same.
            module, place = None, (place, type(module).__name__)
        elif module is not None:
            place = ""
        self._counts[key := (module, (place, *settings))] += 1
        return module, (key[1], self._counts[key])
