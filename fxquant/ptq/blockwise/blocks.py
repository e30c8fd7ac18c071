"""Cuts a graph into blocks that can be run, and fitted, one at a time.

A block is a run of consecutive nodes. It takes the earlier values that it reads and gives every value that is read
later, so any topology works. It ends where no more tensors are alive than at its start: after a residual join, or
after three plain layers. If it finds no such place, it ends after eight layers.
"""

import itertools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial

from torch import fx, nn

from fxquant.fake_quantize import FakeQuantize
from fxquant.graph.program import Program, lowered
from fxquant.graph.region import Region
from fxquant.graph.sync.install import regions_of
from fxquant.graph.untraced.products import paused
from fxquant.kinds import Kind
from fxquant.nn import QuantizedWeights
from fxquant.nn.interception import overriding
from fxquant.utils.autocast import Autocast, autocasting, current_autocast

Values = tuple[object, ...]
_PLAIN_LAYERS, _MOST_LAYERS = 3, 8


@dataclass(frozen=True)
class Block:
    """``run(module, *inputs)`` gives the values named in ``outputs``. One without ``layers`` is not fitted."""

    layers: tuple[str, ...]
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    expired: tuple[str, ...]  # The inputs that no later block reads.
    run: Callable[..., Values]


@contextmanager
def running_by_blocks(
    model: nn.Module, single_layers: bool, handle: Callable[[Block, Callable[..., Values], Values], Values]
) -> Iterator[list[Block]]:
    """Yield the blocks of the model's graphs. Meanwhile ``handle(block, run, inputs)`` gives the results of each."""

    def run(module: nn.Module, block: Block, autocast: Autocast, *inputs: object) -> Values:
        with paused(), autocasting(autocast):
            return block.run(module, *inputs)

    def each_block(module: nn.Module, block: Block, inputs: Values) -> Values:
        return handle(block, partial(run, module, block, current_autocast()), inputs)

    with ExitStack() as stack:
        found: list[Block] = []
        for region in regions_of(model):
            blocks = find_blocks(region, single_layers)
            shared = {name for block in blocks for name in block.inputs}
            # A write into a tensor that other blocks read would be lost or repeated, so layers then go one by one.
            if not any(n.all_input_nodes[0].name in shared for n in region.graph.nodes if region.is_in_place(n)):
                found += blocks
                forward = forward_by_blocks(region, blocks, partial(each_block, region.module))
                stack.enter_context(overriding(region.module, "forward", forward))
        yield found


def find_blocks(region: Region, single_layers: bool) -> list[Block]:
    """Return the blocks of one graph, in order. With ``single_layers``, each has one layer at most."""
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


def forward_by_blocks(
    region: Region, blocks: list[Block], run_block: Callable[[Block, Values], Values]
) -> Callable[..., object]:
    """Return a function that does what the region's forward does, and has ``run_block`` run each block."""
    first, last, output = fx.Graph(), fx.Graph(), region.graph.output_node()
    first.output({node.name: first.node_copy(node) for node in region.graph.find_nodes(op="placeholder")})
    returned = {node: last.placeholder(f"result_{index}") for index, node in enumerate(output.all_input_nodes)}
    last.output(fx.map_arg(output.args[0], returned.__getitem__))
    bind_arguments, nest_results = Program(first).run, Program(last).run

    def forward(*args: object, **kwargs: object) -> object:
        values = dict(bind_arguments(region.module, *args, **kwargs))
        for block in blocks:
            inputs = tuple(values.pop(name) if name in block.expired else values[name] for name in block.inputs)
            values.update(zip(block.outputs, run_block(block, inputs), strict=True))
            del inputs
        return nest_results(region.module, *(values[node.name] for node in returned))

    return forward
