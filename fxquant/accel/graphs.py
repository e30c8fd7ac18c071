"""Lowers a planned graph to the graph that runs: the passes of the fast paths, and then the chains.

The lowered graph does not depend on the switches. Each function that it calls asks its predicate when it runs.
"""

import operator
from collections.abc import Callable

import torch
from torch import fx, nn

from fxquant.accel.chains import ACTIVATIONS, ADDITIONS, NORMS, PRODUCT, finish_chain, run_tail, start_chain
from fxquant.fake_quantize import FakeQuantize
from fxquant.graph.ops import iadd, name_of
from fxquant.graph.program import copy_graph, faster_graph
from fxquant.graph.region import Region
from fxquant.kinds import Kind
from fxquant.nn import QuantizedLayer
from fxquant.observer import RangeObserver
from fxquant.utils.lowering import expect_hidden_writes, lowers
from fxquant.utils.modules import has_hooks

GraphPass = Callable[[Region], None]
CONVERTS_LAYOUT = "converts_layout"  # The key in the meta of a node that makes a layer's input channels-last.
READS_SHAPES = "reads_shapes"  # The key in the meta of a node that may be given a ``Started`` in place of a tensor.
# In the float model these steps save their input, so nothing writes into it before the backward pass.
_KEEP_INPUT = {"norm", "round", "silu", "hardswish", "gelu", "gelu_tanh", PRODUCT}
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
    for node in list(region.graph.nodes):
        if not node._erased and (steps := _steps_from(region, node)):
            _replace_steps(steps)
    for node in region.graph.find_nodes(op="call_module"):
        if has_hooks(region.fetch(node)):
            for position in (region.graph.inserting_before, region.graph.inserting_after):
                with position(node):
                    region.graph.call_function(expect_hidden_writes)
    return region.graph


def _starts_chain(region: Region, node: fx.Node) -> bool:
    layer = region.called(node)
    if not isinstance(layer, QuantizedLayer) or has_hooks(layer) or len(node.args) != 1:
        return False
    return bool(node.kwargs.get("planned")) and node.kwargs.keys() <= {"source", "planned"}


def _steps_after(region: Region, node: fx.Node, taken: set[fx.Node]) -> dict[fx.Node, str]:
    """Return the nodes of the chain that starts at ``node``, each with its role."""
    steps: dict[fx.Node, str] = {}
    converted = CONVERTS_LAYOUT in getattr(node.args[0], "meta", ())
    while len(readers := [x for x in node.users if READS_SHAPES not in x.meta]) == 1 and steps.get(node) != "round":
        (reader,) = readers
        role = None if reader in taken else _role(region, reader, node)
        if role in (None, "norm", PRODUCT) or (role in ADDITIONS and ADDITIONS.keys() & steps.values()):
            break
        if role == "add" and reader.args[0] is not node and not converted:  # Else its layout is restored later.
            role = "radd"
        steps[node := reader] = str(role)
    return steps


def _steps_from(region: Region, first: fx.Node) -> dict[fx.Node, str]:
    """Return the nodes of the chain that starts at ``first`` and has no layer, each with its role."""
    if not first.args or not isinstance(before := first.args[0], fx.Node):
        return {}
    steps: dict[fx.Node, str] = {}
    node, is_private = first, False
    while (role := _role(region, node, before)) and role not in ADDITIONS:
        if (role == PRODUCT and steps) or (role == "norm" and set(steps.values()) - {"range"}):
            break
        if role not in ("range", "identity"):
            if not is_private and (role not in _KEEP_INPUT or region.is_in_place(node)):
                break
            is_private = True
        steps[before := node] = role
        node = node.next
        while node.op == "get_attr" or READS_SHAPES in node.meta:
            node = node.next
        if role == "round" or list(before.users) != [node]:
            break
    roles = [role for role in steps.values() if role != "identity"]
    if roles[:1] == [PRODUCT]:
        return steps if roles[-1] == "round" else {}
    return steps if len(roles) > 1 or roles in (["gelu"], ["gelu_tanh"], ["silu"]) else {}


def _role(region: Region, node: fx.Node, before: fx.Node) -> str | None:
    module, kind = region.called(node), region.kind(node)
    if module is None and kind in (Kind.RELU, Kind.RELU6):
        return kind.value
    if module is None and kind is Kind.ACTIVATION and len(node.args) == 1:
        name = name_of(node) + ("_tanh" if node.kwargs.get("approximate") == "tanh" else "")
        known = node.kwargs.keys() <= {"approximate", "inplace"} and not isinstance(
            node.kwargs.get("approximate"), fx.Node
        )
        return name if known and name in (*ACTIVATIONS.values(), "gelu_tanh") else None
    if node.kwargs:
        return None
    if node.target in (operator.mul, torch.mul):
        return PRODUCT if len(node.all_input_nodes) == 2 else None
    if node.target in (operator.add, torch.add) or (node.target is iadd and node.args[0] is before):
        # The backward pass keeps the other operand, so that must be a tensor into which nothing writes.
        others = [each for each in node.all_input_nodes if each != before and not each.meta.get("volatile")]
        rounded = any(isinstance(region.called(each), FakeQuantize) for each in others)
        return None if not rounded else "iadd" if node.target is iadd else "add"
    if len(node.args) != 1:
        return None
    if type(module) in NORMS:
        return "norm"
    if isinstance(module, FakeQuantize | RangeObserver):
        return "round" if isinstance(module, FakeQuantize) else "range"
    if isinstance(module, nn.ReLU6) and kind is not Kind.RELU6:
        return None
    if type(module) is nn.Identity or (type(module) is nn.Dropout and not module.p):
        return "identity"
    return ACTIVATIONS.get(type(module))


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
        arguments = module_node(layer), layer.args[0], layer.kwargs.get("source"), _as_tail(steps), feeds_chains
        start = graph.call_function(start_chain, arguments)
    with graph.inserting_after(nodes[-1]):
        finish = graph.call_function(finish_chain, (start, *(each for each in others if each not in nodes)))
    nodes[-1].replace_all_uses_with(finish)
    for node in reversed(nodes):
        node.replace_all_uses_with(start)
        graph.erase_node(node)


def _replace_steps(steps: dict[fx.Node, str]) -> None:
    first, *_ = nodes = list(steps)
    with first.graph.inserting_before(first):
        other = first.args[1:] if steps[first] == PRODUCT else ()
        call = first.graph.call_function(run_tail, (first.args[0], _as_tail(steps), *other))
    nodes[-1].replace_all_uses_with(call)
    for node in reversed(nodes):
        node.graph.erase_node(node)


def _as_tail(steps: dict[fx.Node, str]) -> tuple[tuple[str, fx.Node | None], ...]:
    return tuple(
        (role, step.graph.create_node("get_attr", step.target) if step.op == "call_module" else None)
        for step, role in steps.items()
    )
