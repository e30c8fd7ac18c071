"""Plans and equips the modules whose weights are only stored as integers: embeddings and recurrent layers."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from torch import fx, nn

from fxquant.custom_quantizer.call_sites import FunctionSites
from fxquant.custom_quantizer.factory import build_stored_quantizer
from fxquant.custom_quantizer.plan import OpPlan
from fxquant.custom_quantizer.planning.products import Product, float_reason, is_layer
from fxquant.custom_quantizer.rules import Rules
from fxquant.fake_quantize import FakeQuantize
from fxquant.graph.region import Region
from fxquant.graph.tracing.capture import Capture
from fxquant.kinds import Kind
from fxquant.nn import QuantizedLayer, QuantizedWeights
from fxquant.nn.embedding import Head, QuantizedEmbedding
from fxquant.nn.recurrent import DYNAMIC_INPUT, QuantizedRecurrent
from fxquant.nn.stored import StoredWeights
from fxquant.utils.modules import device_of, extend, join

_MIXINS: dict[Kind | None, type[StoredWeights]] = {
    Kind.EMBEDDING: QuantizedEmbedding,
    Kind.RECURRENT: QuantizedRecurrent,
}
_FEWEST_WEIGHTS = 4096  # Token types and tables of biases have fewer. Rounding them would save 12 KB at most.


def plan_stored(module: nn.Module, path: str, rules: Rules) -> OpPlan | None:
    """Return the plan of an embedding or a recurrent layer, or None for any other module."""
    if not isinstance(module, nn.Embedding | nn.RNNBase):
        return None
    kind, key = (Kind.EMBEDDING, "embeddings") if isinstance(module, nn.Embedding) else (Kind.RECURRENT, "recurrent")
    if not rules.backend.stores_weights:
        return OpPlan(path, kind, reason=f"{rules.backend.name} takes no such weights as integers")
    if (settings := rules.stored_settings(path, key)) is None:
        return OpPlan(path, kind, reason=f"the config does not set {key!r}")
    if reason := rules.exclusion(path) or _obstacle(module):
        return OpPlan(path, kind, reason=reason)
    if sum(each.numel() for each in module.parameters()) < _FEWEST_WEIGHTS and not rules.names_with(path, key):
        return OpPlan(path, kind, reason=f"it has fewer than {_FEWEST_WEIGHTS} weights")
    has_kernel = isinstance(module, nn.LSTM) and rules.backend.integer_lstm and settings.scheme.signed
    if not has_kernel or rules.settings(path).weight_only:
        return OpPlan(path, kind, weight=settings)
    bounded = replace(settings.scheme, bounded_pairs=rules.backend.weight.scheme.bounded_pairs)
    return OpPlan(
        path, kind, weight=replace(settings, scheme=bounded), activation=replace(settings, scheme=DYNAMIC_INPUT)
    )


def _obstacle(module: nn.Embedding | nn.RNNBase) -> str | None:
    if isinstance(module, nn.RNNBase):
        return "ONNX has no LSTM with a projection" if module.proj_size else None
    if module.max_norm is not None:
        return "with max_norm, each call rewrites its rows"
    return None if module.weight.is_floating_point() else "its weight is not float"


def adopt_stored(paths: dict[nn.Module, str], rules: Rules) -> list[StoredWeights]:
    """Quantize and return the modules that the config asks for. It comes before tracing, which must not enter them."""
    new = []
    for module, path in paths.items():
        op = None if isinstance(module, StoredWeights) else plan_stored(module, path, rules)
        if op is not None and op.weight is not None and not _float_head(module, paths, rules):
            quantizer = build_stored_quantizer(op.weight).to(device_of(module)).train(module.training)
            adopted: StoredWeights = extend(module, _MIXINS[op.kind])
            if isinstance(adopted, QuantizedRecurrent):
                adopted.rounds_inputs = op.activation is not None
            adopted.weight_fake_quant, adopted.owner = quantizer, path
            new.append(adopted)
    return new


def stored_plans(found: Capture, rules: Rules) -> Iterator[OpPlan]:
    """Yield the plans of such modules in ``found``, and tell each quantized table where its head may be."""
    for module, path in found.paths.items():
        if (op := plan_stored(module, path, rules)) is None:
            continue
        if isinstance(module, QuantizedEmbedding):
            module.find_head = _HeadFinder.of(module, found) or module.find_head
        elif not op.reason and not isinstance(module, StoredWeights):
            head = _float_head(module, found.paths, rules)
            op = OpPlan(path, op.kind, reason=f"it is tied to {head!r}, which stays in float")
        yield op


def as_it_runs(op: OpPlan, module: nn.Module | None, others: list[OpPlan], has_run: bool) -> OpPlan:
    """Return the plan of such a module with what only running shows: whose codes it reads, and whether it is called."""
    if not isinstance(module, StoredWeights) or op.reason:
        return op
    head = module.head() if isinstance(module, QuantizedEmbedding) else None
    if head is not None:
        owner = head.weights.owner
        product = next(
            (x for x in others if x.weight and x.kind is not op.kind and owner in (x.name, x.weight_owner)), op
        )
        return replace(op, weight=product.weight, note=f"reads the codes of {product.name}")
    if has_run and not module.weight_fake_quant.calibrated:
        return OpPlan(op.name, op.kind, reason="the model has not called it, and may read its weight directly")
    return op


def _tied_layers(table: nn.Module, paths: dict[nn.Module, str]) -> list[nn.Module]:
    weight = table._parameters.get("weight")
    tied = (each for each in paths if weight is not None and each._parameters.get("weight") is weight)
    return [each for each in tied if isinstance(each, nn.Linear) and is_layer(each)]


def _float_head(table: nn.Module, paths: dict[nn.Module, str], rules: Rules) -> str | None:
    """Return a layer that needs the table in float. Integers would then only add to the file."""
    layers = (Product.of_layer(each, paths[each]) for each in _tied_layers(table, paths))
    return next((each.name for each in layers if float_reason(rules, each)), None)


@dataclass
class _HeadFinder:
    """Finds the product that is tied to a table. Untraced code makes its quantizers only when it first runs."""

    layers: dict[QuantizedLayer, FakeQuantize | None] = field(default_factory=dict)  # With their sources in graphs.
    in_graph: Head | None = None  # A functional product.
    sites: list[FunctionSites] = field(default_factory=list)
    names: frozenset[str] = frozenset()  # Those of the table's weight.

    @classmethod
    def of(cls, table: QuantizedEmbedding, found: Capture) -> "_HeadFinder | None":
        """Return the finder for the products of ``found``, or None if it can have none with this table."""
        weight = table._parameters.get("weight")
        if weight is None:
            return None
        layers = [each for each in _tied_layers(table, found.paths) if isinstance(each, QuantizedLayer)]
        names = (
            join(found.paths[found.model], name)
            for name, x in found.model.named_parameters(remove_duplicate=False)
            if x is weight
        )
        finder = cls(dict.fromkeys(layers), names=frozenset(names))
        for region in found.regions:
            for node in region.graph.nodes:
                if (module := region.called(node)) in finder.layers:
                    finder.layers[module] = _fetched(region, node.kwargs.get("source"))
                elif type(module) is QuantizedWeights and _reads_rows(region, node.args[0], weight, module.output_axis):
                    finder.in_graph = Head(module, _fetched(region, node.args[2]))
        if not layers and finder.in_graph is None:
            every = (each for each in found.model.modules() if isinstance(each, FunctionSites))
            finder.sites = [x for x in every if any(name.startswith(x.path) for name in finder.names)]
        return finder if layers or finder.in_graph or finder.sites else None

    def __call__(self, table: QuantizedEmbedding) -> Head | None:
        for layer, source in self.layers.items():
            is_tied = layer.weight is table.weight or vars(table).get("_is_replica")
            if is_tied and "weight_fake_quant" in layer._modules:
                sites = layer.sites.sites() if layer.sites is not None else []
                return Head(layer, sites[0].input(0) if sites else source, layer.bias)
        rows, columns = table.weight.shape
        for site in (site for each in self.sites for site in each.sites()):
            # The name of a site does not tell whether a square matrix is read by rows or by columns.
            if site.key.weight in self.names and site.plan.weight and site.key.shape[0] == rows != columns:
                return Head(site.weights, site.input(0))
        return self.in_graph


def _fetched(region: Region, node: object) -> FakeQuantize | None:
    return region.fetch(node) if isinstance(node, fx.Node) else None


def _reads_rows(region: Region, node: object, weight: nn.Parameter, output_axis: int) -> bool:
    """Return whether a product's weight is the whole table, with an output channel for each row."""
    if output_axis and isinstance(node, fx.Node):
        is_attribute = node.target is getattr and node.args[1] in ("T", "mT")
        swaps = (
            node.target in ("t", "transpose") and len({each % 2 for each in node.args[1:] if type(each) is int}) != 1
        )
        node = node.args[0] if is_attribute or swaps else None
    return isinstance(node, fx.Node) and node.op == "get_attr" and region.fetch(node) is weight
