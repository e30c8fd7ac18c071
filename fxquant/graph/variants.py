"""Gives another trace of a region's code the quantizers that the region's own graph has.

Such a *variant* runs when the graph itself cannot: for a part or a method that is called by itself, or when a module
inside has got a hook and must really be called. Nodes are matched by their origins. Each matched node then reads its
operands through the same quantizers, so that a variant rounds what the graph rounds and has no state of its own.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

from torch import fx, nn

from fxquant.errors import ConfigError
from fxquant.fake_quantize import FakeQuantize
from fxquant.graph.aliasing import resolve_in_place
from fxquant.graph.factors import Factor, convert, factors_of
from fxquant.graph.origin import Call, Origin, arguments_of, origin_of, set_arguments
from fxquant.graph.patches import PATCH_STEP, as_product
from fxquant.graph.region import Region
from fxquant.graph.simplify import remove_unused_reads, simplify
from fxquant.kinds import PRODUCTS, Kind
from fxquant.nn.layer import QuantizedLayer
from fxquant.observer import RangeObserver
from fxquant.utils.modules import is_inserted


@dataclass(frozen=True)
class Scope:
    """The calls of one method in a region's graph: all of them, or the one with this ``number``."""

    module: str
    method: str
    number: int | None = None

    def is_call(self, call: Call) -> bool:
        return (call.module, call.method) == (self.module, self.method) and self.number in (None, call.number)

    def inside(self, origin: Origin) -> tuple[Call, ...] | None:
        """Return the calls between this scope and a node, or None if the node stands outside it."""
        for index, call in enumerate(origin.calls):
            if self.is_call(call):
                return origin.calls[index + 1 :]
        return () if self == WHOLE else None


WHOLE = Scope("", "forward")


def origins_in(graph: fx.Graph) -> Iterator[tuple[Origin, fx.Node | None]]:
    """Yield the origin of each traced node with that node, or with None if a layer has taken it over."""
    for node in graph.nodes:
        if origin := origin_of(node):
            yield origin, node
        yield from ((each, None) for each in node.meta.get("fused", ()))


def quantized_steps(base: Region, scope: Scope) -> list[fx.Node]:
    """Return the functional operations with quantizers that stand in the very code of ``scope``."""
    return [
        node
        for origin, node in origins_in(base.graph)
        if node is not None and origin.place and origin.module == scope.module and scope.inside(origin) is not None
        if any(isinstance(base.called(each), FakeQuantize) for each in _changes(node).values()) or _is_replaced(node)
    ]


def is_product(base: Region, node: fx.Node) -> bool:
    return base.kind(node) in PRODUCTS or _is_replaced(node)


def _is_replaced(node: fx.Node) -> bool:
    """Whether a function, such as attention, has become a module with quantizers."""
    origin = origin_of(node)
    return node.op == "call_module" and origin is not None and bool(origin.place)


def _changes(node: fx.Node) -> dict[int, fx.Node]:
    """The arguments of a node that the inserter has replaced, by index."""
    pairs = zip(node.meta.get("operands", ()), arguments_of(node), strict=False)
    nodes = ((index, name, value) for index, (name, value) in enumerate(pairs) if isinstance(value, fx.Node))
    return {index: value for index, name, value in nodes if name and value.name != name}


def transplant(
    base: Region, variant: Region, scope: Scope, apart: Collection[str], *, changed: bool, rounds_results: bool
) -> dict[fx.Node, int | None]:
    """Put the quantizers of ``base`` into ``variant``, a trace of ``scope``.

    ``apart`` names the modules that the variant really calls. ``changed`` says that the model is no longer what
    ``base`` was traced from. With ``rounds_results``, a result is rounded here if all its readers in ``base`` do that.
    Returns the calls of those modules, each with its number in ``base`` if that is known.
    """
    return _Transplant(base, variant, scope, apart, changed).apply(rounds_results)


class _Transplant:
    def __init__(self, base: Region, variant: Region, scope: Scope, apart: Collection[str], changed: bool) -> None:
        self.base, self.variant, self.graph = base, variant, variant.graph
        self.scope, self.apart, self.changed = scope, apart, changed
        self.by_name = {node.name: node for node in base.graph.nodes}
        self.base_factors = factors_of(base)
        self.origins: dict[fx.Node, Origin] = {}  # For each matched node, its origin in the base.
        self.twins: dict[fx.Node, fx.Node] = {}
        self.factors: dict[fx.Node, Factor | None] = {}
        self.rounded: set[fx.Node] = set()  # The nodes that are sure to be on the grid that their twins are on.
        self.copies: dict[tuple[Any, ...], fx.Node] = {}

    def apply(self, rounds_results: bool) -> dict[fx.Node, int | None]:
        simplify(self.variant)
        patches = {origin.module for origin, _ in origins_in(self.base.graph) if origin.place == PATCH_STEP}
        for node in self.variant.nodes_of(Kind.CONV):
            if not self._is_apart(node) and (origin := origin_of(node)) and origin.module in patches:
                as_product(self.variant, node)
        resolve_in_place(self.variant)
        calls = self._number_calls()
        self._match()
        bare = {node for node in list(self.twins) if self._is_layer(node) and not self._fuse(node)}
        for node in list(self.graph.nodes):
            with self.graph.inserting_before(node):
                if node in self.twins:
                    self._equip(node, self.twins[node], node in bare)
                elif self.variant.kind(node) is not Kind.METADATA:
                    self._leave(node, rounds_results and node.op == "output")
        remove_unused_reads(self.variant)
        return calls

    def _is_apart(self, node: fx.Node) -> bool:
        origin = origin_of(node)
        return origin is not None and not origin.place and origin.module in self.apart

    def _is_layer(self, node: fx.Node) -> bool:
        return isinstance(self.variant.called(node), QuantizedLayer) and not self._is_apart(node)

    def _hidden(self, origin: Origin, node: fx.Node | None) -> Call | None:
        """The call of a module that is kept apart and will quantize this step of the base by itself."""
        inside = self.scope.inside(origin) or ()
        is_step = not origin.place and (node is None or not isinstance(self.base.called(node), QuantizedLayer))
        outer = inside[:-1] if is_step else inside
        return next((call for call in outer if call.module in self.apart and call.method == "forward"), None)

    def _number_calls(self) -> dict[fx.Node, int | None]:
        known: dict[str, set[int]] = defaultdict(set)
        for origin, node in origins_in(self.base.graph):
            if call := self._hidden(origin, node):
                known[call.module].add(call.number)
        made: dict[str, list[fx.Node]] = defaultdict(list)
        for node in filter(self._is_apart, self.graph.nodes):
            made[node.meta["origin"].module].append(node)
        return {
            node: sorted(known[module])[index] if len(known[module]) == len(nodes) else None
            for module, nodes in made.items()
            for index, node in enumerate(nodes)
        }

    def _match(self) -> None:
        known: dict[tuple[str, str], list[tuple[Origin, fx.Node | None]]] = defaultdict(list)
        for origin, twin in sorted(origins_in(self.base.graph), key=lambda pair: pair[0].number):
            if self.scope.inside(origin) is not None and not self._hidden(origin, twin):
                known[origin.key].append((origin, twin))
        made: dict[tuple[str, str], list[fx.Node]] = defaultdict(list)
        for node in self.graph.nodes:
            if own := origin_of(node):
                made[own.key].append(node)
        for key, nodes in made.items():
            candidates = known[key]
            if len(candidates) == len(nodes):
                for node, (origin, twin) in zip(nodes, candidates, strict=True):
                    self.origins[node] = origin
                    self.twins.update({} if twin is None else {node: twin})
            elif any(twin is not None and self._rounds(twin) for _, twin in candidates):
                raise ConfigError(
                    f"{self.variant.name(nodes[0])!r} has a range for each of the {len(candidates)} times that the "
                    f"model runs it, and this call runs it {len(nodes)} time(s), so its range is not known. Call the "
                    "whole model, or prepare a model whose forward makes this call."
                )
            elif self._is_layer(nodes[0]) or (key[1] and self.variant.kind(nodes[0]) in PRODUCTS and not candidates):
                raise ConfigError(
                    f"This call reaches {self.variant.name(nodes[0])!r} in a way that the model's forward does not, "
                    "so it has no range. Prepare a model whose forward makes this call."
                )

    def _rounds(self, twin: fx.Node) -> bool:
        inserted = (self.base.called(each) for each in _changes(twin).values())
        return _is_replaced(twin) or any(not isinstance(each, RangeObserver) for each in inserted)

    def _fuse(self, node: fx.Node) -> bool:
        """Let a layer take over the steps that it has in the base, if nothing else can see between them."""
        steps: list[fx.Node] = []
        for origin in self.twins[node].meta.get("fused", ()):
            if not origin.place and self._is_merged(origin):
                continue
            readers = self.variant.readers(steps[-1] if steps else node)
            if len(readers) != 1 or self.origins.get(readers[0]) != origin or self._is_apart(readers[0]):
                return False
            if self.changed and self.variant.kind(readers[0]) not in (Kind.BATCH_NORM, Kind.RELU, Kind.RELU6):
                return False  # Its constant may be another now.
            steps += readers
        if steps and steps[-1] in self.variant.volatile:
            self.variant.volatile.add(node)
        for step in reversed(steps):
            step.replace_all_uses_with(node)
            self.graph.erase_node(step)
        return True

    def _is_merged(self, origin: Origin) -> bool:
        try:
            return type(self.base.module.get_submodule(origin.module)) is nn.Identity
        except AttributeError:
            return False

    def _equip(self, node: fx.Node, twin: fx.Node, bare: bool) -> None:
        """Have ``node`` read its operands as its twin does."""
        values, changes, is_apart = arguments_of(node), _changes(twin), self._is_apart(node)
        names = dict(zip(range(len(values)), twin.meta.get("operands", ()), strict=False))
        operands = {name: values[index] for index, name in names.items() if name}
        updates: dict[int, Any] = {}
        for index, value in enumerate(values):
            if isinstance(value, fx.Node) and self.variant.kind(node) is not Kind.METADATA:
                source = changes.get(index) or self.by_name.get(names.get(index) or "")
                read = self._converted(value, None) if source is None else self._copy(source, operands)
                updates[index] = self._converted(read, None) if is_apart else read
        set_arguments(node, updates)
        if _is_replaced(twin):
            node.op, node.target = twin.op, twin.target
        if self._is_layer(node):
            for name in twin.kwargs.keys() & {"source", "scale", "shift", "planned"}:
                node.update_kwarg(name, fx.map_arg(twin.kwargs[name], lambda each: self._copy(each, {})))
            if bare:
                node.update_kwarg("bare", True)
        if not (bare or is_apart):
            self.factors[node] = self.base_factors.get(twin)
            if updates.get(0) in self.rounded and self.base.kind(twin) is not Kind.ADD and not self._is_layer(node):
                self.rounded.add(node)

    def _copy(self, source: fx.Node, operands: dict[str, Any]) -> Any:
        """Return what stands for a node of the base: an operand, or a copy of what the inserter made from operands."""
        if source.name in operands:
            value = operands[source.name]
            return self._converted(value, self.base_factors.get(source)) if isinstance(value, fx.Node) else value
        module, kwargs = self.base.called(source), dict(source.kwargs)
        if kwargs.get("on_grid") and operands.get(source.all_input_nodes[0].name) not in self.rounded:
            return self._rounded_again(source, operands[source.all_input_nodes[0].name])
        args, kwargs = fx.map_arg((source.args, kwargs), lambda each: self._copy(each, operands))
        if (key := (source, str((args, kwargs)))) not in self.copies:
            copy = self.copies[key] = self.graph.create_node(source.op, source.target, args, kwargs)
            self.factors[copy] = self.base_factors.get(source)
            if isinstance(module, FakeQuantize):
                self.rounded.add(copy)
                module.non_negative &= self._is_as_planned(operands.get(_producer(self.base, source).name))
        return self.copies[key]

    def _rounded_again(self, source: fx.Node, value: fx.Node) -> fx.Node:
        """Round a tensor that in the base is on the grid already, but here may come from anywhere."""
        calls = (each for each in self.base.graph.nodes if each.target == source.target and each.op == "call_module")
        first = next(each for each in calls if not each.kwargs.get("on_grid")).all_input_nodes[0]
        wanted, result = self.base_factors.get(first), self.base_factors.get(source)
        wanted = wanted and result and Factor(wanted.holder, result.trailing)
        if (key := (source, value)) not in self.copies:
            self.copies[key] = self.graph.create_node("call_module", source.target, (self._converted(value, wanted),))
            self.factors[self.copies[key]] = result
            self.rounded.add(self.copies[key])
            self.base.fetch(source).non_negative = False
        return self.copies[key]

    def _is_as_planned(self, node: Any) -> bool:
        """Whether a node ends in the rectifier from which the plan knows its sign."""
        if node not in self.twins or node not in self.factors:
            return False
        return self._is_layer(node) or self.variant.kind(node) in (Kind.RELU, Kind.RELU6)

    def _converted(self, node: fx.Node, wanted: Factor | None) -> fx.Node:
        if (present := self.factors.get(node)) == wanted:
            return node
        if (key := (node, wanted)) not in self.copies or node in self.variant.volatile:
            result = self.copies[key] = convert(self.graph, node, present, wanted)
            self.factors[result], self.copies[result, present] = wanted, node
        return self.copies[key]

    def _leave(self, node: fx.Node, rounds: bool) -> None:
        """Give a node that has no twin its operands as the float model has them."""
        for value in node.all_input_nodes:
            read = self._result(value) if rounds and value in self.factors else value
            node.replace_input_with(value, self._converted(read, None))

    def _result(self, node: fx.Node) -> fx.Node:
        readers = self.base.readers(twin := self.twins[node])
        reader = self.base.called(readers[0]) if len(readers) == 1 else None
        if is_inserted(reader) and isinstance(reader, FakeQuantize | RangeObserver):
            return self._copy(readers[0], {twin.name: node})
        return node


def _producer(base: Region, node: fx.Node) -> fx.Node:
    """The traced node whose result an inserted one reads."""
    while origin_of(node) is None and node.all_input_nodes:
        node = node.all_input_nodes[0]
    return node
