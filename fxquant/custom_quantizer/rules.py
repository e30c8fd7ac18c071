"""Finds the settings of each layer: the backend's, then the config's, then each matching override in order."""

import copy
from collections.abc import Collection
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase

from torch import Tensor, nn

from fxquant.config import STORED_KEYS, Config, QConfig, QuantizerSettings, type_selector
from fxquant.custom_quantizer.backends import Backend
from fxquant.custom_quantizer.backends.base import BLOCK_LIMITS, WEIGHT, Limits
from fxquant.custom_quantizer.factory import FakeQuantizeDict, ObserverDict, check_settings
from fxquant.errors import ConfigError, suggest
from fxquant.fake_quantize import FakeQuantize, TrackingFakeQuantize
from fxquant.graph.ops import function_op, qualified_name
from fxquant.kinds import Kind
from fxquant.scheme import QuantizeScheme

_STORED_LIMITS = Limits(max_bit=8, fixed=("per_channel", "unsigned", "ties_up", "bounded_pairs", "dynamic"))
_NARROW_TABLE = {"block_size": 32, "symmetry": False}  # What a table of 4 bits or fewer starts from.


def function_name(function: object) -> str:
    """Return the name by which a config selects a function: its kind, which all spellings share, or its own name."""
    if isinstance(function, str):
        op = function_op(getattr(Tensor, function, None))
        return op.kind.value if op else function
    op = function_op(function)
    return op.kind.value if op else qualified_name(function)


def highest_precision(backend: Backend, reason: str) -> dict[str, object] | None:
    """Return the entry of ``layers`` that computes an operation as exactly as the runtime can.

    That is float, with ``reason`` in the plan, or else the widest integers. None means that nothing is wider than
    the backend's default.
    """
    if Kind.ADD not in backend.inputs or backend.table:  # TensorRT, which reads the tables, always has float.
        return {"exclude": reason}
    roles = (("w", backend.weight, backend.weight_limits), ("a", backend.activation, backend.activation_limits))
    return {f"{x}_qscheme": {"bit": most.max_bit} for x, own, most in roles if most.max_bit > own.scheme.bit} or None


def inputs_in_blocks(backend: Backend, block_size: int) -> dict[str, object]:
    """Return the settings by which a layer with weights in blocks gets the runtime's integer kernel, if it has one."""
    if backend.block_weight is None or not backend.activation_limits.dynamic:
        return {}
    scheme = {"dynamic": True, "block_size": block_size}
    return {"weight_only": False, "a_qscheme": scheme, "a_observer": "MinMaxObserver"}


def is_under(name: str, parent: str) -> bool:
    """Return whether a dotted name is ``parent`` or lies beneath it. All names lie beneath the empty one."""
    return not parent or f"{name}.".startswith(f"{parent}.")


def _module_part(name: str) -> str:
    """Return the module in whose untraced code a call stands. Any other name is returned whole."""
    return name.partition("@")[0].rpartition(".")[0] if "@" in name else name


@dataclass(frozen=True)
class LayerSettings:
    """How to quantize a layer's weight and its input. Only a weight matrix takes a ``dynamic`` input."""

    weight: QuantizerSettings
    activation: QuantizerSettings
    weight_only: bool = False
    dynamic: QuantizerSettings | None = None


class Rules:
    """A config, bound to one model and one backend. It holds only names, so copies of the model can share it.

    A selector that matches a module covers all that the module holds and calls. Any other selector in ``layers``
    names functional operations, and covers nothing else.
    """

    def __init__(self, model: nn.Module, backend: Backend, config: Config) -> None:
        if config.quantizer.get("academic_mode"):
            backend = replace(backend, folds=False)
        self.backend, self.config = backend, replace(config, passes=())
        self._resolved: dict[tuple[tuple[str, ...], bool], LayerSettings] = {}
        self._types: dict[str, set[str]] = {}  # The type selectors that match each module, by its path.
        self._bind("", model)
        self._excluded_modules = [*self.listed("exclude_module_name"), *self.listed("exclude_module_type")]
        for selector in (*config.layers, *self._excluded_modules):
            if selector not in self._operation_selectors and not self._selects_a_module(selector):
                raise self._no_match(selector)
        for selectors in ((), *((selector,) for selector in config.layers)):
            self._resolve(selectors, edge=False)  # Bad settings are refused even if no layer has them.
            for key in STORED_KEYS:
                self._stored_settings(selectors, key)

    def _bind(self, path: str, module: nn.Module) -> None:
        self._types = {each: types for each, types in self._types.items() if not is_under(each, path)}
        for name, part in module.named_modules(prefix=path, remove_duplicate=False):
            self._types[name] = {type_selector(cls) for cls in type(part).__mro__}
        self._operation_selectors = [
            each for each in self.config.layers if not each.startswith("type:") and not self._selects_a_module(each)
        ]

    def including(self, path: str, module: nn.Module) -> "Rules":
        """Return these rules for the model with ``module`` at ``path``, in place of whatever was there."""
        rules = copy.copy(self)
        rules._bind(path, module)
        return rules

    def __deepcopy__(self, memo: object) -> "Rules":
        return self  # It never changes.

    @property
    def paths(self) -> Collection[str]:
        """The names of the float model's modules."""
        return self._types.keys()

    def listed(self, key: str) -> list[str]:
        """Return the names under one key of ``extra_quantizer_dict``."""
        return names if isinstance(names := self.config.quantizer.get(key), list) else []

    def selects(self, selector: str, path: str) -> bool:
        """Return whether a name pattern or a type matches the module at ``path`` itself."""
        if selector.startswith("type:"):
            return selector in self._types.get(path, ())
        return path == selector or fnmatchcase(path, selector)

    def names(self, path: str) -> bool:
        """Return whether the config's ``layers`` has an entry for this very module or operation."""
        return any(self.selects(selector, path) for selector in self.config.layers)

    def names_with(self, path: str, key: str) -> bool:
        """Return whether an entry of ``layers`` for this very module sets ``key``."""
        return any(key in entry and self.selects(selector, path) for selector, entry in self.config.layers.items())

    def _selects_a_module(self, selector: str) -> bool:
        return any(self.selects(selector, path) for path in self._types)

    def _no_match(self, selector: str, operations: Collection[str] = ()) -> ConfigError:
        known = set().union(*self._types.values()) if selector.startswith("type:") else {*self._types, *operations}
        return ConfigError(f"{selector!r} matches no layer or operation of the model. {suggest(selector, known)}")

    def operation_name(self, name: str) -> str:
        """Return the name of a graph's functional operation, told apart from a module that has the same one."""
        return f"{name}()" if name in self._types else name

    def check_operations(self, names: Collection[str]) -> None:
        """Raise if a selector matches neither a module nor one of ``names``, the graphs' functional operations.

        The calls of untraced code are unknown until the model runs, so only their module is checked.
        """
        for selector in self._operation_selectors:
            untraced = "@" in selector and self._selects_a_module(_module_part(selector))
            if not untraced and not any(self.selects(selector, name) for name in names):
                raise self._no_match(selector, names)

    def _covers(self, selector: str, name: str, owner: str | None) -> bool:
        if selector in self._operation_selectors:
            return name not in self._types and self.selects(selector, name)
        parts = (_module_part(name) if owner is None else owner).split(".")
        return any(self.selects(selector, ".".join(parts[:end])) for end in range(len(parts) + 1))

    def exclusion(self, name: str, function: str = "", node: str = "", *, owner: str | None = None) -> str | None:
        """Return why the module or functional operation ``name`` stays in float, if the config excludes it.

        ``owner`` is the module whose rules an operation follows, by default the one that its name lies under.
        """
        if node in self.listed("additional_node_name"):
            return None
        if node in self.listed("exclude_node_name"):
            return "excluded by exclude_node_name"
        if function in self.listed("exclude_function_type"):
            return "excluded by exclude_function_type"
        entries: list[tuple[str, object]] = [(each, True) for each in self._excluded_modules]
        entries += [(each, entry["exclude"]) for each, entry in self.config.layers.items() if "exclude" in entry]
        for selector, exclude in reversed(entries):  # The last one that applies decides.
            if self._covers(selector, name, owner):
                reason = exclude if isinstance(exclude, str) else f"excluded by {selector!r}"
                return reason if exclude else None
        return None

    def insists_on(self, name: str, node: str, *, owner: str | None = None) -> bool:
        """Return whether the config asks for an operation in so many words, and overrules the backend's advice."""
        asked = (selector for selector, entry in self.config.layers.items() if not entry.get("exclude", True))
        return node in self.listed("additional_node_name") or any(self._covers(each, name, owner) for each in asked)

    def settings(self, name: str, edge: bool = False, *, owner: str | None = None) -> LayerSettings:
        """Return the settings for a module or functional operation, with ``owner`` as for ``exclusion``.

        An ``edge`` layer is among the model's first or last.
        """
        selectors = tuple(selector for selector in self.config.layers if self._covers(selector, name, owner))
        return self._resolve(selectors, edge and self.backend.edge_bit is not None)

    def stored_settings(self, path: str, key: str) -> QuantizerSettings | None:
        """Return how the config's "embeddings" or "recurrent" stores a module's weights, or None for float."""
        return self._stored_settings(tuple(each for each in self.config.layers if self._covers(each, path, None)), key)

    def _stored_settings(self, selectors: tuple[str, ...], key: str) -> QuantizerSettings | None:
        entries = (self.config.qconfig, *(self.config.layers[each] for each in selectors))
        given = [each[key] for each in entries if key in each]
        if not given or given[-1] is False:
            return None
        if not self.backend.stores_weights:
            raise ConfigError(f"{self.backend.name} keeps these weights in float. Take {key!r} out of the config.")
        changes = {name: x for each in given if isinstance(each, dict) for name, x in each.items()}
        is_narrow = key == "embeddings" and WEIGHT.scheme.updated(changes).bit <= 4
        scheme = WEIGHT.scheme.updated(_NARROW_TABLE | changes if is_narrow else changes)
        limits = _STORED_LIMITS
        if key == "embeddings" and scheme.block_size:
            limits = replace(BLOCK_LIMITS, fixed=limits.fixed)
        if remedy := limits.violation(scheme, WEIGHT.scheme):
            raise ConfigError(f"Weights cannot be stored as {scheme}. In {key!r}, set {remedy}.")
        return replace(WEIGHT, scheme=scheme)

    def _resolve(self, selectors: tuple[str, ...], edge: bool) -> LayerSettings:
        if (selectors, edge) not in self._resolved:
            overrides = [self.config.layers[each] for each in selectors]
            flags = [each["weight_only"] for each in (self.config.qconfig, *overrides) if "weight_only" in each]
            weight, activation = (self._role_settings(role, overrides, edge) for role in "wa")
            weight_only = bool(flags and flags[-1])
            if activation.scheme.block_size and activation.scheme.number != weight.scheme.number and not weight_only:
                where = f" for {selectors[-1]!r}" if selectors else ""
                raise ConfigError(
                    f"{activation.scheme} activations need weights of that format, not {weight.scheme}. "
                    f"Set 'number' in both w_qscheme and a_qscheme{where}."
                )
            dynamic = activation if activation.scheme.dynamic else None
            if dynamic:
                _check_dynamic_blocks(dynamic.scheme, weight.scheme, selectors)
                static = self._role_settings("a", [*overrides, {"a_qscheme": {"dynamic": False}}], edge)
            self._resolved[selectors, edge] = LayerSettings(
                weight, static if dynamic else activation, weight_only, dynamic
            )
        return self._resolved[selectors, edge]

    def _role_settings(self, role: str, overrides: list[QConfig], edge: bool) -> QuantizerSettings:
        """Return the settings of weights (role "w") or activations ("a"), or raise if the backend cannot run them."""
        backend = self.backend
        default = backend.weight if role == "w" else backend.activation
        limits = backend.weight_limits if role == "w" else backend.activation_limits
        if role == "w" and backend.block_weight and _asks_for_blocks([self.config.qconfig, *overrides]):
            default, limits = backend.block_weight, BLOCK_LIMITS
        settings = default.updated(self.config.qconfig, role)
        if edge and settings.scheme.bit < (bit := backend.edge_bit or 0):
            # A format of one width gives way to the backend's own.
            scheme = default.scheme if settings.scheme.format.bit else settings.scheme
            settings = replace(settings, scheme=replace(scheme, bit=bit))
        for override in overrides:
            settings = settings.updated(override, role)
        chosen = {key for each in (self.config.qconfig, *overrides) for key, value in each.items() if value}
        settings = _reconcile_classes(settings, role, chosen)
        scheme = settings.scheme
        if role == "a" and scheme.block_size and not (scheme.format.block_size or scheme.dynamic):
            raise ConfigError("'block_size' is for weights, and for 'dynamic' activations. Take it out of a_qscheme.")
        if role == "w" and scheme.dynamic:
            raise ConfigError("'dynamic' and 'per_token' are for activations. Take them out of w_qscheme.")
        if not limits.lowest_code:
            settings = replace(settings, scheme=replace(settings.scheme, symmetric_range=True))
        if remedy := limits.violation(settings.scheme, default.scheme):
            raise ConfigError(
                f"{backend.name} cannot run {settings.scheme} {'weights' if role == 'w' else 'activations'}. "
                f"In {role}_qscheme, set {remedy}; or use the Academic backend, which simulates any scheme."
            )
        check_settings(settings)
        return settings


def _check_dynamic_blocks(activation: QuantizeScheme, weight: QuantizeScheme, selectors: tuple[str, ...]) -> None:
    if activation.block_size not in (0, weight.block_size):
        where = f" for {selectors[-1]!r}" if selectors else ""
        raise ConfigError(
            f"{activation} activations need weights in the same blocks, not {weight}. "
            f"Set one 'block_size' in both w_qscheme and a_qscheme{where}, or use 'per_token'."
        )


def _asks_for_blocks(qconfigs: list[QConfig]) -> bool:
    """Return whether the last of ``qconfigs`` that gives weights a block size gives one other than 0."""
    schemes = (each.get("w_qscheme") for each in reversed(qconfigs))
    return bool(next((x["block_size"] for x in schemes if isinstance(x, dict) and "block_size" in x), 0))


def _reconcile_classes(settings: QuantizerSettings, role: str, chosen: set[str]) -> QuantizerSettings:
    """Return ``settings`` with the default classes replaced where they do not suit the keys that were ``chosen``."""
    other_observer, chose_observer = settings.observer != "MinMaxObserver", f"{role}_observer" in chosen
    if settings.scheme.format.block_size or (settings.scheme.dynamic and role == "a"):
        settings = _with_fixed_scale(settings, role, chosen)
    elif settings.fake_quantizer == "TrackingFakeQuantize" and f"{role}_fakequantize" not in chosen and other_observer:
        settings = replace(settings, fake_quantizer="LearnableFakeQuantize")  # So that the observer has a say.
    cls = FakeQuantizeDict.get(settings.fake_quantizer, FakeQuantize)
    if not cls.needs_calibration:
        if role == "a" or (other_observer and chose_observer):
            raise ConfigError(f"{cls.__name__} is for weights with MinMaxObserver. Use FixedFakeQuantize.")
        settings = replace(settings, observer="MinMaxObserver", observer_options=())
    settings = replace(settings, scheme=replace(settings.scheme, **cls.scheme_needs))
    if settings.scheme.per_channel and not chose_observer and not ObserverDict[settings.observer].supports_per_channel:
        settings = replace(settings, observer="MSEObserver")
    return settings


def _with_fixed_scale(settings: QuantizerSettings, role: str, chosen: set[str]) -> QuantizerSettings:
    """Return ``settings`` with a fake quantizer that learns nothing, as the scales of blocks follow the values."""
    if f"{role}_fakequantize" not in chosen:
        observes = "w_observer" in chosen and settings.observer != "MinMaxObserver"
        if role == "a":
            name = "FixedFakeQuantize" if settings.scheme.dynamic else "HeadroomFakeQuantize"
        else:
            name = "FixedFakeQuantize" if observes else "TrackingFakeQuantize"
        return replace(settings, fake_quantizer=name)
    cls = FakeQuantizeDict.get(settings.fake_quantizer, FakeQuantize)
    only_rounds = cls.quantize in (FakeQuantize.quantize, TrackingFakeQuantize.quantize) and not cls.scheme_needs
    if not only_rounds or cls.learning is not FakeQuantize.learning:
        raise ConfigError(
            f"{cls.__name__} does not go with {settings.scheme}, whose scales follow the values. "
            f"Leave {role}_fakequantize out, or use FixedFakeQuantize."
        )
    return settings
