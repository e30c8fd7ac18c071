"""What is mixed into the user's modules so that they run a region's graph, or their part of it."""

import functools
import types
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import fx, nn

from fxquant.graph.live import Link, LiveRegion, is_called_apart
from fxquant.graph.ops import module_op
from fxquant.graph.primitives import is_primitive
from fxquant.graph.program import Program, copy_graph, graph_module, lowered
from fxquant.graph.region import Region
from fxquant.graph.sources import GRAPH_STATE
from fxquant.graph.variants import origins_in
from fxquant.kinds import LAYERS
from fxquant.nn.layer import QuantizedLayer
from fxquant.utils.modules import extend, is_inserted, user_class


class Part(nn.Module):
    """Mixed into a module whose code is inside a region's graph. Called by itself, it runs that part of the graph."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return Part.run_method(self, "forward", *args, **kwargs)

    def run_method(self, method: str, /, *args: Any, **kwargs: Any) -> Any:
        link = self.__dict__.get("_link")
        if link is None or not link.serves(self):
            return getattr(super(), method)(*args, **kwargs)
        return link.call(self, method, args, kwargs)


class TracedForward(Part):
    """Mixed into the module whose forward a region's graph stands for."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        live = self.__dict__.get("_live")
        if live is None or is_called_apart(self):
            return Part.forward(self, *args, **kwargs)
        return live.run(self, args, kwargs)

    def named_parameters(self, *args: Any, **kwargs: Any) -> Any:
        _refresh(self)  # An optimizer must get the scales of a new head.
        return super().named_parameters(*args, **kwargs)

    def named_modules(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, nn.Module]]:
        """A folded BN comes straight after its layer: the saved state of an optimizer counts on that order."""
        found = list(super().named_modules(*args, **kwargs))
        position = {module: index for index, (_, module) in enumerate(found)}
        if len(position) == len(found):
            layers = (each for each in position if isinstance(each, QuantizedLayer) and each.bn in position)
            moved = {layer.bn: position[layer] + 0.5 for layer in layers}
            found.sort(key=lambda item: moved.get(item[1]) or position[item[1]])
        return iter(found)

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        _refresh(self)
        return super().state_dict(*args, **kwargs)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        _refresh(self)
        rename_norm_keys(self, state_dict, prefix)
        super()._load_from_state_dict(state_dict, prefix, *args)


def rename_norm_keys(module: nn.Module, state_dict: dict[str, Any], prefix: str) -> None:
    """Move the BNs that are folded in the graph of ``module`` to their own paths. Format 1 has them in their layers."""
    live = vars(module).get("_live")
    for layer, norm in live.norms.items() if live else ():
        for name in ("weight", "bias", "running_mean", "running_var", "num_batches_tracked"):
            if (key := f"{prefix}{layer}.bn.{name}") in state_dict:
                state_dict[f"{prefix}{norm}.{name}"] = state_dict.pop(key)


def _refresh(module: nn.Module) -> None:
    if (live := vars(module).get("_live")) is not None and live.root is module and not torch.compiler.is_compiling():
        live.refresh()


class TracedModule(TracedForward, fx.GraphModule):
    """Mixed into a model that is traced as a whole, which makes it a GraphModule too.

    ``graph`` and ``code`` show every step. The forward pass runs some of them together.
    """

    __deepcopy__ = __copy__ = None  # type: ignore[assignment]
    _replicate_for_data_parallel = nn.Module._replicate_for_data_parallel

    def __new__(cls, *args: Any, **kwargs: Any) -> "TracedModule":
        return object.__new__(cls)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in user_class(self).__getstate__(self).items() if name != "_graph"}

    @staticmethod
    def can_hold(model: nn.Module) -> bool:
        """False if the model uses a name that GraphModule needs for itself."""
        return not any(hasattr(model, name) for name in ("graph", "code", "meta"))

    @functools.cached_property
    def _graph(self) -> fx.Graph:  # type: ignore[override]
        graph = copy_graph(vars(self)["_live"].program.graph)  # Copies of the model share their program.
        graph.owning_module = self
        return graph

    @property
    def _code(self) -> str:
        return self.graph.python_code("self").src

    def recompile(self) -> Any:
        live: LiveRegion = vars(self)["_live"]
        if str(self.graph) != str(live.program.graph):
            live.fixed = "the model's graph has been edited"
            live.program = Program(graph := copy_graph(self.graph), lowered(Region("", self, graph)))
            live.watch(live.guards.reads)
        return self.graph.python_code("self")


class TracedSequential(TracedModule):
    """Keeps the quantizers of a Sequential model, which are its children too, out of its items."""

    def __len__(self) -> int:
        return len(list(TracedSequential.__iter__(self)))

    def __iter__(self) -> Iterator[nn.Module]:
        return (each for each in self._modules.values() if each is not None and not is_inserted(each))

    def __getitem__(self, index: int | slice) -> nn.Module:
        if isinstance(index, slice):
            own = [(name, each) for name, each in self._modules.items() if not is_inserted(each)]
            return nn.Sequential(OrderedDict(own[index]))  # type: ignore[arg-type]
        return list(self)[index]

    def __setitem__(self, index: int, module: nn.Module) -> None:
        with _without_inserted(self):
            super().__setitem__(index, module)  # type: ignore[misc]

    def __delitem__(self, index: int | slice) -> None:
        with _without_inserted(self):
            super().__delitem__(index)  # type: ignore[misc]

    def insert(self, index: int, module: nn.Module) -> nn.Module:
        with _without_inserted(self):
            return super().insert(index, module)  # type: ignore[misc]


@contextmanager
def _without_inserted(module: nn.Module) -> Iterator[None]:
    inserted = {name: module._modules.pop(name) for name, each in list(module._modules.items()) if is_inserted(each)}
    try:
        yield
    finally:
        module._modules.update(inserted)


def go_live(regions: list[Region], exposed: set[nn.Module], plan_again: Callable[[Region], Any]) -> None:
    """Make each region's module run its graph. ``plan_again(region)`` gives what will keep that up to date."""
    users: dict[nn.Module, list[LiveRegion]] = defaultdict(list)
    for region in regions:
        root, live = region.module, LiveRegion(region, plan_again(region))
        mixin: type[TracedForward] = TracedForward
        if root not in exposed:
            mixin = TracedSequential if isinstance(root, nn.Sequential) else TracedModule
            blank = vars(graph_module(fx.Graph()))
            vars(root).update({name: blank[name] for name in GRAPH_STATE - {"_graph", "_code"}})
        vars(extend(root, mixin, _methods(region, "")))["_live"] = live
    for region in regions:
        live = vars(region.module)["_live"]
        install(live, region, exposed)
        for node in region.nodes_of(*LAYERS):
            if (layer := region.called(node)) is not None and live not in users[layer]:
                users[layer].append(live)
    for lives in users.values():
        for live in lives:
            live.shared |= len(lives) > 1


def install(live: LiveRegion, region: Region, exposed: set[nn.Module]) -> None:
    """Give ``live`` its finished graph, and link the modules inside to it."""
    for module in vars(live).get("modules", {}).values():
        if (link := vars(module).get("_link")) is not None and link.live is live:
            vars(module)["_link"] = Link(live, "<gone>", link.exposed)
    live.install(region)
    vars(live.root).pop("_graph", None)
    patches = {origin.module for origin, _ in origins_in(region.graph) if origin.place}
    for label, module in live.modules.items():
        link = vars(module).get("_link")
        if module in live.opaque and not isinstance(module, QuantizedLayer):
            continue
        if link is not None and link.live is not live:
            continue
        has_code = not is_primitive(module) and user_class(module).forward is not nn.Module.forward
        in_graph = module in region.reads.called
        if isinstance(module, QuantizedLayer) and in_graph:
            vars(module)["_link"] = Link(live, label, module in exposed)
        elif in_graph and (has_code or (label in patches and module_op(module))):
            if not isinstance(module, Part):
                extend(module, Part, _methods(region, label))
            vars(module)["_link"] = Link(live, label, module in exposed)
        elif link is not None:
            del vars(module)["_link"]


def _methods(region: Region, label: str) -> tuple[str, ...]:
    """The methods besides ``forward`` whose code is in the graph."""
    calls = {call for origin, _ in origins_in(region.graph) for call in origin.calls if call.module == label}
    cls = user_class(region.module.get_submodule(label))
    names = {call.method for call in calls} - {"forward"}
    return tuple(sorted(name for name in names if isinstance(getattr(cls, name, None), types.FunctionType)))


def live_regions(model: nn.Module) -> Iterator[tuple[str, LiveRegion]]:
    """Yield the regions of a prepared model with their paths, each brought up to date."""
    for path, module in list(model.named_modules()):
        if (live := vars(module).get("_live")) is not None:
            live.refresh()
            yield path, live


def regions_of(model: nn.Module) -> Iterator[Region]:
    """Yield the graphs that a prepared model runs as they are."""
    for path, live in live_regions(model):
        if not (live.changed or live.watched()):
            yield Region(path, live.root, live.program.graph)
