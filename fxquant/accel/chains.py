"""The graph that runs: each convolution in one call with the steps that alone read it, which ``nn/chain.py`` may fuse.

    layer -> range observer -> residual addition -> activation -> quantizer

Passes see only the plain graph, with a node for every step.
"""

import operator
from typing import Any

import torch
from torch import fx, nn

from fxquant.accel.activations import NAMES
from fxquant.accel.chain import ADDITIONS, finish_chain, start_chain
from fxquant.accel.layout import use_channels_last
from fxquant.accel.lean import leaner
from fxquant.fake_quantize import FakeQuantize
from fxquant.graph.program import copy_graph, faster_graph
from fxquant.graph.proxy import iadd
from fxquant.graph.region import Region
from fxquant.kinds import Kind
from fxquant.nn import QuantizedLayer
from fxquant.observer import RangeObserver


@faster_graph.lowering
def lower(region: Region) -> fx.Graph:
    """Return a copy of the region's graph that runs channels-last and in fused calls."""
    copy = Region(region.path, region.module, copy_graph(region.graph), bypassed=region.bypassed)
    use_channels_last(copy)
    return grouped(copy) or copy.graph


def grouped(region: Region) -> fx.Graph | None:
    """None if nothing would change."""
    chains: dict[fx.Node, dict[fx.Node, str]] = {}
    taken: set[fx.Node] = set()
    for node in reversed(region.graph.nodes):  # Of two layers that meet in an addition, the later one takes it.
        if _starts_chain(region, node):
            chains[node] = _steps(region, node, taken)
            taken.update(chains[node])
    lean = {node: found for node in region.graph.nodes if node not in taken and (found := leaner(region, node))}
    if not chains and not lean:
        return None
    graph = fx.Graph()
    graph.set_codegen(region.graph._codegen)
    copies: dict[fx.Node, fx.Node] = {}
    ends: dict[fx.Node, tuple[fx.Node, fx.Node]] = {}  # For the addition of a chain: its layer, and its other operand.
    for node in region.graph.nodes:
        if node in chains:
            steps = chains[node]
            last = next(reversed(steps), node)
            coded = steps.get(last) == "round" and all(each in chains and each.args[0] is last for each in last.users)
            modules = tuple(
                (role, graph.create_node("get_attr", step.target) if step.op == "call_module" else None)
                for step, role in steps.items()
            )
            x, source = fx.map_arg((node.args[0], node.kwargs.get("source")), copies.__getitem__)
            layer = graph.create_node("get_attr", node.target)
            copies[last] = graph.call_function(start_chain, (layer, x, source, modules, coded))
            addition = next((step for step, role in steps.items() if role in ADDITIONS), None)
            if addition is None:
                copies[last] = graph.call_function(finish_chain, (copies[last],))
            else:
                ends[addition] = last, next(each for each in addition.all_input_nodes if each not in (node, *steps))
        elif node in ends:
            last, other = ends[node]
            copies[last] = graph.call_function(finish_chain, (copies[last], copies[other]))
        elif node not in taken:
            copies[node] = copy = graph.node_copy(node, copies.__getitem__)
            if node in lean:
                module = graph.create_node("get_attr", node.target) if node.op == "call_module" else None
                copies[node] = graph.call_function(lean[node], (copy, module, *copy.args), dict(copy.kwargs))
    return graph


def _starts_chain(region: Region, node: fx.Node) -> bool:
    plain = node.kwargs.get("channels_last") and node.kwargs.keys() <= {"channels_last", "source", "planned"}
    return bool(plain) and len(node.args) == 1 and isinstance(region.called(node), QuantizedLayer)


def _steps(region: Region, node: fx.Node, taken: set[fx.Node]) -> dict[fx.Node, str]:
    steps: dict[fx.Node, str] = {}
    while len(node.users) == 1 and steps.get(node) != "round":
        (reader,) = node.users
        role = None if reader in taken else _role(region, reader, node)
        if role is None or (role in ADDITIONS and ADDITIONS.keys() & steps.values()):
            break
        steps[node := reader] = role
    return steps


def _role(region: Region, node: Any, before: fx.Node) -> str | None:
    module = region.called(node)
    if module is None and region.kind(node) in (Kind.RELU, Kind.RELU6):
        return region.kind(node).value  # type: ignore[union-attr]
    if node.kwargs:
        return None
    if node.target in (operator.add, torch.add) or (node.target is iadd and node.args[0] is before):
        # The backward pass keeps the other operand, so that must be a tensor into which nothing writes.
        rounded = any(isinstance(region.called(each), FakeQuantize) for each in node.all_input_nodes if each != before)
        return None if not rounded else "iadd" if node.target is iadd else "add"
    if isinstance(module, FakeQuantize | RangeObserver):
        return "round" if isinstance(module, FakeQuantize) else "range"
    if isinstance(module, nn.ReLU6) and region.kind(node) is not Kind.RELU6:
        return None
    return "idle" if type(module) is nn.Identity else NAMES.get(type(module))
