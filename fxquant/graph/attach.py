"""Adds quantizers to the user's modules where the user's code will not stumble over them."""

from torch import nn

from fxquant.graph.ops import CONTAINERS
from fxquant.graph.user_code import CHILD_LISTINGS, names_used
from fxquant.utils.modules import join, user_class


def attach(owner: nn.Module, name: str, child: nn.Module) -> str:
    """Add a child to ``owner``, or to a descendant if code goes through its children. Return the relative path."""
    host, path = owner, ""
    while _lists_children(host) and (first := next(host.named_children(), None)):
        host, path = first[1], join(path, first[0])
    while name in vars(host) or name in host._modules:
        name = "_" + name
    vars(child)["_inserted"] = True
    host._modules[name] = child.train(owner.training)  # add_module refuses a name that a wrapper passes on.
    return join(path, name)


def _lists_children(module: nn.Module) -> bool:
    if "_graph_root" in vars(module):  # Only its graph runs.
        return False
    return isinstance(module, CONTAINERS) or not CHILD_LISTINGS.isdisjoint(names_used(user_class(module), "forward"))
