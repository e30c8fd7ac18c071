"""Fuses, plans and inserts over all parts of a captured model."""

import functools
from collections.abc import Container
from dataclasses import dataclass, field, replace

from torch import Tensor, fx, nn

from fxquant.custom_quantizer.call_sites import FunctionSites, LayerSites
from fxquant.custom_quantizer.factory import equip_layer
from fxquant.custom_quantizer.inserter import insert
from fxquant.custom_quantizer.plan import OpPlan, Plan, TensorPlan, Untraced
from fxquant.custom_quantizer.planning import layers
from fxquant.custom_quantizer.planning.graphs import GraphPlanner
from fxquant.custom_quantizer.planning.products import Product, is_layer
from fxquant.custom_quantizer.planning.view import RegionView
from fxquant.custom_quantizer.quantizer_cache import QuantizerCache
from fxquant.custom_quantizer.rules import Rules
from fxquant.custom_quantizer.uncalibrated import after_loading
from fxquant.graph.passes.constants import constant_values
from fxquant.graph.passes.fuse import fuse
from fxquant.graph.passes.in_place import resolve_in_place
from fxquant.graph.passes.patch_embeddings import patches_as_products
from fxquant.graph.passes.simplify import remove_unused_reads
from fxquant.graph.region import Region
from fxquant.graph.tracing.capture import Capture
from fxquant.graph.untraced.mixins import FloatLayer, route_to_sites
from fxquant.graph.untraced.wrapped_functions import wrap_opaque_functions
from fxquant.kinds import ARITHMETIC, PRODUCTS, Kind
from fxquant.nn.layer import QuantizedLayer
from fxquant.utils.modules import device_of, extend, join


@dataclass
class Placement:
    """What the first plan of a model leaves for the later plans of its regions."""

    caches: dict[nn.Module, QuantizerCache] = field(default_factory=dict)  # By the module of each region.
    edges: set[str] | None = None  # The names of the model's first and last layers.


def quantize_capture(found: Capture, rules: Rules, placement: Placement) -> Plan:
    """Put quantizers into every region and every Python forward of ``found``, and fill in ``placement``."""
    is_first, device = not placement.caches, device_of(found.model)
    if is_first:
        layers.check_node_names(found, rules)
    constants = {node: value for region in found.regions for node, value in _normalize(region, rules).items()}
    if is_first:
        layers.check_selectors(found, rules)
        found.model.register_load_state_dict_post_hook(after_loading)
    unfolded = fuse(found, constants, layers.layers_to_quantize(found, rules).__contains__, rules.backend.folds)
    edges = placement.edges = layers.edge_layers(found) if placement.edges is None else placement.edges

    ops: list[OpPlan] = []
    tensors: list[TensorPlan] = []
    untraced = list(layers.untraced_forwards(found))
    for region in found.regions:
        remove_unused_reads(region)
        cache = placement.caches.setdefault(region.module, QuantizerCache())
        for call, owner in wrap_opaque_functions(region, functools.partial(cache.attach, region)):
            call.sites = call._modules.get("sites") or FunctionSites(owner, rules).to(device)
            untraced.append(Untraced(join(owner, call.function.__name__), "it is an fx.wrap function"))
        plan = GraphPlanner(RegionView(region, constants), rules, edges).plan()
        insert(region, plan, rules.backend, cache)
        ops += plan.ops
        tensors += [replace(tensor, name=join(region.path, tensor.name)) for tensor in plan.tensors]
    ops += _finish_layers(found, rules, edges, ops)
    for module in found.python:
        route_to_sites(module, FunctionSites(found.paths[module], rules).to(device))
    notes = {path: _fusion_note(module, unfolded.get(module)) for module, path in found.paths.items()}
    ops = [replace(op, note=notes.get(op.name, "")) for op in ops]
    return Plan(rules.backend.name, tuple(ops), tuple(tensors), tuple(untraced))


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
        op = None if path in planned else layers.plan_outside_graphs(module, path, rules, edges)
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
    return ops


def _fusion_note(module: nn.Module, unfolded_because: str | None) -> str:
    """Return the plan's remark on what is fused into a layer."""
    if not isinstance(module, QuantizedLayer):
        return ""
    fused = filter(None, (module.bn is not None and "bn", module.fused_activation))
    return f"BN not folded: {unfolded_because}" if unfolded_because else " ".join(f"+{each}" for each in fused)
