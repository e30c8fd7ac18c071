"""Observers and fake quantizers by name, and building a quantizer from its settings."""

import dataclasses
import inspect
from typing import Any, TypeVar

from torch import nn

from fxquant import fake_quantize, observer
from fxquant.config import QuantizerSettings
from fxquant.errors import ConfigError, unknown
from fxquant.fake_quantize import FakeQuantize
from fxquant.fake_quantize.pairs import BoundedPairs
from fxquant.observer import HistogramObserver, Observer, RangeObserver
from fxquant.scheme import QuantizeScheme

_Class = TypeVar("_Class", bound=type)


def _built_in(package: Any, base: type, *internal: type) -> dict[str, Any]:
    members = {name: getattr(package, name) for name in package.__all__}
    return {
        n: m for n, m in members.items() if isinstance(m, type) and issubclass(m, base) and m not in (base, *internal)
    }


ObserverDict: dict[str, type[Observer]] = _built_in(observer, Observer, HistogramObserver, RangeObserver)
FakeQuantizeDict: dict[str, type[FakeQuantize]] = _built_in(fake_quantize, FakeQuantize)


def register_observer(cls: _Class) -> _Class:
    """Class decorator: let configs name this subclass of ``Observer``."""
    ObserverDict[cls.__name__] = cls
    return cls


def register_fake_quantizer(cls: _Class) -> _Class:
    """Class decorator: let configs name this subclass of ``FakeQuantize``."""
    FakeQuantizeDict[cls.__name__] = cls
    return cls


def check_settings(settings: QuantizerSettings) -> None:
    """Raise if the classes are unknown, or do not take these options or this scheme."""
    scheme_keys = [each.name for each in dataclasses.fields(QuantizeScheme)]
    for what, name, known, options, others in (
        ("observer", settings.observer, ObserverDict, settings.observer_options, scheme_keys),
        ("fake quantizer", settings.fake_quantizer, FakeQuantizeDict, settings.options, []),
    ):
        if name not in known:
            raise unknown(what, name, known)
        parameters = inspect.signature(known[name]).parameters.values()
        accepted = [each.name for each in parameters if each.kind is each.KEYWORD_ONLY]
        for option, _ in options:
            if option not in accepted:
                raise unknown(f"scheme key or option of {name}:", option, accepted + others)
    if (settings.scheme.per_channel or settings.scheme.block_size) and not ObserverDict[
        settings.observer
    ].supports_per_channel:
        raise ConfigError(f"{settings.observer} is per tensor only. Use MinMaxObserver or MSEObserver per channel.")
    if settings.scheme.bounded_pairs and settings.scheme.block_size:
        raise ConfigError("'bounded_pairs' does not go with 'block_size'. Take one of them out of the scheme.")
    build_quantizer(settings)


def build_quantizer(
    settings: QuantizerSettings,
    axis: int | None = None,
    channels: int = 1,
    *,
    for_weight: bool = False,
    layer: nn.Module | None = None,
) -> FakeQuantize:
    """Return a new quantizer. It is per channel if the scheme says so and the tensor has a channel ``axis``.

    ``layer`` is the module whose weight it rounds, if there is one.
    """
    scheme, output_axis = settings.scheme, axis or 0
    if scheme.block_size:
        scheme, axis = dataclasses.replace(scheme, per_channel=True), 0
    elif axis is None or not scheme.per_channel:
        scheme, axis, channels = dataclasses.replace(scheme, per_channel=False), None, 1
    watcher = ObserverDict[settings.observer](scheme, axis, channels, **dict(settings.observer_options))
    quantizer = FakeQuantizeDict[settings.fake_quantizer](watcher, **dict(settings.options))
    quantizer.for_weight = for_weight
    if for_weight and scheme.bounded_pairs and scheme.is_int8 and not _is_depthwise(layer):
        BoundedPairs.mix_into(quantizer, output_axis)
    return quantizer


def _is_depthwise(layer: nn.Module | None) -> bool:
    """Return whether each group has one input and one output. Such kernels widen every product by itself."""
    groups = getattr(layer, "groups", 1)
    return groups > 1 and groups == getattr(layer, "in_channels", 0) == getattr(layer, "out_channels", 0)
