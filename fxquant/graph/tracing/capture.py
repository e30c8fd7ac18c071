"""Divides a model into traced regions and forwards that stay Python.

The root is traced first. A child that cannot be traced becomes a call in its parent's graph, and each of that child's
own children is then tried as the root of another region.
"""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field

from torch import fx, nn

from fxquant.errors import ConfigError
from fxquant.graph import cpython
from fxquant.graph.cpython import Untraceable
from fxquant.graph.ops import CONTAINERS, defined_by_torch, is_primitive, module_op
from fxquant.graph.region import Reads, Region
from fxquant.graph.tracing.foreign_norms import canonicalize_norms
from fxquant.graph.tracing.graph_modules import replace_graph_modules
from fxquant.graph.tracing.soundness import Obstacle
from fxquant.graph.tracing.tracer import SoundTracer
from fxquant.graph.untraced.mixins import PythonForward
from fxquant.graph.user_code import is_user_file, reachable_code
from fxquant.kinds import Kind
from fxquant.nn.stored import StoredWeights
from fxquant.utils.modules import has_hooks, plain_attributes, user_class

KeepPython = Callable[[nn.Module, str], str | None]  # Given a module and its path, returns a reason not to trace it.
Trace = Callable[[nn.Module], fx.Graph]


@dataclass
class Capture:
    """A model, and how each of its forwards will run."""

    model: nn.Module
    paths: dict[nn.Module, str]
    regions: list[Region] = field(default_factory=list)
    obstacles: dict[nn.Module, Obstacle] = field(default_factory=dict)
    # The forwards that run as Python. Those without an obstacle run only if untraced code bypasses a graph.
    python: list[nn.Module] = field(default_factory=list)
    # The modules that untraced code can reach. Each must go on behaving as it did when it is called by itself.
    exposed: set[nn.Module] = field(default_factory=set)


def capture(
    model: nn.Module, keep_python: KeepPython, concrete_args: Mapping[str, object], trace_root: Trace | None = None
) -> Capture:
    """Trace as much of ``model`` as can be traced soundly. ``model`` is changed, so pass a copy.

    ``trace_root`` replaces the tracer for the root.
    """
    replace_graph_modules(model)
    canonicalize_norms(model)
    found = Capture(model, {module: path for path, module in model.named_modules()})
    explorer = Explorer(found, keep_python)
    if not _can_be_graph_module(model):
        found.exposed.update(model.modules())
    region = None
    if trace_root is None:
        region, _ = explorer.trace(model, concrete_args)
    elif (graph := explorer.attempt(model, trace_root)) is not None:
        region = Region("", model, graph, reads=Reads.of_all(model))
        region.why_not_retraceable = "a custom tracer made the graph"
    explorer.add(region or model)
    if model not in found.exposed:
        vars(model)["_graph_root"] = True
    explorer.list_python()
    return found


class Explorer:
    """Fills a capture, from a root down. The modules in ``prepared`` are called as they are, and not traced into."""

    def __init__(self, found: Capture, keep_python: KeepPython, prepared: Collection[nn.Module] = ()) -> None:
        self.found, self.prepared, self.seen = found, prepared, set(prepared)
        for module, path in found.paths.items():
            if not is_primitive(module) and (reason := keep_python(module, path) or _known_obstacle(module)):
                found.obstacles[module] = Obstacle(reason)

    def _is_leaf(self, module: nn.Module) -> bool:
        return module in self.prepared or is_primitive(module) or has_hooks(module)

    def trace(self, module: nn.Module, concrete_args: Mapping[str, object]) -> tuple[Region | None, Reads]:
        """Return the region of a module's forward if it can be traced, and in any case what was read in trying."""
        tracer = SoundTracer(module, self._is_leaf, self.found.obstacles)
        graph = self.attempt(module, lambda _: tracer.trace_forward(concrete_args))
        if graph is None:
            return None, tracer.reads
        path = self.found.paths[module]
        return Region(path, module, graph, reads=tracer.reads, concrete_args=concrete_args), tracer.reads

    def attempt(self, module: nn.Module, trace: Trace) -> fx.Graph | None:
        """Return ``trace(module)``, or record the obstacle and return None."""
        if module in self.found.obstacles:
            return None
        try:
            return trace(module)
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
            inner = forward.called_modules()
        else:
            self.seen.add(forward)
            self.found.exposed.update(forward.modules())
            self._refuse_assigned_modules(forward)
            inner = list(forward.children())
        for module in inner:
            if module not in self.seen and not is_primitive(module):
                self.found.exposed.update(module.modules())
                self.add((self.trace(module, {})[0] if _is_traced_whole(module) else None) or module)

    def _refuse_assigned_modules(self, module: nn.Module) -> None:
        """Keep in Python the modules under ``module`` that have an attribute which its forward may set."""
        assigned = set().union(*map(cpython.assigned_attributes, reachable_code(user_class(module), "forward")))
        for inner in module.modules() if assigned else ():
            if not is_primitive(inner) and (names := assigned & plain_attributes(inner).keys()):
                self.found.obstacles.setdefault(inner, Obstacle(f"a forward above it may set {min(names)!r}"))

    def list_python(self) -> None:
        """Fill ``found.python``, once all regions have been added."""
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
    if isinstance(module, StoredWeights):
        return "its own code reads weights that are stored as integers"
    if defined_by_torch(module) and not isinstance(module, CONTAINERS):
        return "it is one of torch's composite modules"
    return None


def _can_be_graph_module(root: nn.Module) -> bool:
    """Return whether a model has no ``__call__`` of its own, and uses none of the names that GraphModule needs."""
    clashes = any(hasattr(root, name) for name in ("graph", "code", "meta"))
    return not clashes and not is_user_file(type(root).__call__.__code__.co_filename)


def _is_traced_whole(module: nn.Module) -> bool:
    """Return whether to trace a child of untraced code whole. Such code often walks through a Sequential of blocks."""
    if user_class(module).forward is not nn.Sequential.forward:
        return user_class(module).forward is not nn.Module.forward
    if all(is_primitive(child) for child in module.children()):
        return True
    norms = (module_op(each) for child in module.children() for each in (child, child._modules.get("norm")) if each)
    return any(op and op.kind is Kind.BATCH_NORM for op in norms)
