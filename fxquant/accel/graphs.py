"""Lowers a planned graph to the graph that runs: the passes of the fast paths, and then each chain as two calls.

The lowered graph does not depend on the switches. Each function that it calls asks its predicate when it runs.
"""

import operator
from collections.abc import Callable

import torch
from torch import fx, nn

from fxquant.accel.chains import ACTIVATIONS, ADDITIONS, finish_chain, start_chain
from fxquant.fake_quantize import FakeQuantize
from fxquant.graph.ops import iadd
from fxquant.graph.program import copy_graph, faster_graph
from fxquant.graph.region import Region
from fxquant.kinds import Kind
from fxquant.nn import QuantizedLayer
from fxquant.observer import RangeObserver
from fxquant.utils.lowering import lowers

GraphPass = Callable[[Region], None]
CONVERTS_LAYOUT = "converts_layout"  # The key in the meta of a node that makes a layer's input channels-last.
READS_SHAPES = "reads_shapes"  # The key in the meta of a node that may be given a ``Started`` in place of a tensor.
_PASSES: list[GraphPass] = []


def graph_pass(function: GraphPass) -> GraphPass:
    """Decorate a function that edits, in place, the copy of each graph that is going to run."""
    _PASSES.append(function)
    return function


def module_node(node: fx.Node) -> fx.Node | None:
    """Return the node that fetches the module that ``node`` calls, or None if it calls no module."""
    if node.op == "call_module" and "module_node" not in node.meta:
        with node.graph.inserting_before(node):
            node.meta["module_node"] = node.graph.create_node("get_attr", node.target)
    return node.meta.get("module_node")


def call_after(node: fx.Node, function: Callable[..., object]) -> None:
    """Replace the result of ``node`` by ``function(result, its module or None, *its arguments)``."""
    if node.args and isinstance(node.args[0], fx.Node):
        with node.graph.inserting_after(node):
            result = node.graph.call_function(function, (node, module_node(node), *node.args), dict(node.kwargs))
        node.replace_all_uses_with(result, lambda reader: reader is not result)


@lowers(faster_graph, when=None)
def _lower(planned: Region) -> fx.Graph:
    region = Region(planned.path, planned.module, copy_graph(planned.graph), bypassed=planned.bypassed)
    for run in _PASSES:
        run(region)
    chains: dict[fx.Node, dict[fx.Node, str]] = {}
    taken: set[fx.Node] = set()
    for node in reversed(region.graph.nodes):  # Of two layers that meet in an addition, the later one takes it.
        if _starts_chain(region, node):
            chains[node] = _steps_after(region, node, taken)
            taken.update(chains[node])
    feeding = {node for node, steps in chains.items() if _feeds_only_chains(steps, set(chains))}
    for node, steps in chains.items():
        _replace_chain(node, steps, node in feeding)
    return region.graph


def _starts_chain(region: Region, node: fx.Node) -> bool:
    if not isinstance(region.called(node), QuantizedLayer) or len(node.args) != 1:
        return False
    converted = isinstance(x := node.args[0], fx.Node) and CONVERTS_LAYOUT in x.meta
    return converted and node.kwargs.keys() <= {"source", "planned"}


def _steps_after(region: Region, node: fx.Node, taken: set[fx.Node]) -> dict[fx.Node, str]:
    """Return the nodes of the chain that starts at ``node``, each with its role."""
    steps: dict[fx.Node, str] = {}
    while len(readers := [x for x in node.users if READS_SHAPES not in x.meta]) == 1 and steps.get(node) != "round":
        (reader,) = readers
        role = None if reader in taken else _role(region, reader, node)
        if role is None or (role in ADDITIONS and ADDITIONS.keys() & steps.values()):
            break
        steps[node := reader] = role
    return steps


def _role(region: Region, node: fx.Node, before: fx.Node) -> str | None:
    module, kind = region.called(node), region.kind(node)
    if module is None and kind in (Kind.RELU, Kind.RELU6):
        return kind.value
    if node.kwargs:
        return None
    if node.target in (operator.add, torch.add) or (node.target is iadd and node.args[0] is before):
        # The backward pass keeps the other operand, so that must be a tensor into which nothing writes.
        rounded = any(isinstance(region.called(each), FakeQuantize) for each in node.all_input_nodes if each != before)
        return None if not rounded else "iadd" if node.target is iadd else "add"
    if isinstance(module, FakeQuantize | RangeObserver):
        return "round" if isinstance(module, FakeQuantize) else "range"
    if isinstance(module, nn.ReLU6) and kind is not Kind.RELU6:
        return None
    return "identity" if type(module) is nn.Identity else ACTIVATIONS.get(type(module))


def _feeds_only_chains(steps: dict[fx.Node, str], starts: set[fx.Node]) -> bool:
    last = next(reversed(steps), None)
    if last is None or steps[last] != "round":
        return False
    return all(CONVERTS_LAYOUT in reader.meta and starts.issuperset(reader.users) for reader in last.users)


def _replace_chain(layer: fx.Node, steps: dict[fx.Node, str], feeds_chains: bool) -> None:
    """Start the chain where the layer was, and finish it where its last step was, so that calls keep their order."""
    graph, nodes = layer.graph, [layer, *steps]
    others = [each for step, role in steps.items() if role in ADDITIONS for each in step.all_input_nodes]
    with graph.inserting_before(layer):
        modules = [graph.create_node("get_attr", step.target) if step.op == "call_module" else None for step in steps]
        roles = tuple(zip(steps.values(), modules, strict=True))
        arguments = module_node(layer), layer.args[0], layer.kwargs.get("source"), roles, feeds_chains
        start = graph.call_function(start_chain, arguments)
    with graph.inserting_after(nodes[-1]):
        finish = graph.call_function(finish_chain, (start, *(each for each in others if each not in nodes)))
    nodes[-1].replace_all_uses_with(finish)
    for node in reversed(nodes):
        node.replace_all_uses_with(start)
        graph.erase_node(node)
