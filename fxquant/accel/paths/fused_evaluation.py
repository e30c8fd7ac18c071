"""In evaluation, the residual addition, the activation and the rounding overwrite a layer's result in one pass."""

import torch.nn.functional as F
from torch import Tensor

from fxquant.accel import chains
from fxquant.accel.chains import Activation, Started, Tail, activated, for_kernel
from fxquant.accel.codes import Codes
from fxquant.accel.compiler import Kernel
from fxquant.accel.layouts import dense_view
from fxquant.accel.registry import fast_path
from fxquant.fake_quantize import FakeQuantize
from fxquant.fake_quantize.rounding import rounded
from fxquant.nn.layer import LayerInputs, QuantizedLayer
from fxquant.utils.lowering import lowers


@fast_path("fused_evaluation")
def applies(layer: QuantizedLayer, x: Tensor | Codes, source: FakeQuantize | None, *others: object) -> bool:
    return chains.is_evaluation(layer, x, source)


@lowers(chains.start_chain, when=applies)
def _start(layer: QuantizedLayer, x: Tensor | Codes, source: FakeQuantize, steps: Tail, feeds_chains: bool) -> Started:
    inputs = LayerInputs(chains.as_float(x), layer.weight, layer.bias, source)
    y = layer.product(inputs.x, layer.folded_operands(inputs), None, None)
    return Started(y, chains.with_own_activation(layer, steps), _finish)


@lowers(chains.finish_evaluation, when=lambda *_: applies.enabled)
def _finish(y: Tensor, steps: Tail, other: object) -> Tensor:
    (_, summand, name, quantizer), rest = chains.split_steps(steps, y, other)
    if quantizer is not None and chains.fits_kernel(y):
        grid, flat = quantizer.grid(), None if summand is None else dense_view(summand, y, 0)
        activation = for_kernel(name, y.device)
        _in_place(dense_view(y, y, 0), flat, activation, grid.scale, grid.zero_point, grid.quant_min, grid.quant_max)
    else:
        y = y if summand is None else y.add_(summand)
        y = y if name is None else getattr(F, name)(y, inplace=True)
        y = y if quantizer is None else quantizer(y)
    return chains.run_tail(y, rest, other)


@Kernel
def _in_place(
    y: Tensor, summand: Tensor | None, activation: Activation, scale: Tensor, zero_point: Tensor, low: int, high: int
) -> None:
    y.copy_(rounded(activated(y if summand is None else y + summand, activation), scale, zero_point, low, high))
