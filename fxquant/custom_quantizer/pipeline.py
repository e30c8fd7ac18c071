"""Fuses, plans and inserts over all parts of a captured model."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from torch import Tensor, fx, nn

from fxquant.custom_quantizer.inserter import equip_layer, insert
from fxquant.custom_quantizer.missed import after_loading
from fxquant.custom_quantizer.plan import OpPlan, Plan, TensorPlan, Untraced
from fxquant.custom_quantizer.planner import check_selectors, plan_region, reaching
from fxquant.custom_quantizer.pool import Pool
from fxquant.custom_quantizer.rules import Rules, function_name
from fxquant.custom_quantizer.sharing import input_channels
from fxquant.custom_quantizer.sites import Sites
from fxquant.errors import ConfigError, suggest
from fxquant.graph.aliasing import resolve_in_place
from fxquant.graph.capture import Capture, intercept, wrap_opaque_functions
from fxquant.graph.constants import constant_values
from fxquant.graph.fuse import fuse
from fxquant.graph.ops import module_op
from fxquant.graph.patches import patches_as_products
from fxquant.graph.simplify import remove_unused_reads
from fxquant.graph.untraced import FloatLayer
from fxquant.kinds import ARITHMETIC, LAYERS, PRODUCTS, Kind
from fxquant.nn.layer import QuantizedLayer, weight_axis, weight_shape
from fxquant.utils.modules import device_of, extend, join


@dataclass
class Placement:
    """What later plans of a region need from the first."""

    pools: dict[nn.Module, Pool] = field(default_factory=dict)  # By the module of each region.
    edges: set[str] | None = None  # The names of the model's first and last layers.


def quantize_capture(found: Capture, rules: Rules, placement: Placement) -> Plan:
    """Put quantizers into every region and every Python forward of ``found``, and fill in ``placement``."""
    is_first = not placement.pools
    if is_first:
        _check_node_names(found, rules)
    constants: dict[fx.Node, Tensor] = {}
    for region in found.regions:
        if rules.backend.patch_products:
            patches_as_products(region, lambda path: not rules.exclusion(path, Kind.CONV.value))
        resolve_in_place(region)
        operands = [each for node in region.nodes_of(*PRODUCTS, *ARITHMETIC) for each in region.operands(node)]
        constants |= constant_values(region, operands + [each for node in operands for each in node.all_input_nodes])
    if is_first:
        check_selectors(found.regions, rules)
        found.model.register_load_state_dict_post_hook(after_loading)
    declined = fuse(found, constants, _wanted_layers(found, rules).__contains__, rules.backend.folds)
    edges = placement.edges = _edge_layers(found) if placement.edges is None else placement.edges
    device = device_of(found.model)

    def sites(path: str, *options: object) -> Sites:
        return Sites(path, rules, *options).to(device)  # type: ignore[arg-type]

    ops: list[OpPlan] = []
    tensors: list[TensorPlan] = []
    untraced = list(_untraced(found))
    for region in found.regions:
        remove_unused_reads(region)
        pool = placement.pools.setdefault(region.module, Pool())
        for call, owner in wrap_opaque_functions(region, functools.partial(pool.attach, region)):
            call.sites = call._modules.get("sites") or sites(owner)
            untraced.append(Untraced(join(owner, call.function.__name__), "it is an fx.wrap function"))
        plan = plan_region(region, rules, constants, edges)
        insert(region, plan, rules.backend, pool)
        ops += plan.ops
        tensors += [replace(tensor, name=join(region.path, tensor.name)) for tensor in plan.tensors]

    planned = {op.name for op in ops}
    lenders = {op.weight_owner for op in ops}  # Layers whose weight a functional operation is given.
    for module, path in found.paths.items():
        if path not in planned and (op := _outside_graphs(module, path, rules, edges)):
            ops += [] if op.reason and path in lenders else [op]
            if isinstance(module, QuantizedLayer):
                equip_layer(module, op, rules.backend)
        if isinstance(module, QuantizedLayer):
            module.folds_batch_statistics = rules.config.batch_norm == "folded_batch"
            if module in found.exposed and module.sites is None:
                module.sites = sites(path, path in edges, input_channels(module)).train(module.training)
        elif module in found.exposed and _is_layer(module) and not isinstance(module, FloatLayer):
            extend(module, FloatLayer)
    for module in found.python:
        intercept(module, sites(found.paths[module]))
    notes = {path: _note(module, declined.get(module)) for module, path in found.paths.items()}
    ops = [replace(op, note=notes.get(op.name, "")) for op in ops]
    return Plan(rules.backend.name, tuple(ops), tuple(tensors), tuple(untraced))


def _is_layer(module: nn.Module) -> bool:
    return (op := module_op(module)) is not None and op.kind in LAYERS


def _check_node_names(found: Capture, rules: Rules) -> None:
    nodes = [node for region in found.regions for node in region.graph.nodes]
    names = {node.name for node in nodes}
    for name in (*rules.listed("exclude_node_name"), *rules.listed("additional_node_name")):
        if name not in names:
            raise ConfigError(f"{name!r} matches no node of the traced model. {suggest(name, names)}")
    functions = {function_name(node.target) for node in nodes if node.op in ("call_function", "call_method")}
    functions |= {kind.value for kind in Kind}
    for name in (*rules.listed("exclude_function_type"), *rules.listed("additional_function_type")):
        if name not in functions and "." not in name:
            raise ConfigError(f"{name!r} is no kind of operation. {suggest(name, functions)}")


def _wanted_layers(found: Capture, rules: Rules) -> set[nn.Module]:
    """The modules to quantize if they are layers. One that a graph calls twice is quantized in both or neither."""
    verdicts: dict[nn.Module, bool] = {}
    for region in found.regions:
        for node in region.nodes_of(*LAYERS):
            if (layer := region.called(node)) is not None:
                allowed = not rules.exclusion(region.owner(node), node=node.name)
                verdicts[layer] = verdicts.get(layer, True) and allowed
    return {
        module
        for module, path in found.paths.items()
        if _is_layer(module) and not _unsupported(module, path, rules)
        if (verdicts[module] if module in verdicts else not rules.exclusion(path))
    }


def _unsupported(layer: nn.Module, path: str, rules: Rules) -> str | None:
    op = module_op(layer)
    return rules.unsupported(op.kind, path, weight_shape(layer), weight_axis(layer)) if op else None


def _edge_layers(found: Capture) -> set[str]:
    """The names of the layers that no other layer precedes, or none follows."""
    root = next((region for region in found.regions if region.module is found.model), None)
    if root is None or found.python:  # No graph tells; the order of definition is the best guess.
        layers = [path for module, path in found.paths.items() if _is_layer(module)]
        return {*layers[:1], *layers[-1:]}
    nodes, weighted = list(root.graph.nodes), set(root.nodes_of(*LAYERS))
    later = reaching(nodes, weighted, lambda node: node.all_input_nodes)
    earlier = reaching(reversed(nodes), weighted, lambda node: node.users)
    return {root.name(node) for node in weighted - (later & earlier)}


def _outside_graphs(module: nn.Module, path: str, rules: Rules, edges: set[str]) -> OpPlan | None:
    """The plan of a module with weights that no graph calls as a layer."""
    op = module_op(module)
    if op is not None and isinstance(module, QuantizedLayer):
        settings = rules.settings(path, path in edges)
        axis = weight_axis(module)
        channels = settings.weight_scales(weight_shape(module), axis)
        return OpPlan(path, op.kind, None, settings.weight, settings.input, axis, channels)
    if op is not None and op.kind in LAYERS:
        reason = _unsupported(module, path, rules) or rules.exclusion(path) or "the model does not call it"
        return OpPlan(path, op.kind, reason=reason)
    if isinstance(module, nn.RNNBase | nn.RNNCellBase | nn.Bilinear | nn.Embedding | nn.EmbeddingBag):
        return OpPlan(path, None, reason=f"{type(module).__name__} has no quantized form")
    return None


def _note(module: nn.Module, declined: str | None) -> str:
    if not isinstance(module, QuantizedLayer):
        return ""
    fused = ["bn"] * (module.bn is not None) + [module.fused_activation] * (module.fused_activation is not None)
    return f"BN not folded: {declined}" if declined else " ".join(f"+{each}" for each in fused)


def _untraced(found: Capture) -> Iterator[Untraced]:
    for module in found.python:
        if obstacle := found.obstacles.get(module):
            children = ((name, module_op(child)) for name, child in module.named_children())
            norms = tuple(name for name, op in children if op and op.kind is Kind.BATCH_NORM)
            yield Untraced(found.paths[module], obstacle.reason, obstacle.location, norms)
