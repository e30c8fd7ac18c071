"""Gives another trace of a region's code the quantizers that the region's own graph has.

Such a *variant* runs when the graph itself cannot: for a part or a method that is called by itself, or when a module
inside has got a hook and must really be called. Each of its nodes is matched by its origin with a *counterpart* in
the region's own graph, the *base*. It then reads its operands through the same quantizers, so that a variant rounds
what the base rounds and has no state of its own.
"""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.fx.node import Argument
from torch.utils import _pytree as pytree

from fxquant.errors import ConfigError
from fxquant.fake_quantize import FakeQuantize
from fxquant.graph.cpython import Untraceable
from fxquant.graph.origin import MethodCall, Origin, arguments_of, origin_of, origins_in, set_arguments
from fxquant.graph.passes.in_place import resolve_in_place
from fxquant.graph.passes.patch_embeddings import PATCH_STEP, as_product
from fxquant.graph.passes.simplify import remove_unused_reads, simplify
from fxquant.graph.region import LITERALS, Region
from fxquant.graph.sync.channel_factors import Factor, convert, factors_of
from fxquant.graph.tracing.tracer import Args, Kwargs, NewInput
from fxquant.kinds import PRODUCTS, RECTIFIERS, Kind
from fxquant.nn.layer import QuantizedLayer
from fxquant.observer import RangeObserver
from fxquant.utils.modules import is_inserted


@dataclass(frozen=True)
class Scope:
    """The calls of one method in a region's graph: all of them, or the one with this ``number``."""

    module: str
    method: str
    number: int | None = None

    def is_call(self, call: MethodCall) -> bool:
        return (call.module, call.method) == (self.module, self.method) and self.number in (None, call.number)

    def inside(self, origin: Origin) -> tuple[MethodCall, ...] | None:
        """Return the calls between this scope and a node, or None if the node stands outside it."""
        for index, call in enumerate(origin.calls):
            if self.is_call(call):
                return origin.calls[index + 1 :]
        return () if self == WHOLE else None


WHOLE = Scope("", "forward")


@dataclass
class _Dynamic:
    """Marks a number or a shape as one input."""

    value: object


class Arguments:
    """``inputs`` go into the graph, and ``key`` holds the rest. ``dynamic`` names further arguments that are inputs."""

    def __init__(self, args: Args, kwargs: Kwargs, dynamic: frozenset[int | str]) -> None:
        def marked(key: int | str, value: object) -> object:
            return _Dynamic(value) if key in dynamic and type(value) in (int, float, torch.Size, tuple) else value

        given = tuple(marked(*each) for each in enumerate(args)), {key: marked(key, kwargs[key]) for key in kwargs}
        self._leaves, self._structure = pytree.tree_flatten(given)
        self.inputs = [each.value if type(each) is _Dynamic else each for each in self._leaves if _is_input(each)]
        constants = tuple(
            "input" if _is_input(each) else (type(each), each if type(each) in LITERALS else None)
            for each in self._leaves
        )
        self.key = str(self._structure), constants

    def with_inputs(self, new_input: NewInput) -> tuple[Args, Kwargs]:
        """Return the arguments with a proxy in place of each input."""
        leaves = []
        for each in self._leaves:
            if not _is_input(each) and type(each) not in LITERALS:
                raise Untraceable(f"it is given a {type(each).__name__}")
            leaves.append(new_input(isinstance(each, Tensor)) if _is_input(each) else each)
        return pytree.tree_unflatten(leaves, self._structure)


def _is_input(value: object) -> bool:
    return isinstance(value, Tensor | _Dynamic | torch.SymInt)


def quantized_steps(base: Region, scope: Scope) -> list[fx.Node]:
    """Return the functional operations with quantizers that stand in the very code of ``scope``."""
    return [
        node
        for origin, node in origins_in(base.graph)
        if node is not None and origin.place and origin.module == scope.module and scope.inside(origin) is not None
        if any(isinstance(base.called(each), FakeQuantize) for each in _replaced_arguments(node).values())
        or _became_module(node)
    ]


def is_product(base: Region, node: fx.Node) -> bool:
    """Return whether a node of the base is a convolution, a matrix product or attention."""
    return base.kind(node) in PRODUCTS or _became_module(node)


def _became_module(node: fx.Node) -> bool:
    """Return whether a function, such as attention, has become a module with quantizers."""
    origin = origin_of(node)
    return node.op == "call_module" and origin is not None and bool(origin.place)


def _replaced_arguments(node: fx.Node) -> dict[int, fx.Node]:
    """Return the arguments of a node that the inserter has replaced, by index."""
    pairs = zip(node.meta.get("operands", ()), arguments_of(node), strict=False)
    nodes = ((index, name, value) for index, (name, value) in enumerate(pairs) if isinstance(value, fx.Node))
    return {index: value for index, name, value in nodes if name and value.name != name}


class Transplant:
    """Puts the quantizers of ``base`` into ``variant``, a trace of ``scope``.

    ``not_inlined`` names the modules that the variant calls with their hooks. ``changed`` says that the model is no
    longer what ``base`` was traced from.
    """

    def __init__(
        self, base: Region, variant: Region, scope: Scope, not_inlined: Collection[str], changed: bool
    ) -> None:
        self.base, self.variant, self.graph = base, variant, variant.graph
        self.scope, self.not_inlined, self.changed = scope, not_inlined, changed
        self.by_name = {node.name: node for node in base.graph.nodes}
        self.base_factors = factors_of(base)
        self.origins: dict[fx.Node, Origin] = {}  # For each matched node, its origin in the base.
        self.counterparts: dict[fx.Node, fx.Node] = {}
        self.factors: dict[fx.Node, Factor | None] = {}
        self.rounded: set[fx.Node] = set()  # The nodes that are sure to be on the grids of their counterparts.
        self.copies: dict[tuple[object, ...], fx.Node] = {}

    def apply(self, rounds_results: bool) -> dict[fx.Node, int | None]:
        """Edit the variant, and return its calls with hooks, each with its number in the base if that is known.

        With ``rounds_results``, a result is rounded here if all its readers in the base round it.
        """
        simplify(self.variant)
        patches = {origin.module for origin, _ in origins_in(self.base.graph) if origin.place == PATCH_STEP}
        for node in self.variant.nodes_of(Kind.CONV):
            if not self._runs_hooks(node) and (origin := origin_of(node)) and origin.module in patches:
                as_product(self.variant, node)
        resolve_in_place(self.variant)
        calls = self._number_calls()
        self._match()
        unfused = {node for node in list(self.counterparts) if self._is_layer(node) and not self._fuse(node)}
        for node in list(self.graph.nodes):
            with self.graph.inserting_before(node):
                if node in self.counterparts:
                    self._quantize_operands(node, self.counterparts[node], node in unfused)
                elif self.variant.kind(node) is not Kind.METADATA:
                    self._restore_operands(node, rounds_results and node.op == "output")
        remove_unused_reads(self.variant)
        return calls

    def _runs_hooks(self, node: fx.Node) -> bool:
        origin = origin_of(node)
        return origin is not None and not origin.place and origin.module in self.not_inlined

    def _is_layer(self, node: fx.Node) -> bool:
        return isinstance(self.variant.called(node), QuantizedLayer) and not self._runs_hooks(node)

    def _enclosing_call(self, origin: Origin, node: fx.Node | None) -> MethodCall | None:
        """Return the call of a module that is not inlined, and so quantizes this step of the base itself, if any."""
        inside = self.scope.inside(origin) or ()
        is_step = not origin.place and (node is None or not isinstance(self.base.called(node), QuantizedLayer))
        outer = inside[:-1] if is_step else inside
        return next((call for call in outer if call.module in self.not_inlined and call.method == "forward"), None)

    def _number_calls(self) -> dict[fx.Node, int | None]:
        """Return the number in the base of each call that is not inlined, if both graphs make equally many."""
        known: dict[str, set[int]] = defaultdict(set)
        for origin, node in origins_in(self.base.graph):
            if call := self._enclosing_call(origin, node):
                known[call.module].add(call.number)
        made: dict[str, list[fx.Node]] = defaultdict(list)
        for node in filter(self._runs_hooks, self.graph.nodes):
            made[node.meta["origin"].module].append(node)
        return {
            node: sorted(known[module])[index] if len(known[module]) == len(nodes) else None
            for module, nodes in made.items()
            for index, node in enumerate(nodes)
        }

    def _match(self) -> None:
        """Pair the nodes of both graphs that have one origin, in order. Raise if a range would be lost."""
        known: dict[tuple[str, str], list[tuple[Origin, fx.Node | None]]] = defaultdict(list)
        for origin, counterpart in sorted(origins_in(self.base.graph), key=lambda pair: pair[0].number):
            if self.scope.inside(origin) is not None and not self._enclosing_call(origin, counterpart):
                known[origin.key].append((origin, counterpart))
        made: dict[tuple[str, str], list[fx.Node]] = defaultdict(list)
        for node in self.graph.nodes:
            if own := origin_of(node):
                made[own.key].append(node)
        for key, nodes in made.items():
            candidates = known[key]
            if len(candidates) == len(nodes):
                for node, (origin, counterpart) in zip(nodes, candidates, strict=True):
                    self.origins[node] = origin
                    if counterpart is not None:
                        self.counterparts[node] = counterpart
            elif any(counterpart is not None and self._rounds(counterpart) for _, counterpart in candidates):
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

    def _rounds(self, counterpart: fx.Node) -> bool:
        """Return whether a node of the base has a quantizer of its own."""
        inserted = (self.base.called(each) for each in _replaced_arguments(counterpart).values())
        return _became_module(counterpart) or any(not isinstance(each, RangeObserver) for each in inserted)

    def _fuse(self, node: fx.Node) -> bool:
        """Fuse into a layer the steps that it has in the base. Return False if other code can see between them."""
        steps: list[fx.Node] = []
        for origin in self.counterparts[node].meta.get("fused", ()):
            if not origin.place and self._is_merged(origin):
                continue
            readers = self.variant.readers(steps[-1] if steps else node)
            if len(readers) != 1 or self.origins.get(readers[0]) != origin or self._runs_hooks(readers[0]):
                return False
            if self.changed and self.variant.kind(readers[0]) not in (Kind.BATCH_NORM, *RECTIFIERS):
                return False  # Its constant may be another now.
            steps += readers
        self.variant.absorb(node, steps)
        return True

    def _is_merged(self, origin: Origin) -> bool:
        """Return whether a fused BN has since been written into the weight, which leaves an identity."""
        try:
            return type(self.base.module.get_submodule(origin.module)) is nn.Identity
        except AttributeError:
            return False

    def _quantize_operands(self, node: fx.Node, counterpart: fx.Node, unfused: bool) -> None:
        """Make ``node`` read its operands as its counterpart does."""
        values, changes, with_hooks = arguments_of(node), _replaced_arguments(counterpart), self._runs_hooks(node)
        names = dict(enumerate(counterpart.meta.get("operands", ())[: len(values)]))
        operands = {name: values[index] for index, name in names.items() if name}
        updates: dict[int, Argument] = {}
        for index, value in enumerate(values):
            if isinstance(value, fx.Node) and self.variant.kind(node) is not Kind.METADATA:
                source = changes.get(index) or self.by_name.get(names.get(index) or "")
                read = self._converted(value, None) if source is None else self._copy(source, operands)
                updates[index] = self._converted(read, None) if with_hooks else read
        set_arguments(node, updates)
        if _became_module(counterpart):
            node.op, node.target = counterpart.op, counterpart.target
        if self._is_layer(node):
            for name in counterpart.kwargs.keys() & {"source", "scale", "shift", "planned"}:
                node.update_kwarg(name, fx.map_arg(counterpart.kwargs[name], lambda each: self._copy(each, {})))
            if unfused:
                node.update_kwarg("unfused", True)
        if not (unfused or with_hooks):
            self.factors[node] = self.base_factors.get(counterpart)
            keeps_grid = self.base.kind(counterpart) is not Kind.ADD and not self._is_layer(node)
            if keeps_grid and updates.get(0) in self.rounded:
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
        wanted = wanted and result and Factor(wanted.path, result.trailing)
        if (key := (source, value)) not in self.copies:
            self.copies[key] = self.graph.create_node("call_module", source.target, (self._converted(value, wanted),))
            self.factors[self.copies[key]] = result
            self.rounded.add(self.copies[key])
            self.base.fetch(source).non_negative = False
        return self.copies[key]

    def _is_as_planned(self, node: fx.Node | None) -> bool:
        """Return whether a node ends in the rectifier from which the plan knows its sign."""
        if node is None or node not in self.counterparts or node not in self.factors:
            return False
        return self._is_layer(node) or self.variant.kind(node) in RECTIFIERS

    def _converted(self, node: fx.Node, wanted: Factor | None) -> fx.Node:
        """Return a node with the values of ``node`` and the factor ``wanted``."""
        if (present := self.factors.get(node)) == wanted:
            return node
        if (key := (node, wanted)) not in self.copies or node in self.variant.volatile:
            result = self.copies[key] = convert(self.graph, node, present, wanted)
            self.factors[result], self.copies[result, present] = wanted, node
        return self.copies[key]

    def _restore_operands(self, node: fx.Node, rounds: bool) -> None:
        """Give a node that has no counterpart its operands as the float model has them."""
        for value in node.all_input_nodes:
            read = self._result(value) if rounds and value in self.factors else value
            node.replace_input_with(value, self._converted(read, None))

    def _result(self, node: fx.Node) -> fx.Node:
        """Return ``node`` behind the quantizer that alone reads its counterpart, if there is one."""
        readers = self.base.readers(counterpart := self.counterparts[node])
        reader = self.base.called(readers[0]) if len(readers) == 1 else None
        if is_inserted(reader) and isinstance(reader, FakeQuantize | RangeObserver):
            return self._copy(readers[0], {counterpart.name: node})
        return node


def _producer(base: Region, node: fx.Node) -> fx.Node:
    """Return the traced node whose result an inserted one reads."""
    while origin_of(node) is None and node.all_input_nodes:
        node = node.all_input_nodes[0]
    return node
