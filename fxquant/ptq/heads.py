"""Finds the layers that would round a head's logits on their way to the output, and the heads that need more bits.

Such a tensor holds box coordinates, rare high scores and a sea of very low ones, which no 8-bit grid serves together.
Autograd shows what follows a layer, in untraced code too: each result is made a leaf, and then looked for.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node, get_gradient_edge

from fxquant.custom_quantizer import get_plan
from fxquant.custom_quantizer.preparation import preparation_of
from fxquant.custom_quantizer.rules import highest_precision, inputs_in_blocks
from fxquant.graph.ops import multiply_adds
from fxquant.nn import QuantizedLayer, QuantizedWeights
from fxquant.ptq.core.inspection import RunningProduct, intercepting_products, unrounded_activations
from fxquant.ptq.core.recorded_batch import RecordedBatch
from fxquant.scheme import QuantizeScheme
from fxquant.utils.modules import evaluating
from fxquant.utils.trees import float_tensors

_MOST_WORK = 1 / 8  # The share of the multiply-adds that may go to float. YOLOv5n's head has a twelfth.
_GIVES_LOGITS = "it gives the head's logits, which the runtime's integer kernel would round"
_EMBEDS = "it embeds patches, and the runtime's integer kernel would round them"
_DECODES = "it decodes the head's probabilities"


def head_settings(model: nn.Module, batch: RecordedBatch) -> dict[str, dict[str, object]]:
    """Return the entries of a config's ``layers`` that the heads and stems of a prepared model need."""
    settings = wider_heads(model, batch)
    settings.update({name: {"exclude": reason} for name, reason in find_head_layers(model, batch).items()})
    settings.update({name: {"exclude": _EMBEDS} for name in _rounded_patch_embeddings(model)})
    return settings


def _rounded_patch_embeddings(model: nn.Module) -> list[str]:
    """Return the patch embeddings of untraced code whose results are rounded. In a graph they become products."""
    layers, rules = [x for x in model.modules() if isinstance(x, QuantizedLayer)], preparation_of(model).rules
    if not rules.backend.patch_products or not rules.backend.integer_products or len(layers) < 2:
        return []
    images = (x for x in layers if isinstance(x, nn.Conv2d) and x.in_channels <= 4 and x.sites and x.sites.sites())
    return [x.owner for x in images if x.kernel_size == x.stride and min(x.stride) >= 4 and not rules.names(x.owner)]


def wider_heads(model: nn.Module, batch: RecordedBatch) -> dict[str, dict[str, object]]:
    """Return entries that give 8 bits to each head with fewer in blocks, unless the config names it.

    A head is a layer that no other reads, and that alone makes an output. No later layer can make up for its error.
    """
    rules = preparation_of(model).rules
    if rules.backend.block_weight is None or not any(
        op.weight and _is_narrow(op.weight.scheme) for op in get_plan(model).ops
    ):
        return {}
    layers: dict[Node, QuantizedWeights] = {}
    inputs: list[Tensor] = []

    def note(product: RunningProduct) -> Tensor:
        inputs.append(product.input)
        leaf = product.run().detach().requires_grad_()
        layers[get_gradient_edge(leaf).node] = product.call.layer
        return leaf.clone()

    def makers(tensors: Iterable[Tensor]) -> set[QuantizedWeights]:
        return {layers[node] for node in _ancestors(tensors) if node in layers}

    with evaluating(model), torch.enable_grad(), unrounded_activations(model), intercepting_products(model, note):
        outputs = float_tensors(batch.run(model))
    heads = {layer for each in outputs if len(found := makers([each])) == 1 for layer in found} - makers(inputs)
    if heads == set(layers.values()):
        return {}
    schemes = {layer.owner: layer.weight_fake_quant.scheme for layer in heads}
    # ONNX Runtime multiplies 8-bit blocks only by integers. For a float input, it unpacks them all in each call.
    return {
        name: {"w_qscheme": {"bit": 8, "symmetry": True}, **inputs_in_blocks(rules.backend, schemes[name].block_size)}
        for name in sorted(schemes)
        if _is_narrow(schemes[name]) and not rules.names(name)
    }


def _is_narrow(scheme: QuantizeScheme) -> bool:
    return bool(scheme.block_size) and scheme.bit < 8


def find_head_layers(model: nn.Module, batch: RecordedBatch) -> dict[str, str]:
    """Return the layers of a prepared model to leave in float for the sake of its logits, each with the reason.

    These are the last layers if the backend rounds their results, and any that take an expectation over a softmax.
    """
    rules = preparation_of(model).rules
    leaves: dict[Node, str] = {}
    work, reasons, inputs = Counter[str](), defaultdict[str, set[str | None]](set), list[Tensor]()

    def note(product: RunningProduct) -> Tensor:
        call, y = product.call, product.run()
        name = call.layer.owner
        work[name] += multiply_adds(product.op.kind, product.input, call.weight, y)
        if _takes_expectation(product):
            reasons[name].add(_DECODES)
            y = y + (leaf := y.new_zeros(()).requires_grad_())  # The layers before it still count as the last.
        else:
            is_bare = call.bias is not None and call.norm is None and not getattr(call.layer, "fused_activation", None)
            reasons[name].add(_GIVES_LOGITS if is_bare and product.op.kind in rules.backend.outputs else None)
            inputs.append(product.input)
            y = (leaf := y.detach().requires_grad_()).clone()
        leaves[get_gradient_edge(leaf).node] = name
        return y

    with evaluating(model), torch.enable_grad(), unrounded_activations(model), intercepting_products(model, note):
        outputs = float_tensors(batch.run(model))
    given, read = ({leaves[node] for node in _ancestors(each) if node in leaves} for each in (outputs, inputs))
    found = {
        name: reason
        for name in sorted(given - read)
        if len(reasons[name]) == 1 and (reason := next(iter(reasons[name]))) and not rules.names(name)
    }
    has_float = "exclude" in (highest_precision(rules.backend, "") or ())
    return found if has_float and sum(work[name] for name in found) <= _MOST_WORK * work.total() else {}


def _takes_expectation(product: RunningProduct) -> bool:
    """Return whether a layer has one output, and the channels of its input are a distribution, as in YOLO's boxes."""
    weight, x = product.call.weight, product.input.detach().float()
    if weight.shape[product.call.layer.output_axis] != 1 or x.shape[axis := 1 - weight.dim()] < 2:
        return False
    return bool((x >= 0).all() & ((x.sum(axis) - 1).abs() < 0.02).all())


def _ancestors(tensors: Iterable[Tensor]) -> set[Node]:
    """Return all nodes of the autograd graph that lead to ``tensors``."""
    found: set[Node] = set()
    waiting = [each.grad_fn for each in tensors]
    while waiting:
        if (node := waiting.pop()) is not None and node not in found:
            found.add(node)
            waiting += [each for each, _ in node.next_functions]
    return found
