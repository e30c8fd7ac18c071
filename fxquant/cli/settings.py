"""The config, from a YAML file and from flags, which win."""

from typing import Any

from ruamel.yaml import YAML, YAMLError

from fxquant.api.presets import int4_config
from fxquant.cli.options import ConfigOptions
from fxquant.config import Config
from fxquant.custom_quantizer.rules import function_name
from fxquant.errors import ConfigError


def read_config(options: ConfigOptions, default_backend: str = "tensorrt") -> dict[str, Any]:
    try:
        if str(options.config).lower() == "int4":
            given: Any = int4_config(options.backend or default_backend)
        else:
            given = None if options.config is None else YAML(typ="safe", pure=True).load(options.config)
        config = Config.parse(given, function_name).as_dict()
    except OSError as error:
        raise ConfigError(f"Cannot read '{options.config}': {error.strerror}. Check the path.") from error
    except YAMLError as error:
        cause = " ".join(str(error).split("To suppress")[0].split())
        raise ConfigError(
            f"'{options.config}' is not valid YAML: {cause}\nSave it as UTF-8, indent with spaces, give each key once, "
            "and put patterns that start with * in quotes."
        ) from error
    except ConfigError as error:
        raise ConfigError(f"In '{options.config}': {error}") from error
    qconfig = config["extra_qconfig_dict"]
    for key, bits in (("w_qscheme", options.weight_bits), ("a_qscheme", options.activation_bits)):
        if bits is not None:
            qconfig[key] = {**qconfig.get(key, {}), "bit": bits}
    for pattern in options.exclude or ():
        config["layers"][pattern] = config["layers"].pop(pattern, {}) | {"exclude": True}
    return config
