"""The quantizers of untraced code, made as its calls are first seen, by the same table and rules as a graph's.

A site's name holds all that is needed to make it again, so loading a state dict restores it: ``<kind>@<number>``,
or ``<kind>@<number>@<weight's name>@<channels>`` with dashes for dots. For a scheme with blocks the weight's other
sizes follow. The number counts the calls of that kind and weight in the order in which they were first seen, so
nothing in a name depends on the source. ``matching.py`` decides which call a site belongs to.
"""

import itertools
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fxquant.custom_quantizer import format1
from fxquant.custom_quantizer.factory import build_quantizer
from fxquant.custom_quantizer.matching import Claims
from fxquant.custom_quantizer.missed import MakesQuantizers, mark_missed
from fxquant.custom_quantizer.plan import OpPlan
from fxquant.custom_quantizer.planner import operand_axis
from fxquant.custom_quantizer.rules import Rules
from fxquant.errors import CheckpointError, ExportError
from fxquant.graph import places
from fxquant.graph.ops import Op
from fxquant.graph.places import Place
from fxquant.graph.untraced import Call, Source, paused, running_call
from fxquant.kinds import LAYERS, Kind
from fxquant.nn import QuantizedAttention, QuantizedLayer, QuantizedWeights
from fxquant.nn.ranges import quantizers
from fxquant.nn.switches import Switch
from fxquant.observer import RangeObserver
from fxquant.utils.modules import join
from fxquant.utils.replicas import original_of, replicate

_INPUT = "input{}_post_act_fake_quantizer"


class Key(NamedTuple):
    """What a site's name says besides its number. Only sites with equal keys can stand in for each other."""

    kind: Kind
    weight: str = ""  # The name of a functional call's weight.
    shape: tuple[int, ...] = ()  # Its output channels first.

    @classmethod
    def parse(cls, name: str) -> tuple["Key", int]:
        kind, number, *weight = name.split("@")
        return cls(Kind(kind), "".join(weight[:1]).replace("-", "."), tuple(map(int, weight[1:]))), int(number)

    def name(self, number: int) -> str:
        weight = (self.weight.replace(".", "-"), *self.shape) if self.weight else ()
        return "@".join(map(str, (self.kind.value, number, *weight)))


def layer_key(layer: QuantizedLayer) -> Key:
    return Key(Kind.LINEAR if isinstance(layer, nn.Linear) else Kind.DECONV if layer.transposed else Kind.CONV)


class Site(nn.Module):
    """The quantizers around one call, and the place of that call."""

    def __init__(
        self, name: str, plan: OpPlan, rules: Rules, operands: int, input_channels: tuple[int | None, int]
    ) -> None:
        super().__init__()
        self.key, self.number = Key.parse(name)
        self.plan = plan
        self.place: Place = ()
        self.loaded = False  # Whether the place comes from a state dict, and so perhaps from other source.
        if plan.weight is not None:
            quantizer = build_quantizer(plan.weight, plan.axis, plan.channels, for_weight=True)
            self.weights = QuantizedWeights(quantizer, rules.backend.bias_bit, plan.axis or 0, plan.weight_owner or "")
        if plan.activation is None:
            return
        for index in range(operands):
            self.add_module(_INPUT.format(index), build_quantizer(plan.activation, *input_channels))
        if operands == 1 and self.input(0).axis is None:
            self.input(0).rescaling = "weights"
        if plan.kind is Kind.ATTENTION:
            self.attention = QuantizedAttention(build_quantizer(plan.activation))
        if plan.kind in rules.backend.outputs:
            self.output_post_act_fake_quantizer = build_quantizer(plan.activation)
            self.output_post_act_fake_quantizer.rescaling = "output"
        elif rules.backend.table:
            self.output_post_act_range = RangeObserver()

    @property
    def label(self) -> str:
        return self.plan.name

    @property
    def calibrated(self) -> bool:
        return all(each.calibrated for each in quantizers(self).values())

    def input(self, index: int) -> Any:
        return self._modules.get(_INPUT.format(index))

    def finish(self, result: Tensor) -> Tensor:
        last = self._modules.get("output_post_act_fake_quantizer") or self._modules.get("output_post_act_range")
        return result if last is None else last(result)

    def get_extra_state(self) -> Tensor:
        return places.to_tensor(self.place)

    def set_extra_state(self, state: Tensor) -> None:
        if (place := places.from_tensor(state)) != self.place:
            self.place, self.loaded = place, True


class Sites(MakesQuantizers):
    """The sites of one Python forward, one opaque function, or one layer that untraced code calls.

    Only those of a layer are given ``input_channels``: the axis of its input's channels, and their number.
    """

    anchor: Tensor
    closed = False  # Whether a call that has not been seen is an error, as it is in an export.

    def __init__(
        self, path: str, rules: Rules, edge: bool = False, input_channels: tuple[int | None, int] | None = None
    ) -> None:
        super().__init__()
        self.path, self.rules, self.edge, self.input_channels = path, rules, edge, input_channels
        self.waiting: frozenset[tuple[Kind, str]] = frozenset()  # The products that only these methods have made.
        self.register_buffer("anchor", torch.zeros(1, dtype=torch.uint8), persistent=False)  # It follows .to().

    def call_layer(self, layer: QuantizedLayer, x: Tensor, output_size: list[int] | None) -> Tensor:
        key, call = layer_key(layer), running_call()
        with paused():
            site = self._find(key, call) or self._add(key, call)
            x = x if site.input(0) is None else site.input(0)(x)
            operands = layer.operands(layer.weight, layer.bias, site.input(0))
            return site.finish(layer.product(x, operands, site.input(0), output_size))

    def call_function(
        self, function: Any, op: Op, args: list[Any], kwargs: dict[str, Any], source_of: Callable[[Any], Source | None]
    ) -> Any:
        operands = [args[index] for index in op.operands if index < len(args)]
        if len(operands) < len(op.operands) or not all(torch.is_tensor(x) and x.is_floating_point() for x in operands):
            return function(*args, **kwargs)
        site = self._functional_site(function, op.kind, operands, [source_of(each) for each in operands])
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

    def _functional_site(self, function: Any, kind: Kind, operands: list[Tensor], sources: list[Source | None]) -> Any:
        """Return the site of a functional product, or None if it runs in float without one."""
        if any(source and source.in_float for source in sources):
            return None
        key, weight = Key(kind), sources[1]
        axis = operand_axis(kind, operands[1].dim()) if weight and function is not torch.einsum else None
        if weight and axis is not None:
            blocks = self.rules.settings(weight.name.rpartition(".")[0]).weight.scheme.block_size
            # One call can meet differently sized slices of a parameter.
            key = Key(kind, weight.name, tuple(operands[1].movedim(axis, 0).shape[: None if blocks else 1]))
        call = running_call()
        assert call.invocation is not None
        if site := self._find(key, call) or self._kept_by_a_caller(key, call):
            return site
        if all(sources) and not call.invocation.in_forward:
            return None  # A method computes a weight, as in merging an adapter.
        if self.switch.observe is None or self.switch.quantize is not None:  # This is no calibration.
            if any(source and source.added for source in sources):
                return None
            if not (key.weight or call.invocation.in_forward or self.closed):  # It may be a loss or a metric.
                self.waiting |= {(kind, call.invocation.method)}
                return None
        return self._add(key, call)

    def _claims(self, call: Call) -> Claims:
        fresh = Claims(self.switch.observe is not None)
        return fresh if call.invocation is None else call.invocation.claims.setdefault(self, fresh)

    def _sites(self, key: Key | None = None) -> list[Site]:
        return [site for site in self._modules.values() if isinstance(site, Site) and key in (None, site.key)]

    def _find(self, key: Key, call: Call) -> Any:
        return self._claims(call).find(self._sites(key), call, bool(key.weight or self.input_channels))

    def _kept_by_a_caller(self, key: Key, call: Call) -> Site | None:
        """In format 1, the products of a method other than forward belonged to the module that called it."""
        caller = call.invocation and call.invocation.caller
        while caller:
            for site in caller.sites._sites(key):
                if format1.is_old(site.place) and format1.name_match(site.place, call, past_methods=True):
                    return site
            caller = caller.caller
        return None

    def _add(self, key: Key, call: Call) -> Any:
        if self.is_replica:
            with original_of(self) as original, torch.inference_mode(False):
                site = next((each for each in original._sites(key) if places.is_same(each.place, call.place)), None)
                site = replicate(site or original._make(key, call), self.anchor.device)
            self._register(key.name(site.number), site)
        else:
            site = self._make(key, call)
        self._claims(call).taken[site] = call.place
        return site

    def _make(self, key: Key, call: Call) -> Site:
        numbers = {site.number for site in self._sites() if site.key[:2] == key[:2]}
        name = key.name(next(number for number in itertools.count() if number not in numbers))
        site = self._build(name)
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
        """A loaded model makes no range, except where training takes a path that its source has always had."""
        saved = [site for site in self._sites() if site.loaded]
        edited = any(places.was_edited(site.place, call.place) and not format1.is_old(site.place) for site in saved)
        if edited or (self.loaded and not self.training):
            others = f"only for {', '.join(repr(site.label) for site in saved)}" if saved else "nor for any other there"
            raise CheckpointError(
                f"The loaded state has no range for the call {new.label!r}, {others}. Either calibration never took "
                "this path, or the model's source or library has changed since. Call fxquant.calibrate(model, batches)."
            )

    def site(self, name: str, place: Place = ()) -> Site:
        """Return the site called ``name``, which is made at ``place`` if it is new."""
        if name not in self._modules:
            self._register(name, self._build(name)).place = place
        return self._modules[name]  # type: ignore[return-value]

    def _register(self, name: str, site: Site) -> Site:
        # Sorted, so that all ranks and all copies list their parameters in one order.
        self._modules = dict(sorted({**self._modules, name: site}.items(), key=lambda item: _order(item[0])))
        return site

    def _build(self, name: str) -> Site:
        key, number = Key.parse(name)
        kind, own_layer = key.kind, self.input_channels is not None
        owner = key.weight.rpartition(".")[0] if key.weight else self.path
        label = self._label(key, number)
        subject = owner if own_layer else label
        reason = None
        if not own_layer:
            reason = self.rules.unsupported(kind, label, key.shape or None, 0, owner=owner)
            reason = reason or self.rules.exclusion(label, kind.value, owner=owner)
        settings = self.rules.settings(subject, self.edge, owner=owner)
        if reason:
            plan = OpPlan(label, kind, reason=reason)
        elif key.weight:
            channels = settings.weight_scales(key.shape, 0)
            plan = OpPlan(label, kind, None, settings.weight, settings.input, operand_axis(kind, 2), channels)
        else:
            plan = OpPlan(label, kind, activation=settings.input)
        plan = replace(plan, weight_owner=owner if key.weight else None)
        operands = 1 if key.weight or own_layer else 3 if kind is Kind.ATTENTION else 2
        with torch.inference_mode(False):
            site = Site(name, plan, self.rules, operands, self.input_channels or (None, 1))
            self.switch.apply(site.to(self.anchor.device).train(self.training))
        if self.loaded is not None:
            mark_missed(site, bool(self.loaded), label)
        return site

    def _label(self, key: Key, number: int) -> str:
        """Return the name that the plan shows, and by which a config selects the call."""
        weight = key.weight.removeprefix(f"{self.path}.").replace(".", "-")
        return join(self.path, "@".join(filter(None, (key.kind.value, weight, str(number)))))

    def plans(self) -> list[OpPlan]:
        """Return the plan of each functional product seen so far."""
        reason = "calibration did not run this method"
        waiting = [OpPlan(join(self.path, f"{kind.value}@{name}"), kind, reason=reason) for kind, name in self.waiting]
        own = [] if self.input_channels else [site.plan for site in self._sites()]
        return own + sorted(waiting, key=lambda op: op.name)

    def places(self) -> dict[str, Place]:
        return {site.key.name(site.number): site.place for site in self._sites()}

    def agree_on_sites(self, models: Iterable[Mapping[str, Place]]) -> None:
        """Make and number the sites as all copies of the model will that are given the same ``places()`` of each."""
        wanted: dict[str, Place] = {}
        for name, place in (item for each in models for item in each.items()):
            key, number = Key.parse(name)
            known = [(*Key.parse(other), there) for other, there in wanted.items()]
            if not any(other == key and places.is_same(there, place) for other, _, there in known):
                used = {taken for other, taken, _ in known if other[:2] == key[:2]}
                wanted[key.name(next(free for free in itertools.count(number) if free not in used))] = place
        own, self._modules = self._sites(), {}
        for name, place in wanted.items():
            site = self.site(name, place)
            for earlier in own:
                same_settings = replace(earlier.plan, name=site.label) == site.plan
                if earlier.key == site.key and places.is_same(earlier.place, place) and same_settings:
                    earlier.number, earlier.plan = site.number, site.plan
                    self._register(name, earlier)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        format1.migrate(state_dict, prefix)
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


def _order(name: str) -> tuple[str, int, str]:
    key, number = Key.parse(name)
    return key.kind.value, number, name
