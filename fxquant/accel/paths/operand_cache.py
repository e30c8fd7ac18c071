"""Keeps a layer's folded and rounded operands from one evaluation pass to the next.

They are checked against a copy of all that they came from, since a write through ``.data`` leaves no other trace.
"""

import weakref

import torch
from torch import Tensor

from fxquant.accel.conditions import has_constant_operands
from fxquant.accel.registry import fast_path
from fxquant.fake_quantize import FakeQuantize
from fxquant.fake_quantize.smoothing import SMOOTHING_BUFFERS
from fxquant.nn import QuantizedLayer
from fxquant.nn.folding import Constant
from fxquant.nn.weights import Operands
from fxquant.utils.lowering import lowers, reference_of

CACHE: weakref.WeakKeyDictionary[QuantizedLayer, tuple[list[object], Operands]] = weakref.WeakKeyDictionary()


@fast_path("operand_cache")
def applies(
    layer: QuantizedLayer, weight: Tensor, bias: object, source: FakeQuantize | None, *_: object, **options: object
) -> bool:
    return has_constant_operands(layer, source) and weight is layer.weight and options.keys() <= {"fold"}


@lowers(QuantizedLayer.operands, when=applies)
def _operands(
    layer: QuantizedLayer,
    weight: Tensor,
    bias: Tensor | None,
    source: FakeQuantize | None,
    *constants: Constant,
    fold: bool = False,
) -> Operands:
    def state() -> list[object]:
        return [weight, fold, *constants, *_state(layer, bias, source)]

    cached = CACHE.get(layer)
    if cached is None or len(now := state()) != len(cached[0]) or not all(map(_is_same, now, cached[0])):
        operands = reference_of(QuantizedLayer.operands)(layer, weight, bias, source, *constants, fold=fold)
        cached = CACHE[layer] = [each.clone() if isinstance(each, Tensor) else each for each in state()], operands
    return cached[1]


@lowers(QuantizedLayer.train, when=None)
def _train(layer: QuantizedLayer, mode: bool = True) -> QuantizedLayer:
    if mode:
        CACHE.pop(layer, None)
    return reference_of(QuantizedLayer.train)(layer, mode)


def _state(layer: QuantizedLayer, bias: Tensor | None, source: FakeQuantize | None) -> list[object]:
    """Return what the operands depend on besides the arguments. The vectors come as one tensor, to compare quickly."""
    vectors: list[object] = [bias]
    state: list[object] = [layer.bias_bit]
    if (norm := layer.bn) is not None:
        vectors += [norm.weight, norm.bias, norm.running_mean, norm.running_var]
        state.append(norm.eps)
    for each in (layer.weight_fake_quant, source):
        if each is not None:
            vectors += [each.scale, each.zero_point]
            state += [each._buffers[name] for name in SMOOTHING_BUFFERS]
            state += [each.quantizing, each.ceiling, each.scheme]
    present = [each for each in vectors if isinstance(each, Tensor)]
    return [*state, len(present), torch.cat(present)]


def _is_same(now: object, then: object) -> bool:
    if isinstance(now, Tensor) and isinstance(then, Tensor):
        return now.dtype == then.dtype and torch.equal(now, then)
    return now is then or (type(now) is type(then) and now == then)
