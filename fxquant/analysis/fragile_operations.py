"""Finds the operations that do almost none of the work and cause most of the error.

A mel filterbank before a logarithm is one: its input spans more decades than any 8-bit grid. A first-order estimate
misses most of such an error, so it only names suspects. Each is then measured, by switching its rounding off.
"""

import functools
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass

from torch import nn

from fxquant.analysis.sensitivity import LayerCost, sensitivity
from fxquant.custom_quantizer import get_plan
from fxquant.custom_quantizer.call_sites import Site
from fxquant.custom_quantizer.planning.graphs import operation_name
from fxquant.custom_quantizer.preparation import preparation_of
from fxquant.fake_quantize import FakeQuantize
from fxquant.graph.sync.install import regions_of
from fxquant.kinds import PRODUCTS, Kind
from fxquant.nn.weights import Operands
from fxquant.ptq.core.inspection import LayerCall, Survey, intercepting_layers, unrounded_activations
from fxquant.ptq.core.sample import Sample
from fxquant.ptq.core.steps import Context, mean_error

_LITTLE_WORK = 0.02  # The share of the multiply-adds.
_MOST_LAYERS, _TRIAL_BATCHES = 4, 2  # How many layers to try, and on how much data.
LEAST_IMPROVEMENT, _LEAST_OWN_IMPROVEMENT = 4, 2  # By what factor the error must fall: in all, and per suspect.
_FRAGILE = "it causes most of the error and does almost none of the work"
_FRAGILE_FIXED = "it causes most of the error and has no learned weights"


@dataclass(frozen=True)
class _Suspect:
    """The weights of ``layer`` and some activation quantizers, which round nothing once ``operations`` are in float."""

    operations: frozenset[str]
    quantizers: frozenset[FakeQuantize]
    layer: str | None = None


def find_fragile_operations(model: nn.Module, context: Context) -> dict[str, str]:
    """Return the fewest cheap operations without whose rounding most of the error is gone, each with the reason.

    The model must still have its float weights.
    """
    tensors = [each for op in get_plan(model).ops if op.kind in PRODUCTS for each in (op.weight, op.activation) if each]
    if tensors and all(each.scheme.block_size for each in tensors):
        return {}  # A block has a range of its own, which no other values can spoil.
    batch = (context.fitting or context.sample).batches[0]
    costs = sensitivity(model, Sample([batch]), progress=False)
    little = _LITTLE_WORK * sum(cost.work for cost in costs.values())
    cheap = {name for name, cost in costs.items() if len(costs) > 1 and (cost.work <= little or not cost.learned)}
    suspects = _suspects(model, Survey(model, batch), costs, cheap)
    error = functools.cache(functools.partial(_error_without, context, model))
    if not suspects or error(suspects) * LEAST_IMPROVEMENT > error(()):
        return {}
    needed = _needed(suspects, error)
    if error(needed) * LEAST_IMPROVEMENT > error(()):
        return {}
    names = sorted(name for each in needed for name in each.operations)
    return {name: _FRAGILE_FIXED if name in costs and costs[name].work > little else _FRAGILE for name in names}


def _suspects(model: nn.Module, survey: Survey, costs: dict[str, LayerCost], cheap: set[str]) -> tuple[_Suspect, ...]:
    """Return the tensors that no layer reads, and then the cheap layers with the largest estimated error."""
    calls: dict[str, list[LayerCall]] = defaultdict(list)
    for call in survey.calls:
        calls[call.layer.owner].append(call)
    rules, (readers, writers), costly = preparation_of(model).rules, _operations_around(model), costs.keys() - cheap
    usual = {True: min(8, rules.backend.weight.scheme.bit), False: min(8, rules.backend.activation.scheme.bit)}

    def suspect(quantizers: set[FakeQuantize], layer: str | None = None) -> _Suspect:
        removable = frozenset(each for each in quantizers if writers[each].isdisjoint(costly))
        names = {name for each in removable for name in readers[each] | writers[each]} - costly
        return _Suspect(frozenset(names | {layer} if layer else names), removable, layer)

    def may_change(each: _Suspect) -> bool:
        """Return whether the user has neither named a suspect in the config nor given it a narrow width."""
        weights = (call.quantizer for call in calls.get(each.layer or "", ()))
        named = any(map(rules.names, each.operations))
        narrow = any(q.bitwidth < usual[q.for_weight] for q in (*weights, *each.quantizers))
        return bool(each.operations) and not named and not narrow

    sources = {name: {call.source for call in found if call.source is not None} for name, found in calls.items()}
    read_by_layers = set().union(*sources.values())
    tensors = [suspect({each}) for each in {**readers, **writers} if each not in read_by_layers]
    ranked = sorted(cheap & sources.keys(), key=lambda name: (not costs[name].learned, costs[name].errors[None], name))
    layers = [each for name in ranked if may_change(each := suspect(sources[name], name))]
    return (*filter(may_change, tensors), *layers[-_MOST_LAYERS:])


def _operations_around(model: nn.Module) -> tuple[dict[FakeQuantize, set[str]], dict[FakeQuantize, set[str]]]:
    """Return for each activation quantizer the operations that need it for an operand, and for their result."""
    rules = preparation_of(model).rules
    reading = rules.backend.inputs | rules.backend.propagates | {Kind.ADD}
    writing = rules.backend.outputs | rules.backend.propagates
    readers: dict[FakeQuantize, set[str]] = defaultdict(set)
    writers: dict[FakeQuantize, set[str]] = defaultdict(set)
    for region in regions_of(model):
        for node in region.graph.nodes:
            if isinstance(quantizer := region.called(node), FakeQuantize):
                for found, nodes, kinds in ((readers, node.users, reading), (writers, node.all_input_nodes, writing)):
                    found[quantizer] |= {operation_name(region, rules, x) for x in nodes if region.kind(x) in kinds}
    for site in model.modules():
        result = getattr(site, "output_post_act_fake_quantizer", None)
        if isinstance(site, Site) and site.plan.weight is not None and result is not None:
            writers[result].add(site.weights.owner)
    return readers, writers


def _error_without(context: Context, model: nn.Module, suspects: tuple[_Suspect, ...]) -> float:
    """Return the model's error if ``suspects`` rounded nothing."""
    layers = {each.layer for each in suspects}

    def operands(call: LayerCall) -> Operands:
        return call.detached_operands() if call.layer.owner in layers else call.operands()

    with intercepting_layers(model, operands), ExitStack() as stack:
        for quantizer in {quantizer for each in suspects for quantizer in each.quantizers}:
            stack.enter_context(unrounded_activations(quantizer))
        return mean_error(context.measure(model, _TRIAL_BATCHES))


def _needed(suspects: tuple[_Suspect, ...], error: Callable[[tuple[_Suspect, ...]], float]) -> tuple[_Suspect, ...]:
    """Return the suspects whose rounding matters. A group that does not is cleared at once, and any other halved."""
    groups = [suspects]
    while groups:
        group = groups.pop()
        rest = tuple(each for each in suspects if each not in group)
        if error(rest) < _LEAST_OWN_IMPROVEMENT * error(suspects):
            suspects = rest
        elif len(group) > 1:
            groups += [group[len(group) // 2 :], group[: len(group) // 2]]
    return suspects
