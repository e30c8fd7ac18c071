"""Turns the calls of ``fx.wrap`` functions, which a graph does not see into, into modules that can hold quantizers."""

import functools
from collections.abc import Callable

from torch import Tensor, fx, nn

from fxquant.graph.region import Region
from fxquant.graph.untraced.products import Constants, Source, invoke
from fxquant.graph.user_code import is_user_file
from fxquant.utils.modules import join, uncompiled


class PythonCall(nn.Module):
    """Calls a function as untraced code. ``names`` names the arguments that are constants, by position or keyword."""

    def __init__(self, function: Callable[..., object], names: dict[int | str, str]) -> None:
        super().__init__()
        self.function, self.names = function, names

    def forward(self, *args: object, **kwargs: object) -> object:
        def constants() -> Constants:
            given = (*enumerate(args), *kwargs.items())
            return [(x, Source(self.names[key])) for key, x in given if key in self.names and isinstance(x, Tensor)]

        call = functools.partial(self.function, *args, **kwargs)
        return uncompiled(invoke)(self, self.sites, "forward", constants, call)

    def extra_repr(self) -> str:
        return self.function.__name__


def wrap_opaque_functions(
    region: Region, add: Callable[[fx.Node, str, PythonCall], str]
) -> list[tuple[PythonCall, str]]:
    """Replace each such call in a region, and return the new modules with the paths of the modules that call them.

    ``add(node, name, module)`` attaches a module and returns its path.
    """
    wrapped, constants = [], region.constants()
    for node in list(region.graph.nodes):
        code = getattr(node.target, "__code__", None)
        if node.op != "call_function" or code is None or not is_user_file(code.co_filename) or region.op(node):
            continue
        owner = region.owner(node)
        names = {
            key: join(region.path, str(value.target)) if value.op == "get_attr" else join(owner, value.name)
            for key, value in (*enumerate(node.args), *node.kwargs.items())
            if isinstance(value, fx.Node) and value in constants
        }
        call = PythonCall(node.target, names)
        node.op, node.target = "call_module", add(node, f"{node.name}_call", call)
        node.meta.pop("is_wrapped", None)
        wrapped.append((region.fetch(node), owner))
    return wrapped
