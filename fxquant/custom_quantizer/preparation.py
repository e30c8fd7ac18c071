"""What a prepared model remembers of how it was prepared, and what its plan has become since."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from torch import nn

from fxquant.custom_quantizer.backends import Backend
from fxquant.custom_quantizer.call_sites import FunctionSites, LayerSites, Sites
from fxquant.custom_quantizer.plan import Fallback, OpPlan, Plan
from fxquant.custom_quantizer.rules import Rules
from fxquant.custom_quantizer.stored_weights import as_it_runs
from fxquant.dla_rules import VARIABLE_PRODUCT
from fxquant.errors import ConfigError
from fxquant.fake_quantize import FakeQuantize
from fxquant.graph.ops import module_op
from fxquant.graph.sync.install import live_regions, regions_of
from fxquant.graph.untraced.mixins import is_added_layer
from fxquant.kinds import LAYERS, Kind
from fxquant.nn import QuantizedLayer
from fxquant.nn.parts import standalone
from fxquant.nn.ranges import quantizers
from fxquant.nn.stored import StoredWeights
from fxquant.utils.hugging_face import holds_experts
from fxquant.utils.modules import PREPARATION, unwrap, user_class
from fxquant.utils.snapshots import snapshot

_EXPERTS = "the stacked weights of a mixture of experts are not quantized, nor counted in a report's share of the work"


@dataclass(frozen=True)
class Preparation:
    """The arguments with which a model was prepared, and what came of them."""

    rules: Rules
    plan: Plan  # ``get_plan`` adds the call sites, and the layers that were added later.
    freeze_bn: bool
    custom_code: tuple[str, ...]  # The arguments that were code, which a checkpoint cannot hold.
    merged_bn: bool = False
    accuracy: Mapping[str, Any] | None = None  # What ``quantize`` measured, in plain values that JSON can hold.

    def attach_to(self, model: nn.Module) -> None:
        vars(model)[PREPARATION] = self

    def __deepcopy__(self, memo: object) -> "Preparation":
        return self  # It never changes.


class PlainRoot(nn.Module):
    """Mixed into a prepared model that needs no other mixin, such as an untraced Sequential, to pickle as one."""

    def forward(self, *args: object, **kwargs: object) -> object:
        return user_class(self).forward(self, *args, **kwargs)


def is_prepared(model: nn.Module) -> bool:
    return PREPARATION in vars(model)


def preparation_of(model: nn.Module) -> Preparation:
    """Return how ``model`` was prepared, after planning again the regions that the user has changed."""
    model = unwrap(model)
    if not is_prepared(model):
        inner = [name for name, module in model.named_modules() if is_prepared(module)]
        remedy = f"Pass its part {inner[0]!r}." if inner else "Pass the whole model that prepare_by_platform returned."
        raise ConfigError(f"This {type(model).__name__} is not a prepared model. {remedy}")
    found: Preparation = vars(model)[PREPARATION]
    for _, live in live_regions(model):
        found = replace(found, plan=vars(live)["plan_again"].apply_to(found.plan, live.path))
    return found


def backends_in(model: nn.Module) -> dict[str, Backend]:
    """Return by name the backends for which ``model``, or any code in it, was prepared."""
    found: list[Rules] = []
    for module in standalone(model).modules():
        if is_prepared(module):
            found.append(vars(module)[PREPARATION].rules)
        elif isinstance(module, Sites):
            found.append(module.rules)
        elif (live := vars(module).get("_live")) is not None:
            found.append(live.plan_again.rules)
    return {rules.backend.name: rules.backend for rules in found}


def backend_of(model: nn.Module) -> Backend:
    """Return the backend of a prepared model, of a part of one, or of a module that wraps such."""
    found = backends_in(model)
    if len(found) > 1:
        raise ConfigError(f"The model has parts that were prepared for {' and '.join(found)}. Prepare all for one.")
    return next(iter(found.values())) if found else preparation_of(model).rules.backend


def get_config(model: nn.Module) -> dict[str, Any]:
    """Return the config that a model was prepared with, less its passes, in plain values that JSON or YAML can hold.

    A section with other values, such as a dtype in ``concrete_args``, is returned as it was given.
    """

    def plain(section: object) -> object:
        try:
            return json.loads(json.dumps(section))
        except TypeError:
            return snapshot(section)

    return {key: plain(section) for key, section in preparation_of(model).rules.config.as_dict().items() if section}


def get_plan(model: nn.Module) -> Plan:
    """Return what is quantized in a prepared model, and why the rest is not. ``print`` it for a table.

    Functional operations in untraced code appear once the model has run.
    """
    plan, model = preparation_of(model).plan, unwrap(model)
    modules, in_float = dict(model.named_modules(remove_duplicate=False)), {op.name for op in plan.float_ops}
    calls = [op for sites in model.modules() if isinstance(sites, FunctionSites) for op in sites.plans()]
    # A layer left in float may show up again as the call inside it.
    calls = [op for op in calls if not (op.reason and op.weight_owner in in_float)]
    calls = [op for op in calls if not op.weight_owner or op.weight_owner in modules]
    # A layer whose weight only a functional call uses is listed as that call.
    borrowed = {op.weight_owner for op in (*calls, *plan.ops) if op.weight_owner != op.name}
    present = {each.owner for each in model.modules() if isinstance(each, QuantizedLayer)}

    def is_listed(op: OpPlan) -> bool:
        is_removed = op.kind in LAYERS and op.name not in present
        is_called = isinstance(layer := modules.get(op.name), QuantizedLayer) and layer.sites and layer.sites.places()
        is_called = is_called or isinstance(layer, StoredWeights)
        return bool(op.node or op.reason) or not (is_removed or (op.name in borrowed and not is_called))

    reason = "it was added after preparing; calibrate again to quantize it"
    added = [
        OpPlan(path, op.kind, reason=reason)
        for path, layer in added_layers(model).items()
        if path not in borrowed and (op := module_op(layer))
    ]
    added += [OpPlan(path, Kind.MATMUL, reason=_EXPERTS) for path, each in modules.items() if holds_experts(each)]
    on_dla = preparation_of(model).rules.backend.on_dla
    variable = (op for op in calls if op.kind in (Kind.MATMUL, Kind.ATTENTION) and not op.weight_owner)
    fallbacks = [Fallback(op.name, VARIABLE_PRODUCT) for op in variable if on_dla]
    inputs = _input_quantizers(model)
    listed = [_as_chosen(op, inputs.get(op.name)) for op in (*filter(is_listed, plan.ops), *added, *calls)]
    has_run = any(each.calibrated for each in quantizers(model).values())
    ops = tuple(as_it_runs(op, modules.get(op.name), listed, has_run) for op in listed)
    return replace(plan, ops=ops, fallbacks=(*plan.fallbacks, *fallbacks))


def _input_quantizers(model: nn.Module) -> dict[str, nn.Module | None]:
    """Return what gives each operation its first input, by the operation's name."""
    found: dict[str, nn.Module | None] = {}
    for region in regions_of(model):
        for node in region.graph.nodes:
            if node.all_input_nodes:
                found[region.name(node)] = region.called(node.all_input_nodes[0])
    for sites in (each for each in model.modules() if isinstance(each, Sites)):
        found |= {sites.path if isinstance(sites, LayerSites) else x.label: x.input(0) for x in sites.sites()[::-1]}
    return found


def _as_chosen(op: OpPlan, quantizer: nn.Module | None) -> OpPlan:
    """Return the plan with the scheme of its input's quantizer, which `quantize` may have made dynamic."""
    if op.activation is None or not isinstance(quantizer, FakeQuantize):
        return op
    is_changed = quantizer.scheme.dynamic or op.activation.scheme.dynamic
    return replace(op, activation=replace(op.activation, scheme=quantizer.scheme)) if is_changed else op


def added_layers(model: nn.Module) -> dict[str, nn.Module]:
    """Return by name the layers that no plan has seen, such as a new head or an adapter."""
    in_float = {op.name for op in preparation_of(model).plan.float_ops}
    return {path: x for path, x in model.named_modules() if is_added_layer(x) and module_op(x) and path not in in_float}
