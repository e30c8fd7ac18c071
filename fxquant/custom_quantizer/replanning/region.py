"""Plans a region again after the user has changed the prepared model: an attribute, say, or the head.

The result is what preparing the changed float model would give, with the quantizers that the region had wherever they
still fit. A change that cannot be traced, or that wraps a quantized layer in other code as an adapter does, is not
planned. The region then runs variants of its graph, and new layers stay in float.
"""

import functools
from collections.abc import Collection
from dataclasses import dataclass, replace

from torch import nn

from fxquant.custom_quantizer.inserter import QuantizerCache
from fxquant.custom_quantizer.pipeline import Placement, quantize_capture
from fxquant.custom_quantizer.plan import Fallback, OpPlan, Plan, TensorPlan, Untraced
from fxquant.custom_quantizer.planning.products import is_layer
from fxquant.custom_quantizer.rules import Rules, is_under
from fxquant.custom_quantizer.stored_weights import adopt_stored
from fxquant.custom_quantizer.uncalibrated import mark_uncalibrated
from fxquant.fake_quantize import FakeQuantize
from fxquant.graph.configured_capture import listed_leaves
from fxquant.graph.ops import module_op
from fxquant.graph.passes.simplify import simplify
from fxquant.graph.region import Region
from fxquant.graph.sync.channel_factors import drop_broken_factors
from fxquant.graph.sync.install import install, install_regions
from fxquant.graph.sync.live_region import LiveRegion
from fxquant.graph.tracing.capture import Capture, Explorer
from fxquant.graph.tracing.foreign_norms import canonicalize_norms
from fxquant.graph.tracing.graph_modules import replace_graph_modules
from fxquant.graph.tracing.tracer import CONSTANT
from fxquant.nn import QuantizedLayer
from fxquant.nn.ranges import quantizers
from fxquant.nn.switches import Switch, SwitchKeeper
from fxquant.observer import RangeObserver
from fxquant.utils.modules import has_hooks, hooks_set_aside, is_inserted, join, own_modules, user_class


@dataclass
class Replanner:
    """Plans one region again when it is called. ``revision`` is what has become of its part of the model's plan."""

    rules: Rules
    cache: QuantizerCache
    edges: set[str] | None  # None if the region's graph shows them.
    exposed: bool  # Whether untraced code can call the region's module.
    revision: Plan | None = None
    untouched: frozenset[str] = frozenset()  # The paths beneath the region whose plan still is the first one.

    @classmethod
    def of(cls, found: Capture, rules: Rules, placement: Placement, region: Region) -> "Replanner":
        whole = region.module is found.model and not region.path and not found.python
        edges = None if whole else placement.edges
        return cls(rules, placement.caches[region.module], edges, region.module in found.exposed)

    def __call__(self, live: LiveRegion) -> None:
        root, known = live.root, set(live.modules.values())
        added = {path: each for path, each in own_modules(root, live.opaque).items() if each not in known}
        for path, module in added.items():
            if path.rpartition(".")[0] not in added:
                self.rules = self.rules.including(join(live.path, path), module)
        if added:
            replace_graph_modules(root)
            canonicalize_norms(root)
            switch, paths = switch_of(root), {each: join(live.path, path) for path, each in own_modules(root).items()}
            for module in adopt_stored(paths, self.rules):
                switch.apply(module)
        # Hooks that came after preparing must not move quantizers, since they may be gone again before the export.
        with hooks_set_aside(live.inlined):
            present = own_modules(root, live.opaque).items()
            closed = {join(live.path, path) for path, each in present if each in live.opaque and not module_op(each)}
            paths = {each: join(live.path, path) for path, each in present}
            found = Capture(root, {each: path for each, path in paths.items() if path not in closed})
            explorer = Explorer(found, listed_leaves(self.rules.config), live.opaque)
            region, reads = explorer.trace(root, live.concrete_args)
            if region is None or any(_hides_layers(each, found, known) for each in found.paths):
                live.changed = True
                live.reset_guards(reads.joined(live.guards.reads))
            else:
                self._plan(live, explorer, region, closed)

    def _plan(self, live: LiveRegion, explorer: Explorer, region: Region, closed: set[str]) -> None:
        """Plan the newly traced ``region``. The modules at the ``closed`` paths keep the plans that they have."""
        found, root = explorer.found, live.root
        switch, had_ranges = switch_of(root), any(each.calibrated for each in quantizers(root).values())
        _take_over(live)
        before = set(root.modules())
        self.cache.release(set(own_modules(root).values()))
        for module in found.paths:
            if isinstance(module, QuantizedLayer):
                module.unfuse()
        if self.exposed:
            found.exposed.update(root.modules())
        explorer.add(region)
        explorer.list_python()
        for each in found.regions:
            simplify(each)
        plan = quantize_capture(found, self.rules, placement := Placement({root: self.cache}, self.edges))
        drop_broken_factors(region)
        for name, module in root.named_modules():
            if module not in before and isinstance(module, FakeQuantize | RangeObserver | SwitchKeeper):
                switch.apply(module)
            if had_ranges and isinstance(module, FakeQuantize) and not module.without_range:
                mark_uncalibrated(module, loaded=False, prefix=join(live.path, name))
        read = {node.target for node in region.graph.nodes if node.op == "get_attr"}
        for name in [name for name in root._buffers if name.startswith(CONSTANT) and name not in read]:
            delattr(root, name)
        install_regions(found.regions[1:], found.exposed, functools.partial(Replanner.of, found, self.rules, placement))
        install(live, region, found.exposed)
        self.untouched = frozenset(closed if self.revision is None else self.untouched & closed)
        self.revision = plan if self.revision is None else _revised(self.revision, live.path, closed, plan)

    def apply_to(self, plan: Plan, path: str) -> Plan:
        """Return the model's plan with the changes to the region at ``path``."""
        return plan if self.revision is None else _revised(plan, path, self.untouched, self.revision)


def _take_over(live: LiveRegion) -> None:
    """Cut the links from the region's modules to the regions that they were taken or copied from.

    Planning changes such a module, so a region that still holds it has to plan it again before its next call.
    """
    inside = set(live.root.modules())
    for module in set(own_modules(live.root, live.opaque).values()) - (set(live.modules.values()) - live.lent):
        link = vars(module).get("_link")
        if link is not None and link.live.root not in inside:
            link.live.guards.taken = module
            link.live.lent.add(module)
            del vars(module)["_link"]
            if "_live" not in vars(module):  # The other region may keep some of its quantizers here.
                for name in [name for name, child in module._modules.items() if is_inserted(child)]:
                    del module._modules[name]
    live.lent = set()


def _hides_layers(module: nn.Module, found: Capture, known: set[nn.Module]) -> bool:
    """Return whether code that is untraced now, or an adapter with layers of its own, calls quantized layers."""
    is_new_code = module not in known and user_class(module).forward not in (nn.Module.forward, nn.Sequential.forward)
    if not (is_new_code or module in found.obstacles):
        return False
    layers = [each for each in module.modules() if is_layer(each)]
    old = [each for each in layers if each in known]
    return bool(old) and (module in found.obstacles or has_hooks(module) or len(old) < len(layers))


def _revised(plan: Plan, path: str, untouched: Collection[str], part: Plan) -> Plan:
    """Return ``plan`` with ``part`` in place of all that is under ``path`` and not under one of ``untouched``."""

    def spliced[Row: OpPlan | TensorPlan | Untraced | Fallback](
        rows: tuple[Row, ...], new: tuple[Row, ...]
    ) -> tuple[Row, ...]:
        stale = [is_under(row.name, path) and not any(is_under(row.name, each) for each in untouched) for row in rows]
        first = stale.index(True) if any(stale) else len(rows)
        later = (row for row, is_stale in zip(rows[first:], stale[first:], strict=True) if not is_stale)
        return *rows[:first], *(row for row in new if row not in rows[:first]), *later

    ops, tensors = spliced(plan.ops, part.ops), spliced(plan.tensors, part.tensors)
    untraced, fallbacks = spliced(plan.untraced, part.untraced), spliced(plan.fallbacks, part.fallbacks)
    return replace(plan, ops=ops, tensors=tensors, untraced=untraced, fallbacks=fallbacks)


def switch_of(root: nn.Module) -> Switch:
    """Return the state of the switches, for the quantizers that are about to be made."""
    found = [each for each in root.modules() if isinstance(each, FakeQuantize)]
    if not found:
        return Switch(observe="", quantize="")
    first = next((each for each in found if not each.for_weight), found[0])
    return Switch("" if first.observing else None, "" if first.quantizing else None, first.deferred)
