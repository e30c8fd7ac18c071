"""The questions about layers that no single graph answers, and the check of the names in a config."""

from collections import defaultdict
from collections.abc import Container, Iterator

from torch import nn

from fxquant.custom_quantizer.plan import OpPlan, Untraced
from fxquant.custom_quantizer.planning.graphs import called_function, operation_name, reached_from
from fxquant.custom_quantizer.planning.products import Product, float_reason, is_layer, plan_product
from fxquant.custom_quantizer.rules import Rules
from fxquant.errors import ConfigError, suggest
from fxquant.graph.ops import module_op
from fxquant.graph.tracing.capture import Capture
from fxquant.kinds import LAYERS, Kind
from fxquant.nn.layer import QuantizedLayer


def layers_to_quantize(found: Capture, rules: Rules) -> set[nn.Module]:
    """Return the layers to quantize. One that graphs call several times is quantized in all calls or in none."""
    calls: dict[nn.Module, list[Product]] = defaultdict(list)
    for region in found.regions:
        for node in region.nodes_of(*LAYERS):
            if (layer := region.called(node)) is not None:
                calls[layer].append(Product.of_layer(layer, region.owner(node), node=node.name))
    layers = {x: calls[x] or [Product.of_layer(x, path)] for x, path in found.paths.items() if is_layer(x)}
    return {layer for layer, products in layers.items() if not any(float_reason(rules, each) for each in products)}


def edge_layers(found: Capture) -> set[str]:
    """Return the names of the layers that no other layer precedes, or none follows."""
    root = next((region for region in found.regions if region.module is found.model), None)
    if root is None or found.python:  # No graph tells; the order of definition is the best guess.
        layers = [path for module, path in found.paths.items() if is_layer(module)]
        return {*layers[:1], *layers[-1:]}
    nodes, weighted = list(root.graph.nodes), set(root.nodes_of(*LAYERS))
    later = reached_from(weighted, nodes, lambda node: node.all_input_nodes)
    earlier = reached_from(weighted, reversed(nodes), lambda node: node.users)
    return {root.name(node) for node in weighted - (later & earlier)}


def plan_outside_graphs(module: nn.Module, path: str, rules: Rules, edges: Container[str]) -> OpPlan | None:
    """Return the plan of a module that no graph calls as a layer, or None if the plan does not list such modules."""
    if is_layer(module):
        product = Product.of_layer(module, path, edges)
        reason = float_reason(rules, product) or "the model does not call it"
        return plan_product(rules, product, None if isinstance(module, QuantizedLayer) else reason)
    if isinstance(module, nn.RNNBase | nn.RNNCellBase | nn.Bilinear | nn.Embedding | nn.EmbeddingBag):
        return OpPlan(path, None, reason=f"{type(module).__name__} has no quantized form")
    return None


def untraced_forwards(found: Capture) -> Iterator[Untraced]:
    """Yield the plan's entry for each forward that could not be traced."""
    for module in found.python:
        if obstacle := found.obstacles.get(module):
            children = ((name, module_op(child)) for name, child in module.named_children())
            norms = tuple(name for name, op in children if op and op.kind is Kind.BATCH_NORM)
            yield Untraced(found.paths[module], obstacle.reason, obstacle.location, norms)


def check_node_names(found: Capture, rules: Rules) -> None:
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


def check_selectors(found: Capture, rules: Rules) -> None:
    """Raise if a selector of the config matches no module, and no functional operation of the graphs."""
    calls = ((region, node) for region in found.regions for node in region.nodes_of(*Kind) if node.op != "call_module")
    rules.check_operations({operation_name(region, rules, node) for region, node in calls})
