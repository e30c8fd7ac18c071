"""The plan of a model as it is now: with replanned regions, new call sites, and the layers that were added later."""

from dataclasses import replace

from torch import nn

from fxquant.custom_quantizer.call_sites import FunctionSites
from fxquant.custom_quantizer.plan import OpPlan, Plan
from fxquant.custom_quantizer.preparation import preparation_of
from fxquant.custom_quantizer.replanning.region import Replanner
from fxquant.graph.ops import module_op
from fxquant.graph.sync.install import live_regions
from fxquant.graph.untraced.mixins import is_added_layer
from fxquant.kinds import LAYERS
from fxquant.nn import QuantizedLayer
from fxquant.utils.modules import unwrap


def get_plan(model: nn.Module) -> Plan:
    """Return what is quantized in a prepared model, and why the rest is not. ``print`` it for a table.

    Functional operations in untraced code appear once the model has run.
    """
    plan, model = _revised_plan(model), unwrap(model)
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
        return bool(op.node or op.reason) or not (is_removed or (op.name in borrowed and not is_called))

    reason = "it was added after preparing; calibrate again to quantize it"
    added = [
        OpPlan(path, op.kind, reason=reason)
        for path, layer in added_layers(model).items()
        if path not in borrowed and (op := module_op(layer))
    ]
    return replace(plan, ops=(*filter(is_listed, plan.ops), *added, *calls))


def added_layers(model: nn.Module) -> dict[str, nn.Module]:
    """Return by name the layers that no plan has seen, such as a new head or an adapter."""
    in_float = {op.name for op in _revised_plan(model).float_ops}
    return {path: x for path, x in model.named_modules() if is_added_layer(x) and module_op(x) and path not in in_float}


def _revised_plan(model: nn.Module) -> Plan:
    plan = preparation_of(model).first_plan
    for _, live in live_regions(unwrap(model)):
        if isinstance(live.plan_again, Replanner):
            plan = live.plan_again.apply_to(plan, live.path)
    return plan
