"""Layers that were put into a prepared model afterwards, such as a new head or an adapter, and what the plan says."""

from dataclasses import replace

from torch import nn

from fxquant.custom_quantizer.plan import OpPlan, Plan
from fxquant.custom_quantizer.sites import Sites
from fxquant.graph.ops import module_op
from fxquant.graph.untraced import is_added_layer
from fxquant.kinds import LAYERS
from fxquant.nn import QuantizedLayer


def added_layers(model: nn.Module, plan: Plan) -> dict[str, nn.Module]:
    """Return by name the layers of ``model`` that were not there when ``plan`` was made."""
    in_float = {op.name for op in plan.float_ops}
    return {
        path: module
        for path, module in model.named_modules()
        if is_added_layer(module) and module_op(module) and path not in in_float
    }


def current_plan(model: nn.Module, plan: Plan) -> Plan:
    """Return ``plan`` with the calls that untraced code has made, and with the layers that ``model`` has now."""
    modules, in_float = dict(model.named_modules(remove_duplicate=False)), {op.name for op in plan.float_ops}
    found = [op for sites in model.modules() if isinstance(sites, Sites) for op in sites.plans()]
    # A layer left in float may show up again as the call inside it.
    found = [op for op in found if not (op.reason and op.weight_owner in in_float)]
    found = [op for op in found if not op.weight_owner or op.weight_owner in modules]
    # A layer whose weight only a functional call uses is listed as that call.
    borrowed = {op.weight_owner for op in (*found, *plan.ops) if op.weight_owner != op.name}
    present = {each.owner for each in model.modules() if isinstance(each, QuantizedLayer)}

    def is_listed(op: OpPlan) -> bool:
        removed = op.kind in LAYERS and not op.reason and op.name not in present
        called = isinstance(layer := modules.get(op.name), QuantizedLayer) and layer.sites and layer.sites.places()
        return bool(op.node) or not (removed or (op.name in borrowed and not called and not op.reason))

    reason = "it was added after preparing; calibrate again to quantize it"
    added = [
        OpPlan(path, op.kind, reason=reason)
        for path, layer in added_layers(model, plan).items()
        if path not in borrowed and (op := module_op(layer))
    ]
    return replace(plan, ops=(*filter(is_listed, plan.ops), *added, *found))
