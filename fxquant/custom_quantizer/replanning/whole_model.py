"""Prepares a prepared model once more, in place, so that it is laid out as a freshly prepared one would be.

PEFT's ``merge_and_unload`` and ``unload`` need that. They return the network inside, whose layers have other names and
no wrappers any more. It is prepared again and takes over the ranges, so it is saved and exported like any other.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor, fx, nn

from fxquant.config import Config
from fxquant.custom_quantizer.backends import Backend
from fxquant.custom_quantizer.call_sites import Site
from fxquant.custom_quantizer.migration.format1 import TRACED_AS_IN_FORMAT_1
from fxquant.custom_quantizer.migration.renamed_quantizers import follow_roles, roles_of
from fxquant.custom_quantizer.preparation import Preparation, preparation_of
from fxquant.custom_quantizer.replanning.region import switch_of
from fxquant.custom_quantizer.rules import Rules, is_under
from fxquant.custom_quantizer.uncalibrated import after_loading, mark_uncalibrated
from fxquant.errors import ConfigError
from fxquant.graph.sync.channel_factors import drop_broken_factors
from fxquant.graph.sync.install import regions_of
from fxquant.graph.sync.mixins import TracedModule
from fxquant.graph.tracing.foreign_norms import restore_norms
from fxquant.graph.tracing.graph_modules import GRAPH_STATE
from fxquant.graph.tracing.tracer import CONSTANT
from fxquant.nn import QuantizedLayer
from fxquant.nn.stored import StoredWeights
from fxquant.utils.modules import is_inserted, join, retract, user_class

_CAPTURE_STATE = ("_live", "_link", "_sites_path", "_graph_root")
_GONE = "<gone>"  # The names of the modules that went with the adapters start with it.
_SERVING = ("fxquant.custom_quantizer.", "fxquant.nn.ranges")
_LAYER_CHILDREN = ("weight_fake_quant", "sites")
_LAYER_STATE = ("bn", "fused_activation", "sites", "output_axis", "bias_bit", "owner", "folds_batch_statistics")


@dataclass(frozen=True)
class Preparer:
    """The function that prepares a model in place, and those of its arguments that are code, which are not saved."""

    function: Callable[[nn.Module, Backend, Config, fx.Tracer | None, bool], None]
    passes: tuple[Callable[..., object], ...] = ()
    tracer: fx.Tracer | None = None

    def prepare_again(self, model: nn.Module, earlier: Preparation | None = None, config: Config | None = None) -> None:
        """Replace all quantizers of ``model`` by new ones without ranges. Its own modules and tensors stay."""
        earlier = earlier or preparation_of(model)
        config = config or earlier.rules.config
        if earlier.custom_code and not (self.passes or self.tracer):
            raise ConfigError(
                f"The model has to be prepared anew, and its {' and '.join(earlier.custom_code)} did not survive "
                "pickling. Pass it between processes with fxquant.save and fxquant.load."
            )
        _unprepare(model)
        config = replace(config, passes=self.passes, batch_norm="merged" if earlier.merged_bn else config.batch_norm)
        self.function(model, earlier.rules.backend, config, self.tracer, earlier.freeze_bn)

    def __deepcopy__(self, memo: object) -> "Preparer":
        return self

    def __reduce__(self) -> tuple[object, ...]:
        return Preparer, (self.function,)  # Passes and tracers are often local functions, which do not pickle.


def _inserted_children(module: nn.Module) -> list[str]:
    """Return the names of the children that preparing has given to ``module``."""
    own = _LAYER_CHILDREN if isinstance(module, QuantizedLayer | StoredWeights) else ()
    return [name for name, child in module._modules.items() if is_inserted(child) or name in own]


def _unprepare(model: nn.Module) -> None:
    """Take out of ``model`` all that preparing put in."""
    for module in list(model.modules()):
        for name in _inserted_children(module):
            del module._modules[name]
    for module in model.modules():
        state, names = vars(module), [*_CAPTURE_STATE]
        names += _LAYER_STATE if isinstance(module, QuantizedLayer) else ()
        names += ("owner", "find_head", "rounds_inputs") if isinstance(module, StoredWeights) else ()
        names += GRAPH_STATE if isinstance(module, TracedModule) else ()
        for name in names:
            state.pop(name, None)
        if "_own_forward" in state:
            state["forward"] = state.pop("_own_forward")
        for name in [name for name in module._non_persistent_buffers_set if name.startswith(CONSTANT)]:
            delattr(module, name)
        if hasattr(type(module), "float_class"):
            retract(module)
    hooks = model._load_state_dict_post_hooks
    for key in [key for key, hook in hooks.items() if hook is after_loading]:
        del hooks[key]


def make_float(model: nn.Module) -> nn.Module:
    """Turn a prepared model into a float model in place, and return it."""
    _unprepare(model)
    restore_norms(model)
    if TRACED_AS_IN_FORMAT_1 in model._buffers:
        delattr(model, TRACED_AS_IN_FORMAT_1)
    held: Any
    for module in model.modules():
        # The record of preparing, and the hooks and methods that serve the prepared model.
        for held in (vars(module), module._load_state_dict_pre_hooks, module._forward_hooks):
            for key, value in list(held.items()):
                if type(getattr(value, "hook", value)).__module__.startswith(_SERVING):
                    del held[key]
    return model


def follow_peft_unloading(model: nn.Module, preparer: Preparer) -> None:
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
        """Return the unloaded network, prepared anew and with the ranges that the model has."""
        earlier, switch = preparation_of(self.model), switch_of(self.model)
        before, roles = dict(self.model.named_modules()), roles_of(self.model)
        result = getattr(user_class(self.tuner), self.method)(self.tuner, *args, **kwargs)
        after = {module: path for path, module in result.named_modules()}
        names = {path: after.get(module, join(_GONE, path)) for path, module in before.items()}
        state = dict(_quantizer_state(before, names))
        unfolded = [layer for layer in after if isinstance(layer, QuantizedLayer) and layer.bn is None]

        inner = next(path for path, module in before.items() if module is result)
        self.preparer.prepare_again(result, earlier, _renamed_config(earlier.rules, names, inner, {*after.values()}))
        switch.apply(result)
        roles = {names[name]: [role._replace(layer=names[role.layer]) for role in own] for name, own in roles.items()}
        state = follow_roles(state, roles, result, exactly=False)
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
        for child in _inserted_children(module):
            added = module.get_submodule(child)
            sites = {name: _site_name(site, names) for name, site in added.named_children() if isinstance(site, Site)}
            for key, value in added.state_dict().items():
                first, dot, rest = key.partition(".")
                yield join(names[join(path, child)], sites.get(first, first) + dot + rest), value


def _site_name(site: Site, names: Mapping[str, str]) -> str:
    owner, _, weight = site.key.weight.rpartition(".")
    return site.key._replace(weight=weight and join(names.get(owner, owner), weight)).name(site.number)


def config_of_part(rules: Rules, part: str) -> Config:
    """Return the config that selects in the module at the path ``part``, prepared by itself, what ``rules`` do."""
    inside = {path: path.removeprefix(part).removeprefix(".") for path in rules.paths if is_under(path, part)}
    names = {path: inside.get(path, join(_GONE, path)) for path in rules.paths}
    return _renamed_config(rules, names, part, {*inside.values()})


def _renamed_config(rules: Rules, names: Mapping[str, str], inner: str, present: set[str]) -> Config:
    """Return the config that selects in the unloaded network, once at the path ``inner``, what ``rules`` did."""

    def successor(path: str) -> str | None:
        """Return the new name of a module. A layer replaces its wrapper, and the network the modules around it."""
        if is_under(inner, path):
            return ""
        name = path.removeprefix(f"{inner}.") if names[path].startswith(_GONE) else names[path]
        return name if name in present and is_under(path, inner) else None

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
