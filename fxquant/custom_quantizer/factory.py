"""Builds the quantizers that a plan asks for, from the observers and fake quantizers that are registered by name."""

import dataclasses
import inspect
from types import ModuleType

from fxquant import fake_quantize, observer
from fxquant.config import SCHEME_KEYS, QuantizerSettings
from fxquant.custom_quantizer.backends import Backend
from fxquant.custom_quantizer.plan import OpPlan, TensorPlan
from fxquant.errors import ConfigError, unknown
from fxquant.fake_quantize import FakeQuantize
from fxquant.fake_quantize.pairs import BoundedPairs
from fxquant.nn import QuantizedLayer, QuantizedWeights
from fxquant.nn.layer_kinds import layer_kind
from fxquant.observer import HistogramObserver, Observer, RangeObserver
from fxquant.utils.modules import device_of


def _built_in[T](package: ModuleType, base: type[T], *internal: type) -> dict[str, type[T]]:
    """Return by name the subclasses of ``base`` that ``package`` exports, less the ``internal`` ones."""
    classes = {name: each for name in package.__all__ if isinstance(each := getattr(package, name), type)}
    return {name: cls for name, cls in classes.items() if issubclass(cls, base) and cls not in (base, *internal)}


ObserverDict: dict[str, type[Observer]] = _built_in(observer, Observer, HistogramObserver, RangeObserver)
FakeQuantizeDict: dict[str, type[FakeQuantize]] = _built_in(fake_quantize, FakeQuantize)


def register_observer[Class: type](cls: Class) -> Class:
    """Let configs name this subclass of ``Observer``. Use it as a class decorator."""
    ObserverDict[cls.__name__] = cls
    return cls


def register_fake_quantizer[Class: type](cls: Class) -> Class:
    """Let configs name this subclass of ``FakeQuantize``. Use it as a class decorator."""
    FakeQuantizeDict[cls.__name__] = cls
    return cls


def check_settings(settings: QuantizerSettings) -> None:
    """Raise if the classes are unknown, or do not take these options or this scheme."""
    for what, name, known, options, others in (
        ("observer", settings.observer, ObserverDict, settings.observer_options, SCHEME_KEYS),
        ("fake quantizer", settings.fake_quantizer, FakeQuantizeDict, settings.options, []),
    ):
        if name not in known:
            raise unknown(what, name, known)
        parameters = inspect.signature(known[name]).parameters.values()
        accepted = [each.name for each in parameters if each.kind is each.KEYWORD_ONLY]
        for option, _ in options:
            if option not in accepted:
                raise unknown(f"scheme key or option of {name}:", option, accepted + others)
    scheme = settings.scheme
    has_many_scales = scheme.per_channel or (scheme.block_size and not scheme.dynamic)
    has_many_scales = has_many_scales and not scheme.format.block_size
    if has_many_scales and not ObserverDict[settings.observer].supports_per_channel:
        raise ConfigError(f"{settings.observer} is per tensor only. Use MinMaxObserver or MSEObserver per channel.")
    if scheme.bounded_pairs and scheme.block_size:
        raise ConfigError("'bounded_pairs' does not go with 'block_size'. Take one of them out of the scheme.")
    build_quantizer(settings)


def build_quantizer(settings: QuantizerSettings, axis: int | None = None, channels: int = 1) -> FakeQuantize:
    """Return a new quantizer. It is per channel if the scheme says so and the tensor has a channel ``axis``."""
    scheme = settings.scheme
    if scheme.block_size and not (scheme.format.block_size or scheme.dynamic):
        scheme, axis = dataclasses.replace(scheme, per_channel=True), 0
    elif axis is None or not scheme.per_channel or scheme.format.block_size:
        scheme, axis, channels = dataclasses.replace(scheme, per_channel=False), None, 1
    own_observer = ObserverDict[settings.observer](scheme, axis, channels, **dict(settings.observer_options))
    return FakeQuantizeDict[settings.fake_quantizer](own_observer, **dict(settings.options))


def configure(quantizer: FakeQuantize, plan: TensorPlan) -> FakeQuantize:
    """Tell an activation quantizer what the plan knows of its tensor, and return it."""
    quantizer.ceiling, quantizer.saturation, quantizer.non_negative = plan.ceiling, plan.saturation, plan.non_negative
    quantizer.rescaling, quantizer.dropped = plan.rescaling, plan.dropped
    quantizer.expect(plan.masks)
    return quantizer


def build_weights(op: OpPlan, backend: Backend, owner: str) -> QuantizedWeights:
    """Return the module that quantizes the weight and the bias of a functional product."""
    return QuantizedWeights(_build_weight_quantizer(op), backend.bias_bit, op.axis or 0, owner)


def equip_layer(layer: QuantizedLayer, op: OpPlan, backend: Backend) -> bool:
    """Give a layer its weight quantizer. Return False if it has one already, from another of its calls."""
    if "weight_fake_quant" in layer._modules:
        return False
    quantizer = _build_weight_quantizer(op, layer_kind(layer).is_depthwise)
    layer.weight_fake_quant = quantizer.to(device_of(layer)).train(layer.training)
    layer.bias_bit, layer.owner = backend.bias_bit, op.name
    return True


def build_stored_quantizer(settings: QuantizerSettings) -> FakeQuantize:
    """Return the quantizer of an embedding or a recurrent layer, which keeps no scales."""
    return _build_weight_quantizer(OpPlan("", None, weight=settings, axis=0))


def _build_weight_quantizer(op: OpPlan, is_depthwise: bool = False) -> FakeQuantize:
    assert op.weight is not None
    quantizer, scheme = build_quantizer(op.weight, op.axis, op.channels), op.weight.scheme
    quantizer.for_weight = True
    if scheme.bounded_pairs and scheme.is_int8 and not is_depthwise:  # Depthwise kernels widen each product by itself.
        BoundedPairs.mix_into(quantizer, op.axis or 0)
    return quantizer
