"""Makes in-place operations visible in the graph.

After ``a.add_(b)``, later nodes that read ``a`` are made to read the add: it is the same tensor. If ``a`` was new
and nothing else reads it, the add is then an ordinary operation. Otherwise all that may share its memory is
*volatile*: a quantized copy of such a tensor can go stale, and a write must reach the tensor and not the copy.
"""

from torch import Tensor, fx

from fxquant.graph.ops import IN_PLACE_OPERATORS, ITEM_ASSIGNMENTS
from fxquant.graph.region import Region
from fxquant.kinds import ALIASING
from fxquant.utils.groups import Groups


def resolve_in_place(region: Region) -> None:
    """Redirect the readers of tensors that are written in place, and set ``region.volatile``."""
    position = {node: index for index, node in enumerate(region.graph.nodes)}
    memory: Groups[fx.Node] = Groups()
    private: set[fx.Node] = set()  # Nodes whose memory no earlier node can see.
    written: list[fx.Node] = []
    for node in region.graph.nodes:
        kind = region.kind(node)
        target = node.kwargs.get("out", node.args[0] if node.args and region.is_in_place(node) else None)
        if isinstance(target, fx.Node):
            # "a += b" leaves a number or a tuple as it was, and an item assignment returns nothing.
            same = node.target not in IN_PLACE_OPERATORS or region.is_tensor(target)
            if same and node.target not in ITEM_ASSIGNMENTS:
                for user in [user for user in target.users if position[user] > position[node]]:
                    user.replace_input_with(target, node)
            if target in private and region.readers(target) == [node]:
                private.add(node)
            else:
                memory.join(node, target)
                written.append(target)
        elif kind in ALIASING:
            for source in region.operands(node):
                memory.join(node, source)
                if source in private and region.readers(source) == [node] and region.is_tensor(node):
                    private.add(node)
        elif kind is None:
            for source in node.all_input_nodes if node.op != "output" else ():
                memory.join(node, source)
        else:
            private.add(node)
    changing = {memory.find(node) for node in written}
    # Each read of an attribute is a node of its own.
    attributes = {node.target for node in position if node.op == "get_attr" and memory.find(node) in changing}
    changing |= {memory.find(node) for node in position if node.op == "get_attr" and node.target in attributes}
    region.volatile = {node for node in position if memory.find(node) in changing}


def snapshot(x: object) -> object:
    """Return a copy of a volatile tensor."""
    return x.clone() if isinstance(x, Tensor) else x
