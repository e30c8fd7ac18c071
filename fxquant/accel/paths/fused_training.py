"""Runs a training BN in one program with the steps after it, so that only the layer's result is saved."""

from torch import Tensor

from fxquant.accel import chains
from fxquant.accel.chains import Started, Tail
from fxquant.accel.conditions import is_plain_float, may_skip
from fxquant.accel.fusion import Fusion, is_training_norm
from fxquant.accel.registry import fast_path
from fxquant.fake_quantize import FakeQuantize
from fxquant.nn.layer import LayerInputs, QuantizedLayer
from fxquant.nn.layer_kinds import layer_kind
from fxquant.utils.lowering import lowers


@fast_path("fused_training")
def applies(layer: QuantizedLayer, x: object, *others: object) -> bool:
    if not (is_training_norm(layer.bn) and is_plain_float(x) and x.dim() == layer_kind(layer).spatial_dims + 2):
        return False
    return layer.weight_fake_quant.quantizing and not layer.folds_batch_statistics and may_skip(layer)


@lowers(chains.start_chain, when=applies)
def _start(layer: QuantizedLayer, x: Tensor, source: FakeQuantize | None, steps: Tail, feeds_chains: bool) -> Started:
    y = layer.before_training_bn(LayerInputs(x, layer.weight, layer.bias, source))
    fusion = Fusion(y)
    if not fusion.take("norm", layer.bn):
        return Started(layer.activate_(layer.after_operation(y)), steps, chains.run_tail)
    if layer.output_factor is not None:
        fusion.take_factor(layer.output_factor.reshape(-1, *[1] * (y.dim() - 2)))
    return Started(y, chains.with_own_activation(layer, steps), lambda _, *rest: fusion.finish(*rest))
