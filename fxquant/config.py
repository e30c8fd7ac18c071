"""Checks the user's settings, which come as MQBench's nested dict, and turns them into frozen values."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from fxquant.errors import ConfigError, unknown
from fxquant.scheme import QuantizeScheme

SCHEME_KEYS = [each.name for each in dataclasses.fields(QuantizeScheme)]
_ROLE_KEYS = ("observer", "fakequantize", "qscheme", "fakeq_params", "observer_extra_args")
STORED_KEYS = ("embeddings", "recurrent")  # Each is True, False or a scheme.
_QCONFIG_KEYS = [*(f"{role}_{key}" for role in "wa" for key in _ROLE_KEYS), "weight_only", *STORED_KEYS]
_QUANTIZER_FLAGS = ("academic_mode", "exclude_attention")
_QUANTIZER_KEYS = [
    *("exclude_module_name", "exclude_module_type", "exclude_function_type", "exclude_node_name"),
    *("additional_module_type", "additional_function_type", "additional_node_name", *_QUANTIZER_FLAGS),
]
_BATCH_NORM_MODES = ("live", "frozen", "merged", "folded_batch")
_NO_REASONS = ("", "true", "false", "yes", "no", "on", "off", "none", "0", "1")  # Flags that were written as text.
_FUSE_KEYS = ("additional_fuser_method_mapping", "additional_fusion_pattern", "additional_qat_module_mapping")
_KEYS = [
    *("extra_qconfig_dict", "extra_quantizer_dict", "extra_fuse_dict", "concrete_args", "leaf_module"),
    *("preserve_attr", "layers", "extra_passes", "batch_norm"),
]

QConfig = Mapping[str, object]  # An extra_qconfig_dict or an entry of "layers": names, flags and dicts of options.


@dataclass(frozen=True)
class QuantizerSettings:
    """How to quantize one tensor. Classes go by their registered names."""

    scheme: QuantizeScheme
    observer: str
    fake_quantizer: str
    observer_options: tuple[tuple[str, object], ...] = ()
    options: tuple[tuple[str, object], ...] = ()

    def updated(self, qconfig: QConfig, role: str) -> "QuantizerSettings":
        """Return these settings with those of ``qconfig`` for weights (role "w") or activations ("a") on top."""
        observer = str(qconfig.get(f"{role}_observer") or self.observer)
        quantizer = str(qconfig.get(f"{role}_fakequantize") or self.fake_quantizer)
        scheme, given_observer_options, given_options = (
            _mapping(qconfig.get(f"{role}_{key}"), key) for key in ("qscheme", "observer_extra_args", "fakeq_params")
        )
        # MQBench hands the other keys of a scheme to the observer. A new class starts without options.
        observer_options = dict(self.observer_options if observer == self.observer else ())
        observer_options |= {key: x for key, x in scheme.items() if key not in SCHEME_KEYS} | given_observer_options
        options = dict(self.options if quantizer == self.fake_quantizer else ()) | given_options
        chosen = [key for key in SCHEME_KEYS if key in scheme and (key, scheme[key]) != ("bounded_pairs", None)]
        return QuantizerSettings(
            self.scheme.updated({key: scheme[key] for key in chosen}),
            observer,
            quantizer,
            tuple(sorted(observer_options.items())),
            tuple(sorted(options.items())),
        )


@dataclass(frozen=True)
class Config:
    """``prepare_custom_config_dict``, with every class and function replaced by its name."""

    qconfig: QConfig = field(default_factory=dict)
    layers: Mapping[str, QConfig] = field(default_factory=dict)
    quantizer: Mapping[str, list[str] | bool | None] = field(default_factory=dict)  # The extra_quantizer_dict.
    leaf_module: tuple[str, ...] = ()
    concrete_args: Mapping[str, object] = field(default_factory=dict)
    preserve_attr: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    passes: tuple[Callable[..., object], ...] = ()
    batch_norm: str | None = None

    @classmethod
    def parse(cls, config: Mapping[str, object] | None, function_name: Callable[[object], str]) -> "Config":
        """Return the checked form of a config. ``function_name`` gives all spellings of a function one name."""
        given = _mapping(config, "the config", _KEYS)
        if any(_mapping(given.get("extra_fuse_dict"), "extra_fuse_dict", _FUSE_KEYS).values()):
            raise ConfigError("'extra_fuse_dict' is not supported. Use 'extra_passes' or fxquant.register_op.")
        quantizer = _mapping(given.get("extra_quantizer_dict"), "extra_quantizer_dict", _QUANTIZER_KEYS)
        for key in quantizer.keys() - set(_QUANTIZER_FLAGS):
            quantizer[key] = [
                (function_name if "function" in key else _selector)(each) for each in _list(quantizer[key])
            ]
        for key in quantizer.keys() & set(_QUANTIZER_FLAGS):
            if quantizer[key] not in (True, False, None):
                raise ConfigError(f"{key!r} in extra_quantizer_dict must be True or False, not {quantizer[key]!r}.")
        passes = _list(given.get("extra_passes"))
        if not all(map(callable, passes)):
            raise ConfigError("'extra_passes' must list functions that take a GraphModule.")
        if given.get("batch_norm") not in (None, *_BATCH_NORM_MODES):
            raise unknown("batch_norm mode", given["batch_norm"], _BATCH_NORM_MODES)
        return cls(
            qconfig=_qconfig(given.get("extra_qconfig_dict"), "extra_qconfig_dict", _QCONFIG_KEYS),
            layers={
                _selector(key): _qconfig(value, f"layers[{key!r}]", [*_QCONFIG_KEYS, "exclude"])
                for key, value in _mapping(given.get("layers"), "layers").items()
            },
            quantizer=quantizer,
            leaf_module=tuple(map(_selector, _list(given.get("leaf_module")))),
            concrete_args=_mapping(given.get("concrete_args"), "concrete_args"),
            preserve_attr={
                path: tuple(_list(names))
                for path, names in _mapping(given.get("preserve_attr"), "preserve_attr").items()
            },
            passes=tuple(passes),
            batch_norm=given.get("batch_norm"),
        )

    def as_dict(self) -> dict[str, Any]:
        """Return a dict that parses to this one, less its passes."""
        return {
            "extra_qconfig_dict": self.qconfig,
            "extra_quantizer_dict": self.quantizer,
            "layers": self.layers,
            "leaf_module": self.leaf_module,
            "concrete_args": self.concrete_args,
            "preserve_attr": self.preserve_attr,
            "batch_norm": self.batch_norm,
        }


def type_selector(cls: type) -> str:
    """Return how a class is written in a config file."""
    return f"type:{cls.__name__}"


def _selector(value: object) -> str:
    if not isinstance(value, str | type):
        raise ConfigError(f"Select layers by a name pattern or a class, not by {value!r}. Put names in quotes.")
    return type_selector(value) if isinstance(value, type) else value


def _list(value: object) -> list[Any]:
    if value is None:
        return []
    return list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]


def _mapping(value: object, where: str, keys: Iterable[str] | None = None) -> dict[str, Any]:
    """Return a copy of a dict, or raise if it is none or has other keys than ``keys``."""
    if value is None:
        return {}
    if not isinstance(value, Mapping):
        raise ConfigError(f"{where} must be a dict, not {value!r}.")
    for key in value:
        if keys is not None and key not in keys:
            raise unknown(f"key in {where}:", key, keys)
    return dict(value)


def _qconfig(value: object, where: str, keys: list[str]) -> QConfig:
    qconfig = _mapping(value, where, keys)
    for key, setting in qconfig.items():
        if isinstance(setting, QuantizeScheme):
            qconfig[key] = dataclasses.asdict(setting)
        elif key.endswith(("observer", "fakequantize")):
            qconfig[key] = setting if setting is None else str(getattr(setting, "__name__", setting))
        elif key in ("exclude", "weight_only"):
            is_reason = key == "exclude" and isinstance(setting, str) and setting.strip().lower() not in _NO_REASONS
            if not is_reason and setting not in (True, False):
                allowed = "True, False or a reason" if key == "exclude" else "True or False"
                raise ConfigError(f"{key!r} in {where} must be {allowed}, not {setting!r}.")
        elif key in STORED_KEYS:
            if not isinstance(setting, bool | Mapping):
                raise ConfigError(f"{key!r} in {where} must be True, False or a scheme, not {setting!r}.")
            qconfig[key] = setting if isinstance(setting, bool) else _mapping(setting, f"{key} in {where}", SCHEME_KEYS)
        else:
            qconfig[key] = _mapping(setting, f"{key} in {where}")
    return qconfig
