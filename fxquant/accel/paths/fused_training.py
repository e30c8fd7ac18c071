"""Runs a layer's own BN and activation in one routine with the steps after it, so that only its product is saved."""

import torch
from torch import Tensor

from fxquant.accel import chains
from fxquant.accel.chains import Started, Tail
from fxquant.accel.conditions import is_plain_float, may_skip
from fxquant.accel.fusion import Fusion
from fxquant.accel.registry import fast_path
from fxquant.fake_quantize import FakeQuantize
from fxquant.nn.batch_norm import is_fixed
from fxquant.nn.layer import LayerInputs, QuantizedLayer
from fxquant.nn.layer_kinds import layer_kind
from fxquant.utils.lowering import lowers


@fast_path("fused_training")
def applies(layer: QuantizedLayer, x: object, *others: object) -> bool:
    if not (is_plain_float(x) and x.dim() == layer_kind(layer).spatial_dims + 2):
        return False
    if layer.bn is None or is_fixed(layer.bn):
        fuses = layer.fused_activation is not None and torch.is_grad_enabled()
    else:
        fuses = not layer.folds_batch_statistics
    return fuses and layer.weight_fake_quant.quantizing and may_skip(layer)


@lowers(chains.start_chain, when=applies)
def _start(layer: QuantizedLayer, x: Tensor, source: FakeQuantize | None, steps: Tail, feeds_chains: bool) -> Started:
    inputs, all_steps = LayerInputs(x, layer.weight, layer.bias, source), chains.with_own_activation(layer, steps)
    if layer.bn is None or is_fixed(layer.bn):
        return Started(layer.product(x, layer.folded_operands(inputs), source, None), all_steps, chains.run_tail)
    fusion = Fusion(y := layer.before_training_bn(inputs))
    if not fusion.take("norm", layer.bn):
        return Started(layer.after_operation(y), all_steps, chains.run_tail)
    if layer.output_factor is not None:
        fusion.take_factor(layer.output_factor.reshape(-1, *[1] * (y.dim() - 2)))
    return Started(y, all_steps, lambda _, *rest: fusion.finish(*rest))
