"""Divides a model into traced regions and forwards that stay Python."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import fx, nn

from fxquant.errors import ConfigError
from fxquant.graph.bytecode import is_user_file, reachable_instructions
from fxquant.graph.guards import Reads
from fxquant.graph.norms import canonicalize_norms
from fxquant.graph.ops import module_op
from fxquant.graph.primitives import CONTAINERS, defined_by_torch, is_primitive
from fxquant.graph.proxy import Untraceable
from fxquant.graph.region import Region
from fxquant.graph.sources import replace_graph_modules
from fxquant.graph.traced import TracedModule
from fxquant.graph.tracer import Obstacle, SoundTracer
from fxquant.graph.untraced import PythonCall, PythonForward, ReplacedForward
from fxquant.kinds import Kind
from fxquant.utils.modules import extend, has_hooks, join, plain_attributes, user_class

KeepPython = Callable[[nn.Module, str], str | None]  # Given a module and its path, a reason not to trace it.


@dataclass
class Capture:
    """A model, and how each of its forwards will run."""

    model: nn.Module
    paths: dict[nn.Module, str]
    regions: list[Region] = field(default_factory=list)
    obstacles: dict[nn.Module, Obstacle] = field(default_factory=dict)
    # The forwards that run as Python. Those without an obstacle run only if untraced code bypasses a graph.
    python: list[nn.Module] = field(default_factory=list)
    # What untraced code can reach, and so must go on behaving as it did when called by itself.
    exposed: set[nn.Module] = field(default_factory=set)


def attach(owner: nn.Module, name: str, child: nn.Module) -> str:
    """Add a child to ``owner`` or, if code may count its children, to a descendant. Returns the relative path."""
    host, path = owner, ""
    while _counts_children(host) and (first := next(host.named_children(), None)):
        host, path = first[1], join(path, first[0])
    while name in vars(host) or name in host._modules:
        name = "_" + name
    vars(child)["_inserted"] = True
    host._modules[name] = child.train(owner.training)  # add_module refuses a name that a wrapper passes on.
    return join(path, name)


def _counts_children(module: nn.Module) -> bool:
    if "_graph_root" in vars(module):
        return False
    if isinstance(module, CONTAINERS):
        return True
    listed = reachable_instructions(user_class(module), "forward")
    return not {each.argval for each in listed if isinstance(each.argval, str)}.isdisjoint(
        {"children", "named_children", "_modules"}
    )


def capture(
    model: nn.Module,
    keep_python: KeepPython,
    concrete_args: Mapping[str, Any],
    root_graph: Callable[[nn.Module], fx.Graph] | None = None,
) -> Capture:
    """Trace as much of ``model`` as can be traced soundly. ``model`` is changed, so pass a copy.

    ``root_graph`` replaces the tracer for the root.
    """
    replace_graph_modules(model)
    canonicalize_norms(model)
    found = Capture(model, {module: path for path, module in model.named_modules()})
    explorer = Explorer(found, keep_python)
    if _needs_own_class(model):
        found.exposed.update(model.modules())
    if root_graph is None or model in found.obstacles:
        region, _ = explorer.trace(model, concrete_args)
    else:
        region = explorer.trace_otherwise(model, root_graph)
    explorer.add(region or model)
    if model not in found.exposed:
        vars(model)["_graph_root"] = True
    explorer.list_python()
    return found


class Explorer:
    """Fills a capture, from a root down. The modules in ``prepared`` are called as they are, and not looked into."""

    def __init__(self, found: Capture, keep_python: KeepPython, prepared: Collection[nn.Module] = ()) -> None:
        self.found, self.prepared, self.seen = found, prepared, set(prepared)
        for module, path in found.paths.items():
            if not is_primitive(module) and (reason := keep_python(module, path) or _known_obstacle(module)):
                found.obstacles[module] = Obstacle(reason)

    def _is_leaf(self, module: nn.Module) -> bool:
        return module in self.prepared or is_primitive(module) or has_hooks(module)

    def trace(self, module: nn.Module, concrete_args: Mapping[str, Any]) -> tuple[Region | None, Reads]:
        """Return the region of a module's forward if it can be traced, and in any case what was read in trying."""
        tracer = SoundTracer(module, self._is_leaf, self.found.obstacles)
        graph = self._attempt(module, lambda: tracer.trace_forward(concrete_args))
        if graph is None:
            return None, tracer.reads
        path = self.found.paths[module]
        return Region(path, module, graph, reads=tracer.reads, concrete_args=concrete_args), tracer.reads

    def trace_otherwise(self, model: nn.Module, trace: Callable[[nn.Module], fx.Graph]) -> Region | None:
        if (graph := self._attempt(model, lambda: trace(model))) is None:
            return None
        return Region("", model, graph, reads=Reads.of_all(model), fixed="a custom tracer made the graph")

    def _attempt(self, module: nn.Module, trace: Callable[[], fx.Graph]) -> fx.Graph | None:
        if module in self.found.obstacles:
            return None
        try:
            return trace()
        except ConfigError:
            raise
        except (Exception, Untraceable) as error:
            self.found.obstacles[module] = Obstacle.from_error(error, module)
            return None

    def add(self, forward: Region | nn.Module) -> None:
        """Add a region, or a module whose forward stays Python, and then all that it calls."""
        if isinstance(forward, Region):
            self.seen.add(forward.module)
            self.found.regions.append(forward)
            inner = [called for node in forward.graph.nodes if (called := forward.called(node)) is not None]
        else:
            self.seen.add(forward)
            self.found.exposed.update(forward.modules())
            _keep_written_attributes_live(forward, self.found)
            inner = list(forward.children())
        for module in inner:
            if module not in self.seen and not is_primitive(module):
                self.found.exposed.update(module.modules())
                self.add((self.trace(module, {})[0] if _is_unit(module) else None) or module)

    def list_python(self) -> None:
        found = self.found
        traced = {region.module for region in found.regions}
        for module in found.paths:
            plain = user_class(module).forward in (nn.Module.forward, nn.Sequential.forward)
            has_code = (not plain or "forward" in vars(module)) and not is_primitive(module)
            if has_code and module in found.exposed and module not in traced and not isinstance(module, PythonForward):
                if "forward" in vars(module):
                    vars(module)["_own_forward"] = vars(module).pop("forward")
                found.python.append(module)


def _known_obstacle(module: nn.Module) -> str | None:
    if "forward" in vars(module):
        return "its forward was replaced on the instance"
    if defined_by_torch(module) and not isinstance(module, CONTAINERS):
        return "it is one of torch's composite modules"
    return None


def _needs_own_class(root: nn.Module) -> bool:
    return not TracedModule.can_hold(root) or is_user_file(type(root).__call__.__code__.co_filename)


def _is_unit(module: nn.Module) -> bool:
    """Whether to trace a child of untraced code whole. Such code often walks through a Sequential of blocks."""
    if user_class(module).forward is not nn.Sequential.forward:
        return user_class(module).forward is not nn.Module.forward
    if all(is_primitive(child) for child in module.children()):
        return True
    norms = (module_op(each) for child in module.children() for each in (child, child._modules.get("norm")) if each)
    return any(op and op.kind is Kind.BATCH_NORM for op in norms)


def _keep_written_attributes_live(module: nn.Module, found: Capture) -> None:
    """A graph would bake in an attribute that this forward sets on a module beneath it."""
    written = {
        each.argval for each in reachable_instructions(user_class(module), "forward") if each.opname == "STORE_ATTR"
    }
    if written:
        for inner in module.modules():
            if not is_primitive(inner) and (names := written & plain_attributes(inner).keys()):
                found.obstacles.setdefault(inner, Obstacle(f"a forward above it may set {min(names)!r}"))


def wrap_opaque_functions(
    region: Region, add: Callable[[fx.Node, str, PythonCall], str]
) -> list[tuple[PythonCall, str]]:
    """Turn calls of ``fx.wrap`` functions into modules, which can hold quantizers. Returns each with its owner.

    ``add(node, name, module)`` attaches a module and gives its path.
    """
    wrapped, constants = [], region.constants()
    for node in list(region.graph.nodes):
        code = getattr(node.target, "__code__", None)
        if node.op != "call_function" or code is None or not is_user_file(code.co_filename) or region.op(node):
            continue
        owner = region.owner(node)
        given: Sequence[tuple[Any, Any]] = [*enumerate(node.args), *node.kwargs.items()]
        names = {
            key: join(region.path, str(value.target)) if value.op == "get_attr" else join(owner, value.name)
            for key, value in given
            if isinstance(value, fx.Node) and value in constants
        }
        call = PythonCall(node.target, names)
        node.op, node.target = "call_module", add(node, f"{node.name}_call", call)
        node.meta.pop("is_wrapped", None)
        wrapped.append((region.fetch(node), owner))
    return wrapped


def intercept(module: nn.Module, sites: nn.Module) -> None:
    """Send the products in the Python forward of ``module``, and in its other methods, to ``sites``."""
    path = attach(module, "sites", sites)
    mixin = ReplacedForward if "_own_forward" in vars(module) else PythonForward
    vars(extend(module, mixin))["_sites_path"] = path
