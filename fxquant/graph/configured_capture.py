"""Captures a model as the user has configured: with leaves, preserved methods, a custom tracer and extra passes."""

import copy
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import fx, nn

from fxquant.config import Config, type_selector
from fxquant.errors import ConfigError, unknown
from fxquant.graph.passes.simplify import simplify
from fxquant.graph.program import graph_module
from fxquant.graph.region import Region
from fxquant.graph.tracing.capture import Capture, KeepPython, Trace, capture
from fxquant.graph.tracing.graph_modules import GRAPH_STATE
from fxquant.graph.tracing.isolation import isolated
from fxquant.graph.tracing.soundness import LISTED_ROOT, is_tracing_as_in_format1
from fxquant.graph.user_code import names_used
from fxquant.utils.modules import copy_model, user_class


class CustomedTracer(fx.Tracer):
    """MQBench's tracer: it does not trace into the classes in ``customed_leaf_module``."""

    def __init__(self, *args: Any, customed_leaf_module: Sequence[type] | None = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.customed_leaf_module = tuple(customed_leaf_module or ())

    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        return isinstance(m, self.customed_leaf_module) or super().is_leaf_module(m, module_qualified_name)


def capture_as_configured(model: nn.Module, config: Config, tracer: fx.Tracer | None) -> Capture:
    """Capture ``model``, simplify its graphs and run the user's passes on each."""
    entry_points = _preserve(model, config.preserve_attr)

    def keep_python(module: nn.Module, path: str) -> str | None:
        if path in entry_points:
            return f"its method {entry_points[path]!r} runs its layers too"
        if tracer is not None:
            return "the custom tracer makes it a leaf" if path and tracer.is_leaf_module(module, path) else None
        return listed_leaves(config)(module, path)

    found = capture(model, keep_python, config.concrete_args, _custom_tracing(tracer, config.concrete_args))
    for region in found.regions:
        simplify(region)
        for extra_pass in config.passes:
            _run_pass(extra_pass, region)
        if config.passes:  # A pass may have added or removed layers.
            found.paths = {module: path for path, module in model.named_modules()}
    return found


def listed_leaves(config: Config) -> KeepPython:
    """Return the rule that keeps the classes in the config's ``leaf_module`` in Python."""

    def keep_python(module: nn.Module, path: str) -> str | None:
        if not any(type_selector(cls) in config.leaf_module for cls in user_class(module).__mro__):
            return None
        if path:
            return "it is listed in leaf_module"
        return None if is_tracing_as_in_format1() else LISTED_ROOT

    return keep_python


def _run_pass(extra_pass: Callable[[fx.GraphModule], object], region: Region) -> None:
    module, before = graph_module(region.graph), str(region.graph)
    vars(module).update({name: value for name, value in vars(region.module).items() if name not in GRAPH_STATE})
    result = extra_pass(module)
    if isinstance(result, fx.GraphModule) and result is not module:
        raise ConfigError("An extra pass must change the GraphModule that it is given, not return another.")
    region.graph = module.graph
    simplify(region)
    if str(region.graph) != before:
        region.why_not_retraceable = "an extra pass has changed the graph"
    region.reads.called.update(region.called_modules())


def _preserve(model: nn.Module, wanted: Mapping[str, Sequence[str]]) -> dict[str, str]:
    """Check ``preserve_attr``. Return, by path, a listed method that runs the module's layers as its forward does."""
    modules, entry_points = dict(model.named_modules()), {}
    for path, names in wanted.items():
        if path not in modules:
            raise unknown("module in preserve_attr", path, modules)
        module = modules[path]
        for name in names:
            if not hasattr(module, name):
                raise unknown("attribute in preserve_attr", name, dir(module))
            used = names_used(type(module), name)
            if any(
                child in used and next(module.get_submodule(child).parameters(), None) is not None
                for child in module._modules
            ):
                entry_points[path] = name
    return entry_points


def _custom_tracing(tracer: fx.Tracer | None, concrete_args: Mapping[str, object]) -> Trace | None:
    """Return a function that traces with a custom tracer, or None if that only chooses leaves, which ours can take."""
    if tracer is None:
        return None
    if not isinstance(tracer, fx.Tracer):
        raise ConfigError(f"custom_tracer must be a torch.fx.Tracer, not {tracer!r}.")
    methods = {name for name, _ in inspect.getmembers(fx.Tracer, inspect.isfunction)} - {"__init__", "is_leaf_module"}
    same_wrapping = tracer._autowrap_function_ids == fx.Tracer()._autowrap_function_ids
    if same_wrapping and all(getattr(type(tracer), name) is getattr(fx.Tracer, name) for name in methods):
        return None

    def trace_once(model: nn.Module) -> fx.Graph:
        own = copy.copy(tracer)
        return isolated(own, lambda: own.trace(model, dict(concrete_args)))

    def trace(model: nn.Module) -> fx.Graph:
        graphs = [trace_once(copy_model(model, True).train(mode)) for mode in (True, False)]
        if str(graphs[0]) != str(graphs[1]):
            raise ConfigError(
                "The custom tracer would fix the model in train or eval mode, since a forward reads self.training. "
                "Make that module a leaf, or leave custom_tracer out."
            )
        return trace_once(model)

    return trace
