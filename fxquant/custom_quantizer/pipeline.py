"""Runs fusion, planning and insertion over a captured model, and decides which of its layers are first and last."""

import functools
from collections import defaultdict
from collections.abc import Container
from dataclasses import dataclass, field, replace

from torch import Tensor, fx, nn

from fxquant.custom_quantizer.call_sites import FunctionSites, LayerSites
from fxquant.custom_quantizer.factory import equip_layer
from fxquant.custom_quantizer.inserter import Inserter, QuantizerCache
from fxquant.custom_quantizer.plan import Fallback, OpPlan, Plan, TensorPlan, Untraced
from fxquant.custom_quantizer.planning.dla import graph_fallbacks, module_fault
from fxquant.custom_quantizer.planning.graphs import GraphPlanner, called_function, operation_name, reached_from
from fxquant.custom_quantizer.planning.products import Product, float_reason, is_layer, plan_product
from fxquant.custom_quantizer.planning.view import RegionView
from fxquant.custom_quantizer.rules import Rules
from fxquant.custom_quantizer.stored_weights import stored_plans
from fxquant.custom_quantizer.uncalibrated import after_loading
from fxquant.errors import ConfigError, suggest
from fxquant.graph.ops import is_primitive, module_op
from fxquant.graph.passes.constants import constant_values
from fxquant.graph.passes.fuse import fuse
from fxquant.graph.passes.in_place import resolve_in_place
from fxquant.graph.passes.patch_embeddings import patches_as_products
from fxquant.graph.passes.simplify import remove_unused_reads
from fxquant.graph.region import Region
from fxquant.graph.tracing.capture import Capture
from fxquant.graph.untraced.mixins import FloatLayer, OwnRounding, route_to_sites
from fxquant.graph.untraced.wrapped_functions import wrap_opaque_functions
from fxquant.kinds import ARITHMETIC, LAYERS, PRODUCTS, Kind
from fxquant.nn.layer import QuantizedLayer
from fxquant.nn.stored import StoredWeights
from fxquant.utils.modules import device_of, extend, join


@dataclass
class Placement:
    """The state that replanning reuses: each region's quantizers, and the names of the first and last layers."""

    caches: dict[nn.Module, QuantizerCache] = field(default_factory=dict)  # By the module of each region.
    edges: set[str] | None = None  # The names of the model's first and last layers.


def quantize_capture(found: Capture, rules: Rules, placement: Placement) -> Plan:
    """Put quantizers into every region and every Python forward of ``found``, and fill in ``placement``."""
    is_first, device = not placement.caches, device_of(found.model)
    if is_first:
        _check_node_names(found, rules)
    constants = {node: value for region in found.regions for node, value in _normalize(region, rules).items()}
    if is_first:
        calls = ((x, node) for x in found.regions for node in x.nodes_of(*Kind) if node.op != "call_module")
        rules.check_operations({operation_name(region, rules, node) for region, node in calls})
        found.model.register_load_state_dict_post_hook(after_loading)
    unfolded = fuse(found, constants, _layers_to_quantize(found, rules).__contains__, rules.backend.folds)
    edges = placement.edges = _edge_layers(found) if placement.edges is None else placement.edges

    ops: list[OpPlan] = []
    tensors: list[TensorPlan] = []
    fallbacks: list[Fallback] = []
    untraced = [_untraced(found, module) for module in found.python if module in found.obstacles]
    for region in found.regions:
        remove_unused_reads(region)
        cache = placement.caches.setdefault(region.module, QuantizerCache())
        for call, owner in wrap_opaque_functions(region, functools.partial(cache.attach, region)):
            call.sites = call._modules.get("sites") or FunctionSites(owner, rules).to(device)
            untraced.append(Untraced(join(owner, call.function.__name__), "it is an fx.wrap function"))
        view = RegionView(region, constants)
        plan = GraphPlanner(view, rules, edges).plan()
        fallbacks += graph_fallbacks(view, rules) if rules.backend.on_dla else ()
        Inserter(region, rules.backend, cache).apply(plan)
        ops += plan.ops
        tensors += [replace(tensor, name=join(region.path, tensor.name)) for tensor in plan.tensors]
    ops += _finish_layers(found, rules, edges, ops)
    for module in found.python:
        route_to_sites(module, FunctionSites(found.paths[module], rules).to(device))
    stored = list(stored_plans(found, rules))
    notes = {path: _fusion_note(module, unfolded.get(module)) for module, path in found.paths.items()}
    ops = [replace(op, note=notes.get(op.name, "")) for op in ops] + stored
    for module, path in found.paths.items() if rules.backend.on_dla else ():
        if module in found.exposed and (reason := module_fault(module)):
            fallbacks.append(Fallback(path, reason))
    return Plan(rules.backend.name, tuple(ops), tuple(tensors), tuple(untraced), tuple(dict.fromkeys(fallbacks)))


def _normalize(region: Region, rules: Rules) -> dict[fx.Node, Tensor]:
    """Bring a graph into the form that is fused and planned, and return the values of its constant operands."""
    if rules.backend.patch_products:
        patches_as_products(region, lambda path: not rules.exclusion(path, Kind.CONV.value))
    resolve_in_place(region)
    operands = [each for node in region.nodes_of(*PRODUCTS, *ARITHMETIC) for each in region.operands(node)]
    return constant_values(region, operands + [each for node in operands for each in node.all_input_nodes])


def _finish_layers(found: Capture, rules: Rules, edges: Container[str], in_graphs: list[OpPlan]) -> list[OpPlan]:
    """Ready the layers for calls from untraced code, and return the plans of those that no graph calls."""
    planned, weight_owners = {op.name for op in in_graphs}, {op.weight_owner for op in in_graphs}
    ops, device = [], device_of(found.model)
    for module, path in found.paths.items():
        op = None if path in planned else _plan_outside_graphs(module, path, rules, edges)
        if op and not (op.reason and path in weight_owners):  # A functional operation may stand for the layer.
            ops.append(op)
        if isinstance(module, QuantizedLayer):
            if op:
                equip_layer(module, op, rules.backend)
            module.folds_batch_statistics = rules.config.batch_norm == "folded_batch"
            if module in found.exposed and module.sites is None:
                sites = LayerSites(Product.of_layer(module, path, edges), rules)
                module.sites = sites.to(device).train(module.training)
        elif module in found.exposed and is_layer(module) and not isinstance(module, FloatLayer):
            extend(module, FloatLayer)
        elif isinstance(module, StoredWeights) and is_primitive(module) and not isinstance(module, OwnRounding):
            extend(module, OwnRounding)
    return ops


def _untraced(found: Capture, module: nn.Module) -> Untraced:
    norms = (name for name, x in module.named_children() if (op := module_op(x)) and op.kind is Kind.BATCH_NORM)
    return Untraced(found.paths[module], found.obstacles[module].reason, found.obstacles[module].location, (*norms,))


def _fusion_note(module: nn.Module, unfolded_because: str | None) -> str:
    """Return the plan's remark on what is fused into a layer."""
    if not isinstance(module, QuantizedLayer):
        return ""
    fused = filter(None, (module.bn is not None and "bn", module.fused_activation))
    return f"BN not folded: {unfolded_because}" if unfolded_because else " ".join(f"+{each}" for each in fused)


def _layers_to_quantize(found: Capture, rules: Rules) -> set[nn.Module]:
    """Return the layers to quantize. One that graphs call several times is quantized in all calls or in none."""
    calls: dict[nn.Module, list[Product]] = defaultdict(list)
    for region in found.regions:
        for node in region.nodes_of(*LAYERS):
            if (layer := region.called(node)) is not None:
                calls[layer].append(Product.of_layer(layer, region.owner(node), node=node.name))
    layers = {x: calls[x] or [Product.of_layer(x, path)] for x, path in found.paths.items() if is_layer(x)}
    return {layer for layer, products in layers.items() if not any(float_reason(rules, each) for each in products)}


def _edge_layers(found: Capture) -> set[str]:
    """Return the names of the layers that no other layer precedes, or none follows."""
    root = next((region for region in found.regions if region.module is found.model), None)
    if root is None or found.python:  # No graph tells; the order of definition is the best guess.
        layers = [path for module, path in found.paths.items() if is_layer(module)]
        return {*layers[:1], *layers[-1:]}
    nodes, weighted = list(root.graph.nodes), set(root.nodes_of(*LAYERS))
    later = reached_from(weighted, nodes, lambda node: node.all_input_nodes)
    earlier = reached_from(weighted, reversed(nodes), lambda node: node.users)
    return {root.name(node) for node in weighted - (later & earlier)}


def _plan_outside_graphs(module: nn.Module, path: str, rules: Rules, edges: Container[str]) -> OpPlan | None:
    """Return the plan of a module that no graph calls as a layer, or None if the plan does not list such modules."""
    if is_layer(module):
        product = Product.of_layer(module, path, edges)
        reason = float_reason(rules, product) or "the model does not call it"
        return plan_product(rules, product, None if isinstance(module, QuantizedLayer) else reason)
    if isinstance(module, nn.RNNCellBase | nn.Bilinear | nn.EmbeddingBag):
        return OpPlan(path, None, reason=f"{type(module).__name__} has no quantized form")
    return None


def _check_node_names(found: Capture, rules: Rules) -> None:
    """Raise if the config names a node or a kind of function that does not exist."""
    nodes = [node for region in found.regions for node in region.graph.nodes]
    names = {node.name for node in nodes}
    for name in (*rules.listed("exclude_node_name"), *rules.listed("additional_node_name")):
        if name not in names:
            raise ConfigError(f"{name!r} matches no node of the traced model. {suggest(name, names)}")
    functions = {*filter(None, map(called_function, nodes)), *(kind.value for kind in Kind)}
    for name in (*rules.listed("exclude_function_type"), *rules.listed("additional_function_type")):
        if name not in functions and "." not in name:
            raise ConfigError(f"{name!r} is no kind of operation. {suggest(name, functions)}")
