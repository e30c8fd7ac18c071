"""A model by its name or factory, with the preprocessing that it states."""

import importlib.util
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torch import nn

from fxquant.cli.images import InputSettings
from fxquant.cli.weights import load_weights
from fxquant.errors import ConfigError, FxquantError, suggest, unknown
from fxquant.graph.user_code import is_user_file
from fxquant.utils.logger import logger


@contextmanager
def explained(what: str, remedy: str) -> Iterator[None]:
    """Turn a failure in the user's code, or in a model library, into one message."""
    try:
        yield
    except FxquantError:
        raise
    except Exception as error:
        frames = [each for each in traceback.extract_tb(error.__traceback__) if is_user_file(each.filename)]
        place = f" (at {frames[-1].filename}:{frames[-1].lineno})" if frames else ""
        raise ConfigError(f"{what}{place}: {type(error).__name__}: {str(error).strip()[:400]}\n{remedy}") from error


def load_model(
    spec: str, weights: Path | None, classes: int | None, pretrained: bool = True
) -> tuple[nn.Module, InputSettings]:
    """Return the model in eval mode, and its preprocessing. ``pretrained`` says whether its weights matter."""
    source, _, name = spec.partition(":")
    download = pretrained and weights is None
    options: dict[str, int | None] = {} if classes is None else {"num_classes": classes}
    if download and classes is not None and source in ("timm", "torchvision"):
        raise ConfigError("--classes gives the model a new head, so it needs --weights.")
    defaults: InputSettings = {}
    if source == "timm":
        model = _from_timm(name, download, options)
    elif source == "torchvision":
        model, defaults = _from_torchvision(name, download, options)
    else:
        model = _from_file(spec, options)
        if download:
            logger.info("No --weights given: using the weights that %s returns.", spec)
    if weights is not None:
        load_weights(model, weights)
    return model.eval(), defaults or getattr(model, "pretrained_cfg", InputSettings())


def _from_timm(name: str, download: bool, options: dict[str, Any]) -> nn.Module:
    if importlib.util.find_spec("timm") is None:
        raise ConfigError("timm is not installed. Install it with: pip install timm")
    import timm

    if ":" not in name and not timm.is_model(name):
        raise unknown("timm model", name, timm.list_models())
    with explained(f"Cannot load timm's {name!r}", "Check its name and the network, or pass --weights."):
        return timm.create_model(name, pretrained=download, **options)


def _from_torchvision(name: str, download: bool, options: dict[str, int | None]) -> tuple[nn.Module, InputSettings]:
    from torchvision import models

    if name.lower() not in models.list_models():
        raise unknown("torchvision model", name, models.list_models())
    default, builder = models.get_model_weights(name).DEFAULT, models.get_model_builder(name)
    if "weights_backbone" in (builder.__kwdefaults__ or {}):
        options = options | {"weights_backbone": None}
    with explained(f"Cannot load torchvision's {name!r}", "Check the network, or pass --weights."):
        model = builder(weights=default if download else None, **options)
    steps = default.transforms()
    named = (
        InputSettings(names=default.meta["categories"])
        if download and "categories" in default.meta
        else InputSettings()
    )
    if not hasattr(steps, "mean") or not steps.resize_size:
        return model, named
    size = getattr(steps, "crop_size", steps.resize_size)[0]
    return model, named | InputSettings(
        input_size=(3, size, size),
        crop_pct=size / steps.resize_size[0],
        mean=steps.mean,
        std=steps.std,
        interpolation=steps.interpolation.value,
    )


def defined_in(file: str, name: str, module_name: str) -> Any:
    """Run the user's Python file as a module, and return what it has under ``name``."""
    found = importlib.util.spec_from_file_location(module_name, file)
    if not Path(file).is_file() or found is None or found.loader is None:
        raise ConfigError(f"There is no file '{file}'. Check the path.")
    sys.path.insert(0, str(Path(file).resolve().parent))  # For its imports, as if it were run.
    module = sys.modules[found.name] = importlib.util.module_from_spec(found)
    found.loader.exec_module(module)
    if not hasattr(module, name):
        raise ConfigError(f"'{file}' defines no {name!r}. {suggest(name, (n for n in vars(module) if n[0] != '_'))}")
    return getattr(module, name)


def _from_file(spec: str, options: dict[str, int | None]) -> nn.Module:
    file, _, name = spec.rpartition(":")
    if not file.lower().endswith(".py") or not name:
        raise ConfigError(f"{spec!r} names no model. Write timm:NAME, torchvision:NAME, hf:NAME or file.py:factory.")
    with explained(f"Cannot build {spec!r}", "The factory must return an nn.Module, and need no arguments."):
        factory = defined_in(file, name, "fxquant_user_model")
        model = factory if isinstance(factory, nn.Module) else factory(**options)
    if not isinstance(model, nn.Module):
        raise ConfigError(f"{spec!r} returned {type(model).__name__}. It must return an nn.Module.")
    return model
