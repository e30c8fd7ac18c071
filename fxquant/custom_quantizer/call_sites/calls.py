"""Runs the layers and the functional products that untraced code calls, each through its site."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from fxquant.custom_quantizer.call_sites.site import Key, Site
from fxquant.custom_quantizer.call_sites.sites import Sites
from fxquant.custom_quantizer.migration import format1_sites
from fxquant.custom_quantizer.plan import LocalPlan, OpPlan
from fxquant.custom_quantizer.planning import products
from fxquant.custom_quantizer.planning.products import Product
from fxquant.custom_quantizer.rules import Rules
from fxquant.graph.ops import Op
from fxquant.graph.untraced.products import Call, Source, paused, running_call
from fxquant.kinds import LAYERS, Kind
from fxquant.nn import QuantizedLayer
from fxquant.utils.modules import join


class LayerSites(Sites):
    """The sites of one quantized layer that untraced code can call."""

    def __init__(self, product: Product, rules: Rules) -> None:
        super().__init__(product.name, rules)
        self.product, self.key = product, Key(product.kind)

    def call_layer(self, layer: QuantizedLayer, x: Tensor, output_size: list[int] | None) -> Tensor:
        call = running_call()
        with paused():
            site = self._claims(call).find(self.sites(), call, weighted=True) or self._add(self.key, call)
            source = site.input(0)
            x = x if source is None else source(x)
            return site.finish(layer.product(x, layer.operands(layer.weight, layer.bias, source), source, output_size))

    def _plan(self, key: Key, label: str) -> LocalPlan:
        op = products.plan_product(self.rules, self.product, reason=None)
        # All calls share the weight's quantizer, which the layer holds.
        return products.plan_call(self.rules, self.product, replace(op, name=label, weight=None, weight_owner=None))


class FunctionSites(Sites):
    """The sites of the functional products in one Python forward, or in one ``fx.wrap`` function."""

    # The products that only methods other than forward have made, outside calibration, each with its method's name.
    waiting: frozenset[tuple[Kind, str]] = frozenset()

    def call_function(
        self,
        function: Callable[..., Tensor],
        op: Op,
        args: list[Any],
        kwargs: dict[str, Any],
        source_of: Callable[[object], Source | None],
    ) -> Tensor:
        """Call a product with its operands quantized. ``source_of`` names the parameter behind a constant."""
        operands = [args[index] for index in op.operands if index < len(args)]
        if len(operands) < len(op.operands) or not all(torch.is_tensor(x) and x.is_floating_point() for x in operands):
            return function(*args, **kwargs)
        sources = [source_of(each) for each in operands]
        if any(source and source.in_float for source in sources):
            return function(*args, **kwargs)
        weight = None if function is torch.einsum else sources[1]
        site = self._site_of(self._key(op.kind, weight, operands[1]), sources)
        if site is None or site.plan.reason:
            return function(*args, **kwargs)
        for position, index in enumerate(op.operands):
            if (quantizer := site.input(position)) is not None:
                args[index] = quantizer(args[index])
        if site.plan.weight is not None:
            index = op.operands[1]
            if op.kind in LAYERS and len(args) > 2 and source_of(args[2]):
                args[index], args[2] = site.weights(args[index], args[2], site.input(0))
            else:
                args[index], _ = site.weights(args[index], None, site.input(0))
        if op.parameters[1:2] in (("batch1",), ("mat1",)) and args[0].dim() > 1:
            # What baddbmm or addmm adds may be a mask, which must not reach the range of the result.
            product = site.finish(args[1] @ args[2] * kwargs.get("alpha", 1))
            return product + args[0] * beta if (beta := kwargs.get("beta", 1)) else product
        return site.finish((site.attention if op.kind is Kind.ATTENTION else function)(*args, **kwargs))

    def plans(self) -> list[OpPlan]:
        """Return the plan of each product seen so far."""
        reason = "calibration did not run this method"
        waiting = [OpPlan(join(self.path, f"{kind.value}@{name}"), kind, reason=reason) for kind, name in self.waiting]
        return [site.plan for site in self.sites()] + sorted(waiting, key=lambda op: op.name)

    def _key(self, kind: Kind, source: Source | None, second: Tensor) -> Key:
        """Return the key of a product whose ``second`` operand is a constant if it has a ``source``."""
        if source is None or (axis := products.operand_axis(kind, second.dim())) is None:
            return Key(kind)
        # One call can meet differently sized slices of a parameter.
        has_blocks = self.rules.settings(source.name.rpartition(".")[0]).weight.scheme.block_size
        return Key(kind, source.name, products.channels_first(second.shape, axis)[: None if has_blocks else 1])

    def _site_of(self, key: Key, sources: list[Source | None]) -> Site | None:
        """Return the site of the running call, or None if the call runs in float without one."""
        call = running_call()
        assert call.invocation is not None
        if site := self._claims(call).find(self.sites(key), call, bool(key.weight)) or _format1_site(key, call):
            return site
        if all(sources) and not call.invocation.in_forward:
            return None  # A method computes a weight, as in merging an adapter.
        if self.switch.observe is None or self.switch.quantize is not None:  # This is no calibration.
            if any(source and source.added for source in sources):
                return None
            if not (key.weight or call.invocation.in_forward or self.closed):  # It may be a loss or a metric.
                self.waiting |= {(key.kind, call.invocation.method)}
                return None
        return self._add(key, call)

    def _make(self, key: Key, call: Call) -> Site:
        site = super()._make(key, call)
        self.waiting -= {(key.kind, call.invocation and call.invocation.method)}
        return site

    def _plan(self, key: Key, label: str) -> LocalPlan:
        owner = key.weight.rpartition(".")[0] if key.weight else self.path
        product = Product(label, key.kind, owner, key.shape, products.operand_axis(key.kind, 2) if key.weight else None)
        op = products.plan_product(self.rules, product, products.float_reason(self.rules, product))
        return products.plan_call(self.rules, product, replace(op, weight_owner=owner if key.weight else None))


def _format1_site(key: Key, call: Call) -> Site | None:
    """Return the site that format 1 kept for a method other than forward, in the module that called the method."""
    caller = call.invocation and call.invocation.caller
    while caller:
        for site in caller.sites.sites(key) if isinstance(caller.sites, Sites) else ():
            if format1_sites.is_old(site.place) and format1_sites.name_match(site.place, call, past_methods=True):
                return site
        caller = caller.caller
    return None
