"""Finds the layers that would round a head's logits on their way to the output.

Such a tensor holds box coordinates, rare high scores and a sea of very low ones, which no 8-bit grid serves together.
Autograd shows what follows a layer, in untraced code too: each result is made a leaf, and then looked for.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node, get_gradient_edge

from fxquant.custom_quantizer.preparation import preparation_of
from fxquant.custom_quantizer.rules import highest_precision
from fxquant.graph.ops import multiply_adds
from fxquant.ptq.core.inspection import RunningProduct, intercepting_products, unrounded_activations
from fxquant.ptq.core.recorded_batch import RecordedBatch
from fxquant.utils.modules import evaluating
from fxquant.utils.trees import float_tensors

_MOST_WORK = 1 / 8  # The share of the multiply-adds that may go to float. YOLOv5n's head has a twelfth.
_GIVES_LOGITS = "it gives the head's logits, which the runtime's integer kernel would round"
_DECODES = "it decodes the head's probabilities"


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
