"""The call sites of one module: finding the site of a call, making new ones, and keeping copies of a model alike."""

import itertools
import re
from abc import abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from fxquant.custom_quantizer.call_sites.matching import Claims
from fxquant.custom_quantizer.call_sites.site import Key, Site
from fxquant.custom_quantizer.migration import format1_sites
from fxquant.custom_quantizer.plan import LocalPlan
from fxquant.custom_quantizer.rules import Rules
from fxquant.custom_quantizer.uncalibrated import MakesQuantizers, mark_uncalibrated
from fxquant.errors import CheckpointError, ExportError
from fxquant.graph.untraced import places
from fxquant.graph.untraced.places import Place
from fxquant.graph.untraced.products import Call
from fxquant.nn.ranges import quantizers
from fxquant.nn.switches import Switch
from fxquant.utils.modules import join
from fxquant.utils.replicas import original_of, replicate


class Sites(MakesQuantizers):
    """The sites that belong to the module at ``path``. They are its only children."""

    anchor: Tensor  # It follows ``to``, and so shows the device on which to make a site.
    closed = False  # Whether a call that has not been seen is an error, as it is in an export.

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
        """Return the place of each site by its name."""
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
        return self._register(name, site)

    def _refuse_if_loaded(self, new: Site, call: Call) -> None:
        """Raise if a loaded model needs a new range, unless it trains and its source is as it was saved."""
        saved = [site for site in self.sites() if site.loaded]
        edited = any(places.was_edited(x.place, call.place) and not format1_sites.is_old(x.place) for x in saved)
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
        self._modules = dict(sorted({**self._modules, name: site}.items(), key=lambda item: _order(item[0])))
        return site

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *args: Any) -> None:
        format1_sites.rename_sites(state_dict, prefix)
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


def _order(name: str) -> tuple[str, int, str]:
    key, number = Key.parse(name)
    return key.kind.value, number, name
