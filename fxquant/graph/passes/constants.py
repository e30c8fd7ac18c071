"""Computes the nodes that depend on parameters and buffers alone."""

import functools

from torch import Tensor, fx
from torch.fx.node import Argument

from fxquant.graph.ops import CASTS
from fxquant.graph.region import Region
from fxquant.utils.modules import evaluating


def constant_values(region: Region, wanted: list[fx.Node]) -> dict[fx.Node, Tensor]:
    """Return the present value, in eval mode, of each of ``wanted`` that is a constant float tensor."""
    constants = region.constants()

    @functools.cache
    def value(node: fx.Node) -> Argument:
        if node.op == "get_attr":
            return region.fetch(node)
        if node.op == "call_method" and node.target in CASTS:
            return value(node.all_input_nodes[0])
        args, kwargs = fx.map_arg((node.args, node.kwargs), value)
        if node.op == "call_method":
            return getattr(args[0], str(node.target))(*args[1:], **kwargs)
        return (region.called(node) or node.target)(*args, **kwargs)  # type: ignore[operator]

    wanted = [node for node in wanted if node in constants]
    if not wanted:
        return {}
    with evaluating(region.module):
        return {node: x for node in wanted if isinstance(x := value(node), Tensor) and x.is_floating_point()}
