"""Divides a model into traced regions and forwards that stay Python."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx, nn
from torch.nn.utils import parametrize

from fxquant.errors import ConfigError
from fxquant.graph.bytecode import TORCH, is_user_file, reachable_instructions
from fxquant.graph.chains import grouped
from fxquant.graph.norms import canonicalize_norms
from fxquant.graph.ops import Kind, module_op
from fxquant.graph.proxy import Untraceable
from fxquant.graph.region import Region
from fxquant.graph.traced import Program, TracedForward, TracedModule
from fxquant.graph.tracer import Obstacle, SoundTracer
from fxquant.graph.untraced import PythonCall, PythonForward
from fxquant.utils.modules import extend, has_hooks, join, plain_attributes

_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict)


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

    def finish(self) -> nn.Module:
        """Make each region run its graph, and return the new root."""
        root = self.model
        for region in self.regions:
            if region.module is self.model and self.model not in self.exposed:
                root = TracedModule.over(self.model, region.graph)
            else:
                vars(extend(region.module, TracedForward))["_program"] = Program(region.graph, grouped(region))
        return root


def attach(owner: nn.Module, name: str, child: nn.Module) -> str:
    """Add a child to ``owner`` or, if code may count its children, to a descendant. Returns the relative path."""
    host, path = owner, ""
    while _counts_children(host) and (first := next(host.named_children(), None)):
        host, path = first[1], join(path, first[0])
    while name in vars(host) or name in host._modules:
        name = "_" + name
    host.add_module(name, child.train(owner.training))
    return join(path, name)


def _counts_children(module: nn.Module) -> bool:
    if "_graph_root" in vars(module):
        return False
    if isinstance(module, _CONTAINERS):
        return True
    names = {each.argval for each in reachable_instructions(type(module), "forward") if isinstance(each.argval, str)}
    return not names.isdisjoint({"children", "named_children", "_modules"})


def _defined_by_torch(module: nn.Module) -> bool:
    code = getattr(type(module).forward, "__code__", None)
    overridden = getattr(getattr(type(module), "_conv_forward", None), "__code__", code)
    return all(each is None or each.co_filename.startswith(TORCH) for each in (code, overridden))


def _is_primitive(module: nn.Module) -> bool:
    """Whether a module is one operation, with no layers inside to prepare."""
    if module_op(module) or isinstance(module, torch.jit.ScriptModule | parametrize.ParametrizationList):
        return True
    inner = set(module._modules) - {"parametrizations"}
    return _defined_by_torch(module) and not (inner or isinstance(module, _CONTAINERS) or "forward" in vars(module))


def capture(
    model: nn.Module,
    keep_python: Callable[[nn.Module, str], str | None],
    concrete_args: Mapping[str, Any],
    root_graph: Callable[[nn.Module], fx.Graph] | None = None,
) -> Capture:
    """Trace as much of ``model`` as can be traced soundly. ``model`` is changed, so pass a copy.

    ``keep_python(module, name)`` may give a reason not to trace a module, and ``root_graph`` replaces the tracer
    for the root.
    """
    canonicalize_norms(model)
    found = Capture(model, {module: path for path, module in model.named_modules()})
    for module, path in found.paths.items():
        if not _is_primitive(module) and (reason := keep_python(module, path) or _known_obstacle(module)):
            found.obstacles[module] = Obstacle(reason)
    tracer = SoundTracer(lambda module: _is_primitive(module) or has_hooks(module), found.obstacles)
    seen: set[nn.Module] = set()

    def enter(module: nn.Module) -> None:
        """Prepare a module that is called from outside any graph, or by a graph that does not see into it."""
        is_root = module is model
        if module in seen or (_is_primitive(module) and not is_root):
            return
        seen.add(module)
        if not is_root or _needs_own_class(module):
            found.exposed.update(module.modules())
        graph = None
        if module not in found.obstacles and (is_root or _is_unit(module)):
            try:
                custom = root_graph if is_root else None
                graph = custom(module) if custom else tracer.trace_region(module, concrete_args if is_root else {})
            except ConfigError:
                raise
            except (Exception, Untraceable) as error:
                found.obstacles[module] = Obstacle.from_error(error, module)
        if graph is None:
            found.exposed.update(module.modules())
            _keep_written_attributes_live(module, found)
            inner = list(module.children())
        else:
            region = Region(found.paths[module], module, graph)
            found.regions.append(region)
            inner = [called for node in graph.nodes if (called := region.called(node)) is not None]
        for each in inner:
            enter(each)

    enter(model)
    if model not in found.exposed:
        vars(model)["_graph_root"] = True
    traced = {region.module for region in found.regions}
    for module in found.paths:
        has_code = type(module).forward not in (nn.Module.forward, nn.Sequential.forward) or "forward" in vars(module)
        if module in found.exposed and module not in traced and has_code and not _is_primitive(module):
            if "forward" in vars(module):
                vars(module)["_own_forward"] = vars(module).pop("forward")
            found.python.append(module)
    return found


def _known_obstacle(module: nn.Module) -> str | None:
    if "forward" in vars(module):
        return "its forward was replaced on the instance"
    if _defined_by_torch(module) and not isinstance(module, _CONTAINERS):
        return "it is one of torch's composite modules"
    return None


def _needs_own_class(root: nn.Module) -> bool:
    return not TracedModule.can_hold(root) or is_user_file(type(root).__call__.__code__.co_filename)


def _is_unit(module: nn.Module) -> bool:
    """Whether to trace a child of untraced code whole. Such code often walks through a Sequential of blocks."""
    if type(module).forward is not nn.Sequential.forward:
        return type(module).forward is not nn.Module.forward
    if all(_is_primitive(child) for child in module.children()):
        return True
    norms = (module_op(each) for child in module.children() for each in (child, child._modules.get("norm")) if each)
    return any(op and op.kind is Kind.BATCH_NORM for op in norms)


def _keep_written_attributes_live(module: nn.Module, found: Capture) -> None:
    """A graph would bake in an attribute that this forward sets on a module beneath it."""
    written = {each.argval for each in reachable_instructions(type(module), "forward") if each.opname == "STORE_ATTR"}
    if written:
        for inner in module.modules():
            if not _is_primitive(inner) and (names := written & plain_attributes(inner).keys()):
                found.obstacles.setdefault(inner, Obstacle(f"a forward above it may set {min(names)!r}"))


def wrap_opaque_functions(region: Region) -> list[tuple[PythonCall, str]]:
    """Turn calls of ``fx.wrap`` functions into modules, which can hold quantizers. Returns each with its owner."""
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
        node.op, node.target = "call_module", attach(region.module, f"{node.name}_call", call)
        node.meta.pop("is_wrapped", None)
        wrapped.append((call, owner))
    return wrapped


def intercept(module: nn.Module, sites: nn.Module) -> None:
    """Send the products in the Python forward of ``module``, and in its other methods, to ``sites``."""
    path = attach(module, "sites", sites)
    vars(extend(module, PythonForward))["_sites_path"] = path
