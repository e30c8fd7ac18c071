"""Gives a graph one spelling for each thing, without changing what it computes."""

from torch import fx

from fxquant.graph.region import Region
from fxquant.kinds import Kind


def simplify(region: Region) -> None:
    """Give the operands of known operations by position, and remove identities and unused reads."""
    for node in region.graph.nodes:
        if node.kwargs and (op := region.op(node)):
            args, kwargs = op.positional(node.args, node.kwargs)
            node.args, node.kwargs = tuple(args), kwargs
    for node in region.nodes_of(Kind.IDENTITY):
        if node.args and isinstance(node.args[0], fx.Node):
            node.replace_all_uses_with(node.args[0])
            region.graph.erase_node(node)
    remove_unused_reads(region)


def remove_unused_reads(region: Region) -> None:
    """Drop attribute and shape reads that nothing uses. Other dead nodes may draw numbers or update BN."""
    for node in reversed(region.graph.nodes):
        if not node.users and (node.op == "get_attr" or region.kind(node) is Kind.METADATA):
            region.graph.erase_node(node)
