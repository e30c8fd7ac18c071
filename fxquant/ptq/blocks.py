"""Cuts a graph into blocks that can be run, and fitted, one at a time.

A block is a run of consecutive nodes. It takes every value that is alive at its start and gives every one that is
read later, so any topology works. It ends where no more tensors are alive than at its start: after a residual join,
or after some plain layers. One that finds no such place ends at a limit.
"""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import fx, nn

from fxquant.fake_quantize import FakeQuantize
from fxquant.graph.program import Program, lowered
from fxquant.graph.region import Region
from fxquant.kinds import Kind
from fxquant.nn import QuantizedWeights

_PLAIN_LAYERS, _MOST_LAYERS = 3, 8


@dataclass(frozen=True)
class Block:
    """``run(module, *inputs)`` gives the values named in ``outputs``. One without ``layers`` is not fitted."""

    layers: tuple[str, ...]
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    expired: tuple[str, ...]  # The inputs that no later block reads.
    run: Callable[..., tuple[Any, ...]]


def find_blocks(region: Region, single_layers: bool) -> list[Block]:
    nodes = [node for node in region.graph.nodes if node.op not in ("placeholder", "output")]
    position = {node: index for index, node in enumerate(nodes)}
    last_read = {n: max((position.get(user, len(nodes)) for user in n.users), default=-1) for n in region.graph.nodes}
    constants = region.constants()
    change = [0] * (len(nodes) + 2)
    for node, last in last_read.items():
        incidental = node in constants or region.kind(node) is Kind.METADATA
        if not incidental and last >= 0:
            change[position.get(node, -1) + 1] += 1
            change[last + 1] -= 1
    alive = list(itertools.accumulate(change))  # How many tensors are alive just before each node.

    def holds_layers(node: fx.Node) -> bool:
        module = region.called(node)
        return module is not None and any(isinstance(each, QuantizedWeights) for each in module.modules())

    def is_layer(node: fx.Node) -> bool:
        return isinstance(region.called(node), QuantizedWeights)

    cuts, layers, branched = [0], 0, False
    for index, node in enumerate(nodes):
        if holds_layers(node) and not is_layer(node):  # Python code, whose layers are fitted as it reaches them.
            cuts, layers, branched = [*cuts, index, index + 1], 0, False
            continue
        # A block starts with the quantizer of its first layer's input, so that it learns that scale.
        if layers and isinstance(region.called(node), FakeQuantize) and any(map(is_layer, node.users)):
            narrow = alive[index] <= alive[cuts[-1]]
            forks = len(region.readers(node)) > 1 or last_read[node.args[0]] > index
            if single_layers or layers >= _MOST_LAYERS or (narrow and (branched or forks or layers >= _PLAIN_LAYERS)):
                cuts, layers, branched = [*cuts, index], 0, False
        layers += is_layer(node)
        branched |= alive[index] > alive[cuts[-1]] and region.kind(node) in (Kind.ADD, Kind.CONCAT)

    def block(start: int, end: int) -> Block:
        own = nodes[start:end]
        inputs = dict.fromkeys(each for node in own for each in node.all_input_nodes if position.get(each, -1) < start)
        outputs = [node for node in own if last_read[node] >= end]
        graph = fx.Graph()
        copies = {node: graph.placeholder(f"input_{number}") for number, node in enumerate(inputs)}
        for node in own:
            copies[node] = graph.node_copy(node, copies.__getitem__)
        graph.output(tuple(copies[node] for node in outputs))
        return Block(
            tuple(region.owner(node) for node in own if is_layer(node)),
            tuple(node.name for node in inputs),
            tuple(node.name for node in outputs),
            tuple(node.name for node in inputs if last_read[node] < end),
            Program(graph, lowered(Region(region.path, region.module, graph))).run,
        )

    return [block(start, end) for start, end in itertools.pairwise([*cuts, len(nodes)]) if start < end]


def forward_by_blocks(region: Region, blocks: list[Block], step: Callable[[Block, tuple[Any, ...]], Any]) -> Any:
    """A function that does what the region's forward does, and has ``step(block, inputs)`` run each block."""
    graph, result = fx.Graph(), region.graph.output_node().args[0]
    placeholders = {node.name: graph.node_copy(node) for node in region.graph.find_nodes(op="placeholder")}
    graph.output(placeholders)
    bind, nothing = Program(graph).run, nn.Module()

    def forward(*args: Any, **kwargs: Any) -> Any:
        values = dict(bind(nothing, *args, **kwargs))
        for block in blocks:
            inputs = tuple(values.pop(name) if name in block.expired else values[name] for name in block.inputs)
            values.update(zip(block.outputs, step(block, inputs), strict=True))
            del inputs
        return _thawed(fx.map_arg(result, lambda node: values[node.name]))

    return forward


def _thawed(value: Any) -> Any:
    """fx's immutable lists and dicts as the plain ones that generated code would return."""
    if isinstance(value, dict):
        return {key: _thawed(item) for key, item in value.items()}
    return [_thawed(item) for item in value] if isinstance(value, list) else value
