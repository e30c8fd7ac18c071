"""Decides, call by call, what a traced module runs, so that what is done to it after preparing takes effect.

- As long as nothing has changed, that is the region's graph.
- If an attribute or a child has changed, the region is planned again first, and keeps the quantizers that still fit.
- A hook, or the call of a part or of a method, gets a variant of the graph (see ``variants.py``).
- Code that can no longer be traced runs as Python, and each part that it calls runs its variant.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import fx, nn
from torch.fx.node import Argument
from torch.nn.modules import module as torch_module

from fxquant.errors import ConfigError
from fxquant.graph.cpython import Untraceable
from fxquant.graph.ops import is_primitive, module_op
from fxquant.graph.origin import origin_of, origins_in
from fxquant.graph.program import Program, lowered
from fxquant.graph.region import Reads, Region
from fxquant.graph.sync.guards import Guards
from fxquant.graph.sync.variants import WHOLE, Arguments, Scope, Transplant, is_product, quantized_steps
from fxquant.graph.tracing.soundness import Obstacle
from fxquant.graph.tracing.tracer import Args, Kwargs, SoundTracer
from fxquant.graph.untraced.products import in_untraced_code, paused
from fxquant.nn.layer import QuantizedLayer
from fxquant.utils.logger import logger
from fxquant.utils.lowering import expect_hidden_writes
from fxquant.utils.modules import CALL_HOOKS, has_hooks, is_inserted, join, own_modules, uncompiled, user_class

_CHANGING = threading.RLock()
_MOST_VARIANTS = 1024
_REMEDY = "Make the change in the float model, and prepare that."


class _Entered(NamedTuple):
    """The region whose variant or Python code is running, and the module that a variant is calling, if any."""

    live: "LiveRegion"
    root: nn.Module
    module: nn.Module | None = None
    scope: Scope | None = None


class _Thread(threading.local):
    entered: _Entered | None = None


_thread = _Thread()


@contextmanager
def _entering(entered: _Entered) -> Iterator[None]:
    outer, _thread.entered = _thread.entered, entered
    try:
        yield
    finally:
        _thread.entered = outer


def call_with_hooks(module: nn.Module, label: str, number: int | None, /, *args: object, **kwargs: object) -> object:
    """Call a module with its hooks, and tell it which of its calls in the region's graph this is."""
    assert _thread.entered is not None
    with _entering(_thread.entered._replace(module=module, scope=Scope(label, "forward", number))):
        expect_hidden_writes()
        result = nn.Module.__call__(module, *args, **kwargs)  # A __call__ of the user's is part of the caller's graph.
        expect_hidden_writes()
        return result


def call_unhooked(layer: nn.Module, /, *args: object, **kwargs: object) -> object:
    """Run a layer whose hooks are running already."""
    return type(layer).forward(layer, *args, **kwargs)


@dataclass(frozen=True)
class Link:
    """Leads from a module to its region. An ``exposed`` module also has quantizers for calls from untraced code."""

    live: "LiveRegion"
    label: str
    exposed: bool

    def serves(self, module: nn.Module) -> bool:
        """Return whether a call of the module is to use the region's quantizers."""
        if not self.exposed:
            return True
        if torch.compiler.is_dynamo_compiling():
            return False
        if _thread.entered is not None and not in_untraced_code():
            return _thread.entered.live is self.live or is_called_by_variant(module)
        layers = (each for each in module.modules() if isinstance(each, QuantizedLayer))
        return not (
            in_untraced_code()
            or self.live.why_not_retraceable
            or any(each.sites and each.sites._modules for each in layers)
        )

    def quantizers(self) -> dict[str, nn.Module]:
        """Return what was inserted at the tensors that the module reads and writes, by its name in the region."""
        self.live.refresh()
        region = self.live.region
        steps = [
            node
            for node in region.graph.nodes
            if (origin := origin_of(node)) and self.label in (origin.module, *(call.module for call in origin.calls))
        ]
        near = (each for node in steps for each in (node, *node.all_input_nodes, *node.users))
        return {str(node.target): region.fetch(node) for node in near if is_inserted(region.called(node))}

    def call(self, module: nn.Module, method: str, args: Args, kwargs: Kwargs) -> object:
        """Run a method of the module with the region's quantizers."""
        return uncompiled(self._call)(module, method, args, kwargs)

    def _call(self, module: nn.Module, method: str, args: Args, kwargs: Kwargs) -> object:
        entered = _thread.entered
        if entered is not None and entered.scope is not None and method == "forward" and is_called_by_variant(module):
            return entered.live.run_variant(entered.root, entered.scope, args, kwargs, alone=False)
        root = entered.root if entered is not None and entered.live is self.live else self.live.root
        if vars(module).get("_live") is self.live:
            root = module
        if entered is None:
            self.live.refresh()
        link = vars(module).get("_link")  # Planning again may have moved the module, or left it out.
        if link is None or vars(link.live.modules.get(link.label, root)).get("_link") is not link:
            raise ConfigError(
                f"This {type(module).__name__} is no longer part of the prepared model that holds its quantizers. "
                "Take it from the float model."
            )
        return self.live.run_variant(root, Scope(link.label, method), args, kwargs, alone=True)


def is_called_by_variant(module: nn.Module) -> bool:
    """Return whether the running call of ``module`` comes from ``call_with_hooks``."""
    entered = None if torch.compiler.is_dynamo_compiling() else _thread.entered
    return entered is not None and entered.module is not None and vars(entered.module) is vars(module)


@dataclass
class _Variant:
    program: Program | None  # None if the code runs as Python.
    guards: Guards


class LiveRegion:
    """A region of a prepared model, which follows changes. It calls ``plan_again`` to be brought up to date."""

    program: Program
    modules: dict[str, nn.Module]  # The user's modules that the graph covers, by their paths when it was planned.
    opaque: set[nn.Module]  # Those that it calls without seeing into them.
    inlined: list[nn.Module]  # Those whose hooks it may skip, since it inlines or fuses their calls.
    norms: dict[str, str]  # For each layer with a BN folded in, the path of that BN.

    def __init__(self, region: Region, plan_again: Callable[["LiveRegion"], None]) -> None:
        self.root, self.path, self.plan_again = region.module, region.path, plan_again
        self.concrete_args = dict(region.concrete_args)
        self.why_not_retraceable = region.why_not_retraceable
        self.shared = False  # Whether another region calls one of its layers too.
        self.lent: set[nn.Module] = set()  # Its modules that another region has planned since.
        self.changed = False  # Whether the model has changed in a way that cannot be planned.
        self._variants: dict[object, _Variant] = {}
        self._dynamic_arguments: dict[Scope, frozenset[int | str]] = {}
        self._warned: set[Scope] = set()
        self._planning = False
        self.guards = Guards(Reads())

    def install(self, region: Region) -> None:
        """Make a finished graph the one that this region runs."""
        self.program = Program(region.graph, lowered(region))
        called = region.called_modules()
        self.opaque = {each for each in called if not is_inserted(each) and (has_hooks(each) or not is_primitive(each))}
        self.modules = own_modules(self.root, self.opaque)
        labels = {module: path for path, module in self.modules.items()}
        self.inlined = [
            module
            for path, module in self.modules.items()
            if path and module not in self.opaque and not has_hooks(module) and module in region.reads.called
            if "forward" not in vars(module)
        ]
        layers = {path: each for path, each in self.modules.items() if isinstance(each, QuantizedLayer)}
        self.norms = {path: labels[layer.bn] for path, layer in layers.items() if layer.bn in labels}
        self.changed = False
        self.reset_guards(region.reads)

    def reset_guards(self, reads: Reads) -> None:
        """Guard the model as it is now, and forget all variants."""
        modules = own_modules(self.root, self.opaque).values()
        parents = [each for each in modules if each not in self.opaque and not is_primitive(each)]
        self.guards = Guards(reads, parents, [each for each in modules if module_op(each) and each in reads.called])
        self._variants, self._dynamic_arguments = {}, {}

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_variants": {}}

    @property
    def region(self) -> Region:
        return Region(self.path, self.root, self.program.graph, bypassed=set(self.inlined))

    def refresh(self) -> None:
        """Plan the region again if the model has changed."""
        if self.guards.change() is None:
            return
        with _CHANGING, torch.inference_mode(False), paused():
            if self._planning or (change := self.guards.change()) is None:
                return
            paths: dict[object, str] = {module: join(self.path, path) for path, module in self.modules.items()}
            name = join(paths.get(change[0], ""), change[1].replace("_modules", ""))
            if reason := self.why_not_retraceable or (self.shared and "two traced forwards share a layer"):
                raise ConfigError(f"{name!r} has changed, which cannot take effect because {reason}. {_REMEDY}")
            _refuse_in_export()
            self._planning = True
            try:
                self.plan_again(self)
            finally:
                self._planning = False

    def hooked(self) -> list[nn.Module]:
        """Return the modules that have got a hook since the region was planned."""
        if (
            torch_module._global_forward_hooks
            or torch_module._global_forward_pre_hooks
            or torch_module._global_backward_hooks
            or torch_module._global_backward_pre_hooks
        ) and not self.why_not_retraceable:
            return self.inlined
        found = [each for each in self.inlined if has_hooks(each) or "forward" in each.__dict__]
        found = [each for each in found if not _only_computes_weight(each)]
        return [each for each in found if not (self.why_not_retraceable and self._is_called_as_written(each))]

    def _is_called_as_written(self, module: nn.Module) -> bool:
        """Return whether the graph calls a module just as the user's code does."""
        region = self.region
        calls = [node for node in region.graph.nodes if region.called(node) is module]
        nodes = (node for origin, node in origins_in(region.graph) if self.modules.get(origin.module) is module)
        return bool(calls) and not any(node.meta.get("fused") for node in calls) and None not in nodes

    def run(self, root: nn.Module, args: Args, kwargs: Kwargs) -> object:
        """Run the forward of ``root``, which is the region's module or a replica of it."""
        if self.guards.change() is not None:
            uncompiled(self.refresh)()
        if not torch.compiler.is_compiling() and root is not self.root:
            self._accept_copy(root)
        if self.changed or self.hooked():
            return uncompiled(self.run_variant)(root, WHOLE, args, kwargs, alone=False)
        with paused():
            return self.program.run(root, *args, **kwargs)

    def _accept_copy(self, root: nn.Module) -> None:
        """Make a replica or a shallow copy of the region's module fit to run the graph, or raise."""
        if vars(root).get("_is_replica"):  # DataParallel copies only registered children.
            for layer, norm in self.norms.items():
                if not self.changed and (replica := root.get_submodule(layer)).bn is not None:
                    vars(replica)["bn"] = root.get_submodule(norm)
        elif not self.guards.hold_for_copy(self.root, root):
            raise ConfigError("An attribute was changed on a shallow copy of a prepared model. Use copy.deepcopy.")

    def run_variant(self, root: nn.Module, scope: Scope, args: Args, kwargs: Kwargs, alone: bool) -> object:
        """Run the code of ``scope``. It is ``alone`` unless a variant of the code around it is the caller."""
        module, hooked = self.modules[scope.module], self.hooked()
        if self.why_not_retraceable:
            name = next((path for path, each in self.modules.items() if each in hooked), scope.module)
            what = f"A hook on {join(self.path, name)!r}" if scope == WHOLE else f"A call of {self._name(scope)!r}"
            raise ConfigError(f"{what} cannot work because {self.why_not_retraceable}. {_REMEDY}")
        arguments = None if scope == WHOLE else Arguments(args, kwargs, self._dynamic(scope))
        key = scope, alone, arguments and arguments.key, tuple(map(id, hooked))
        variant = self._variants.get(key)
        with paused():
            if variant is None or variant.guards.change() is not None:
                _refuse_in_export()
                with _CHANGING, torch.inference_mode(False):
                    if len(self._variants) >= _MOST_VARIANTS:
                        self._variants.clear()
                    variant = self._variants[key] = self._make_variant(scope, arguments, set(hooked) - {module}, alone)
            with _entering(_Entered(self, root)):
                if variant.program is None:
                    if root is not self.root:
                        module = root.get_submodule(next(p for p, m in self.root.named_modules() if m is module))
                    return getattr(user_class(module), scope.method)(module, *args, **kwargs)
                if arguments is None:
                    return variant.program.run(root, *args, **kwargs)
                return variant.program.run(root, *arguments.inputs)

    def _name(self, scope: Scope) -> str:
        return join(self.path, scope.module, "" if scope.method == "forward" else scope.method) or "the model"

    def _dynamic(self, scope: Scope) -> frozenset[int | str]:
        """Return the arguments that the region's graph computes for a call, such as sizes."""
        if scope not in self._dynamic_arguments:
            calls = {call for origin, _ in origins_in(self.program.graph) for call in origin.calls}
            self._dynamic_arguments[scope] = frozenset(
                key for each in calls if scope.is_call(each) for key in each.dynamic
            )
        return self._dynamic_arguments[scope]

    def _make_variant(self, scope: Scope, arguments: Arguments | None, hooked: set[nn.Module], alone: bool) -> _Variant:
        """Trace ``scope`` again, with the ``hooked`` modules as calls, and give it the region's quantizers."""
        labels = {module: label for label, module in self.modules.items()}
        present = own_modules(self.root, self.opaque).values()
        obstacles = {each: Obstacle("") for each in present if "forward" in vars(each) and each is not self.root}
        # A module that is new may have been made to run in any way, so it is called as it is.
        not_inlined = {*hooked, *(each for each in present if each not in labels)}
        tracer = SoundTracer(self.root, lambda m: m in self.opaque or is_primitive(m), obstacles, not_inlined, labels)
        try:
            if arguments is None:
                graph = tracer.trace_forward(self.concrete_args)
            else:
                graph = tracer.trace_call(self.modules[scope.module], scope.method, arguments.with_inputs)
        except (Exception, Untraceable) as error:
            self._check_python(scope, Obstacle.from_error(error, self.modules[scope.module]))
            return _Variant(None, Guards(tracer.reads))
        variant = Region(self.path, self.root, graph)
        names = {tracer.label(each) for each in (*not_inlined, *obstacles) if each not in self.opaque}
        calls = Transplant(self.region, variant, scope, names, self.changed).apply(rounds_results=alone)
        for node in graph.nodes:
            module = variant.called(node)
            if node in calls:
                _call_through(node, call_with_hooks, node.meta["origin"].module, calls[node])
            elif module is self.modules[scope.module]:
                _call_through(node, call_unhooked)
        return _Variant(Program(graph, lowered(variant)), Guards(tracer.reads))

    def _check_python(self, scope: Scope, obstacle: Obstacle) -> None:
        """Raise or warn if running the code of ``scope`` as Python loses some of the graph's quantizers."""
        base, module = self.region, self.modules[scope.module]
        cause = f"{self._name(scope)!r} now runs as Python, since {obstacle.reason}"
        lost = quantized_steps(base, scope)
        products = [base.name(node) for node in lost if is_product(base, node)]
        if products or isinstance(module, QuantizedLayer):
            raise ConfigError(f"{cause}. That would leave {(products or [scope.module])[0]!r} in float. {_REMEDY}")
        if lost and scope not in self._warned:
            self._warned.add(scope)
            names = ", ".join(base.name(node) for node in lost if node.op != "output")
            if names:
                logger.warning(f"{cause}. The operands of these are no longer rounded: {names}. {_REMEDY}")


def _call_through(node: fx.Node, function: Callable[..., object], *options: Argument) -> None:
    """Turn the call of a module into ``function(module, *options, ...)``."""
    with node.graph.inserting_before(node):
        module = node.graph.create_node("get_attr", node.target)
    node.op, node.target, node.args = "call_function", function, (module, *options, *node.args)


def _only_computes_weight(module: nn.Module) -> bool:
    """Return whether all hooks of a quantized layer are those by which torch prunes or normalizes its weight."""
    if not isinstance(module, QuantizedLayer) or "forward" in module.__dict__:
        return False
    hooks = [hook for kind in CALL_HOOKS for hook in getattr(module, kind).values()]
    return all(type(hook).__module__.startswith("torch.nn.utils.") for hook in hooks)


def _refuse_in_export() -> None:
    if torch.compiler.is_exporting():
        raise ConfigError("The model has changed, or has not been called in this way yet. Run it once, then export.")
