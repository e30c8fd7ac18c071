"""Installs finished graphs in a model, and finds them there again."""

import types
from collections import Counter
from collections.abc import Callable, Iterator

from torch import fx, nn

from fxquant.graph.ops import is_primitive, module_op
from fxquant.graph.origin import origins_in
from fxquant.graph.program import graph_module
from fxquant.graph.region import Region
from fxquant.graph.sync.live_region import Link, LiveRegion
from fxquant.graph.sync.mixins import Part, TracedForward, TracedModule, TracedSequential
from fxquant.graph.tracing.graph_modules import GRAPH_STATE
from fxquant.kinds import LAYERS
from fxquant.nn.layer import QuantizedLayer
from fxquant.utils.modules import extend, user_class


def install_regions(
    regions: list[Region], exposed: set[nn.Module], plan_again: Callable[[Region], Callable[[LiveRegion], None]]
) -> None:
    """Make each region's module run its graph. ``plan_again(region)`` returns the function that will update it."""
    users = Counter(layer for region in regions for layer in _layers(region))
    for region in regions:
        root, live = region.module, LiveRegion(region, plan_again(region))
        mixin: type[TracedForward] = TracedForward
        if root not in exposed:
            mixin = TracedSequential if isinstance(root, nn.Sequential) else TracedModule
            blank = vars(graph_module(fx.Graph()))
            vars(root).update({name: blank[name] for name in GRAPH_STATE - {"_graph", "_code"}})
        live.shared = any(users[layer] > 1 for layer in _layers(region))
        vars(extend(root, mixin, _methods(region, "")))["_live"] = live
    for region in regions:
        install(vars(region.module)["_live"], region, exposed)


def _layers(region: Region) -> set[nn.Module]:
    return {layer for node in region.nodes_of(*LAYERS) if (layer := region.called(node)) is not None}


def install(live: LiveRegion, region: Region, exposed: set[nn.Module]) -> None:
    """Give ``live`` its finished graph, and link the modules inside to it."""
    for module in vars(live).get("modules", {}).values():
        if (link := vars(module).get("_link")) is not None and link.live is live:
            vars(module)["_link"] = Link(live, "<gone>", link.exposed)
    live.install(region)
    vars(live.root).pop("_graph", None)
    with_functions = {origin.module for origin, _ in origins_in(region.graph) if origin.place}
    for label, module in live.modules.items():
        link = vars(module).get("_link")
        is_layer, in_graph = isinstance(module, QuantizedLayer), module in region.reads.called
        if (module in live.opaque and not is_layer) or (link is not None and link.live is not live):
            continue
        has_code = not is_primitive(module) and user_class(module).forward is not nn.Module.forward
        became_functions = label in with_functions and module_op(module)  # As a patch embedding does.
        if in_graph and (is_layer or has_code or became_functions):
            if not is_layer and not isinstance(module, Part):
                extend(module, Part, _methods(region, label))
            vars(module)["_link"] = Link(live, label, module in exposed)
        elif link is not None:
            del vars(module)["_link"]


def _methods(region: Region, label: str) -> tuple[str, ...]:
    """Return the methods besides ``forward`` whose code is in the graph."""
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
        if not (live.changed or live.hooked()):
            yield Region(path, live.root, live.program.graph)
