"""Makes a prepared model of what PEFT's ``merge_and_unload`` and ``unload`` return, if a PEFT model was prepared.

They return the network inside, whose layers have other names and no wrappers any more. It is prepared again, as the
same float network would be, and takes over the ranges. So it is planned, saved and exported like any other.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor, nn

from fxquant.config import Config
from fxquant.custom_quantizer.call_sites import Site
from fxquant.custom_quantizer.migration.renamed_quantizers import follow_roles, renamed_roles, roles_of
from fxquant.custom_quantizer.preparation import preparation_of
from fxquant.custom_quantizer.replanning.region import switch_of
from fxquant.custom_quantizer.replanning.whole_model import Preparer, inserted_children
from fxquant.custom_quantizer.rules import Rules, is_under
from fxquant.custom_quantizer.uncalibrated import mark_uncalibrated
from fxquant.graph.sync.channel_factors import drop_broken_factors
from fxquant.graph.sync.install import regions_of
from fxquant.nn import QuantizedLayer
from fxquant.utils.modules import join, user_class

_GONE = "<gone>"  # The names of the modules that went with the adapters start with it.


def follow_unloading(model: nn.Module, preparer: Preparer) -> None:
    """Wrap the methods that unload adapters, if ``model`` is one of PEFT's models or tuners."""
    for tuner in (model, model._modules.get("base_model")):
        for method in ("merge_and_unload", "unload"):
            if tuner is not None and hasattr(type(tuner), method) and "peft_config" in vars(tuner):
                vars(tuner)[method] = _Unloading(model, tuner, method, preparer)


@dataclass(frozen=True, eq=False)
class _Unloading:
    """Stands in for a method of the tuner, to which PEFT's model passes these calls."""

    model: nn.Module
    tuner: nn.Module
    method: str
    preparer: Preparer

    def __call__(self, *args: object, **kwargs: object) -> nn.Module:
        unload = getattr(user_class(self.tuner), self.method)
        return _prepared_result(self.model, self.preparer, lambda: unload(self.tuner, *args, **kwargs))


def _prepared_result(model: nn.Module, preparer: Preparer, unload: Callable[[], nn.Module]) -> nn.Module:
    """Return what ``unload`` returns, prepared anew and with the ranges that ``model`` has."""
    earlier, switch, before = preparation_of(model), switch_of(model), dict(model.named_modules())
    roles = roles_of(model)
    result = unload()
    after = {module: path for path, module in result.named_modules()}
    names = {path: after.get(module, join(_GONE, path)) for path, module in before.items()}
    state = dict(_quantizer_state(before, names))
    unfolded = [layer for layer in after if isinstance(layer, QuantizedLayer) and layer.bn is None]

    inner = next(path for path, module in before.items() if module is result)
    preparer.prepare_again(result, earlier, _renamed_config(earlier.rules, names, inner, {*after.values()}))
    switch.apply(result)
    state = follow_roles(state, renamed_roles(roles, names), result, exactly=False)
    # A weight's grid does not outlast the folding of a BN. It needs no data to be found again.
    refolded = tuple(f"{after[layer]}.weight_fake_quant." for layer in unfolded if layer.bn is not None)
    result.load_state_dict({key: x for key, x in state.items() if not key.startswith(refolded)}, strict=False)
    for region in regions_of(result):
        drop_broken_factors(region)
    mark_uncalibrated(result, loaded=False)
    return result


def _quantizer_state(modules: Mapping[str, nn.Module], names: Mapping[str, str]) -> Iterator[tuple[str, Tensor]]:
    """Yield the state of all that preparing added to ``modules``, under the new ``names`` of the modules."""
    for path, module in modules.items():
        for child in inserted_children(module):
            added = module.get_submodule(child)
            sites = {name: _site_name(site, names) for name, site in added.named_children() if isinstance(site, Site)}
            for key, value in added.state_dict().items():
                first, dot, rest = key.partition(".")
                yield join(names[join(path, child)], sites.get(first, first) + dot + rest), value


def _site_name(site: Site, names: Mapping[str, str]) -> str:
    owner, _, weight = site.key.weight.rpartition(".")
    return site.key._replace(weight=weight and join(names.get(owner, owner), weight)).name(site.number)


def _renamed_config(rules: Rules, names: Mapping[str, str], inner: str, present: set[str]) -> Config:
    """Return the config that selects in the unloaded network, once at the path ``inner``, what ``rules`` did."""

    def successor(path: str) -> str | None:
        """Return the new name of a module. A layer replaces its wrapper, and the network the modules around it."""
        if is_under(inner, path):
            return ""
        name = path.removeprefix(f"{inner}.") if names[path].startswith(_GONE) else names[path]
        return name if name in present else None

    def renamed(selector: str) -> list[str]:
        selected = [path for path in names if rules.selects(selector, path)]
        if selector.startswith("type:") and not all(names[path].startswith(_GONE) for path in selected):
            return [selector]
        if selected:
            return list(dict.fromkeys(name for path in selected if (name := successor(path)) is not None))
        owner, _, operation = selector.rpartition(".")
        if owner not in names:  # A pattern of functional operations.
            return [selector.removeprefix(f"{inner}.")]
        return [] if names[owner].startswith(_GONE) else [join(names[owner], operation)]

    config, layers = rules.config, dict[str, dict[str, Any]]()
    for selector, override in config.layers.items():
        for name in renamed(selector):
            earlier = layers.pop(name, {})
            nested = {key: earlier[key] | x for key, x in override.items() if isinstance(earlier.get(key), dict)}
            layers[name] = {**earlier, **override, **nested}
    quantizer = {
        key: [name for each in rules.listed(key) for name in renamed(each)] if "_module_" in key else value
        for key, value in config.quantizer.items()
    }
    preserved = {name: each for path, each in config.preserve_attr.items() if (name := names[path]) in present}
    return replace(config, layers=layers, quantizer=quantizer, preserve_attr=preserved)
