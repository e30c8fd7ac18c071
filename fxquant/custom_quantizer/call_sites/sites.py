"""The call sites of one module: making them, and running through them the calls of untraced code."""

import itertools
import re
from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from fxquant.custom_quantizer.call_sites.matching import Claims
from fxquant.custom_quantizer.call_sites.site import Key, Site
from fxquant.custom_quantizer.migration import format1
from fxquant.custom_quantizer.plan import LocalPlan, OpPlan
from fxquant.custom_quantizer.planning import products
from fxquant.custom_quantizer.planning.products import Product
from fxquant.custom_quantizer.rules import Rules
from fxquant.custom_quantizer.uncalibrated import MakesQuantizers, mark_uncalibrated
from fxquant.errors import CheckpointError, ExportError
from fxquant.graph.ops import Op
from fxquant.graph.untraced import places
from fxquant.graph.untraced.places import Place
from fxquant.graph.untraced.products import Call, Source, paused, running_call
from fxquant.kinds import LAYERS, Kind
from fxquant.nn import QuantizedLayer
from fxquant.nn.ranges import quantizers
from fxquant.nn.switches import Switch
from fxquant.utils.matmul import multiply_matrices
from fxquant.utils.modules import join
from fxquant.utils.replicas import original_of, replicate


class Sites(MakesQuantizers):
    """The sites that belong to the module at ``path``. They are its only children."""

    anchor: Tensor  # It follows ``to``, and so shows the device on which to make a site.
    closed = False  # Whether a call that has not been seen is an error, as it is in an export.
    # The products that only methods other than forward have made, outside calibration, each with its method's name.
    waiting: frozenset[tuple[Kind, str]] = frozenset()

    def __init__(self, path: str, rules: Rules) -> None:
        super().__init__()
        self.path, self.rules = path, rules
        self.register_buffer("anchor", torch.zeros(1, dtype=torch.uint8), persistent=False)

    @abstractmethod
    def _plan(self, key: Key, label: str) -> LocalPlan:
        """Return the plan of a new site."""

    def sites(self, key: Key | None = None) -> list[Site]:
        """Return all sites, or those with ``key``, in the order of their numbers."""
        return [site for site in self._modules.values() if isinstance(site, Site) and key in (None, site.key)]

    def site(self, name: str, place: Place = ()) -> Site:
        """Return the site called ``name``, which is made at ``place`` if it is new."""
        if not isinstance(site := self._modules.get(name), Site):
            site = self._register(name, self._build(name))
            site.place = place
        return site

    def places(self) -> dict[str, Place]:
        return {site.key.name(site.number): site.place for site in self.sites()}

    def agree_on_sites(self, copies: Iterable[Mapping[str, Place]]) -> None:
        """Make and renumber the sites so that all copies of the model have the same, given the ``places`` of each."""
        wanted: dict[str, Place] = {}
        for name, place in (item for each in copies for item in each.items()):
            key, number = Key.parse(name)
            if not any(Key.parse(other)[0] == key and places.is_same(there, place) for other, there in wanted.items()):
                wanted[_free_name(key, wanted, number)] = place
        own, self._modules = self.sites(), {}
        for name, place in wanted.items():
            site = self.site(name, place)
            for earlier in own:
                same_settings = replace(earlier.plan, name=site.label) == site.plan
                if earlier.key == site.key and places.is_same(earlier.place, place) and same_settings:
                    earlier.number, earlier.plan = site.number, site.plan
                    self._register(name, earlier)

    def _claims(self, call: Call) -> Claims:
        fresh = Claims(self.switch.observe is not None)
        return fresh if call.invocation is None else call.invocation.claims.setdefault(self, fresh)

    def _add(self, key: Key, call: Call) -> Site:
        """Return a new site for ``call``. A replica of DataParallel copies one that it makes in the original."""
        if self.is_replica:
            with original_of(self) as original, torch.inference_mode(False):
                site = next((each for each in original.sites(key) if places.is_same(each.place, call.place)), None)
                site = replicate(site or original._make(key, call), self.anchor.device)
            self._register(key.name(site.number), site)
        else:
            site = self._make(key, call)
        self._claims(call).taken[site] = call.place
        return site

    def _make(self, key: Key, call: Call) -> Site:
        site = self._build(name := _free_name(key, self._modules))
        if self.closed and quantizers(site):
            raise ExportError(
                f"The call {site.label!r} is not calibrated. Call fxquant.calibrate(model, batches) "
                "before exporting, with data that takes the same path through the model as the example input."
            )
        if self.switch.observe is None and self.switch.quantize is not None and site.plan.activation:
            self._refuse_if_loaded(site, call)
        site.place = call.place
        self.waiting -= {(key.kind, call.invocation and call.invocation.method)}
        return self._register(name, site)

    def _refuse_if_loaded(self, new: Site, call: Call) -> None:
        """Raise if a loaded model needs a new range, unless it trains and its source is as it was saved."""
        saved = [site for site in self.sites() if site.loaded]
        edited = any(places.was_edited(x.place, call.place) and not format1.is_old(x.place) for x in saved)
        if edited or (self.loaded and not self.training):
            others = f"only for {', '.join(repr(site.label) for site in saved)}" if saved else "nor for any other there"
            raise CheckpointError(
                f"The loaded state has no range for the call {new.label!r}, {others}. Either calibration never took "
                "this path, or the model's source or library has changed since. Call fxquant.calibrate(model, batches)."
            )

    def _build(self, name: str) -> Site:
        key, number = Key.parse(name)
        weight = key.weight.removeprefix(f"{self.path}.").replace(".", "-")
        label = join(self.path, "@".join(filter(None, (key.kind.value, weight, str(number)))))
        with torch.inference_mode(False):
            site = Site(name, self._plan(key, label), self.rules.backend)
            self.switch.apply(site.to(self.anchor.device).train(self.training))
        if self.loaded is not None:
            mark_uncalibrated(site, self.loaded, label)
        return site

    def _register(self, name: str, site: Site) -> Site:
        # Sorted, so that all ranks and all copies list their parameters in one order.
        sites = {**self._modules, name: site}
        self._modules = {x: sites[x] for x in sorted(sites, key=lambda x: (x.split("@")[0], Key.parse(x)[1], x))}
        return site

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *args: Any) -> None:
        format1.rename_sites(state_dict, prefix)
        saved = set()
        for key, value in state_dict.items():
            if found := re.match(rf"{re.escape(prefix)}(\w+@\d+(?:@[^.]+)?)\.", key):
                saved.add(self.site(found[1]))
                if key.endswith("observer_enabled") and not value:
                    self.switch = Switch(quantize="")
        for name, site in self.named_children():
            if site not in saved and not any(each.calibrated for each in quantizers(site).values()):
                site.state_dict(destination=state_dict, prefix=f"{prefix}{name}.")  # It has nothing to lose.
        super()._load_from_state_dict(state_dict, prefix, *args)


def _free_name(key: Key, names: Iterable[str], first: int = 0) -> str:
    """Return the name with the lowest number from ``first`` on that no site of the same kind and weight has."""
    taken = {number for other, number in map(Key.parse, names) if (other.kind, other.weight) == (key.kind, key.weight)}
    return key.name(next(number for number in itertools.count(first) if number not in taken))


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
            y = site.finish(layer.product(x, layer.operands(layer.weight, layer.bias, source), source, output_size))
        return site.followed(y)

    def _plan(self, key: Key, label: str) -> LocalPlan:
        op = products.plan_product(self.rules, self.product, reason=None)
        # All calls share the weight's quantizer, which the layer holds.
        return products.plan_call(self.rules, self.product, replace(op, name=label, weight=None, weight_owner=None))


class FunctionSites(Sites):
    """The sites of the functional products in one Python forward, or in one ``fx.wrap`` function."""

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
        if op.kind is Kind.MATMUL and op.operands == (0, 1) and len(args) == 2 and not kwargs:
            return site.finish(multiply_matrices(function, *args))
        return site.followed(site.finish((site.attention if op.kind is Kind.ATTENTION else function)(*args, **kwargs)))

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
        shape = torch.Size(map(int, second.shape))  # Under torch.jit.trace, sizes are tensors.
        return Key(kind, source.name, products.channels_first(shape, axis)[: None if has_blocks else 1])

    def _site_of(self, key: Key, sources: list[Source | None]) -> Site | None:
        """Return the site of the running call, or None if the call runs in float without one."""
        if any(source and source.in_float for source in sources):
            return None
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
            if format1.is_old(site.place) and format1.name_match(site.place, call, past_methods=True):
                return site
        caller = caller.caller
    return None
