"""The cost of each layer by direct measurement: the rise of a loss when that layer's weights alone are rounded."""

from collections.abc import Callable, Sequence

from torch import Tensor, nn

from fxquant.analysis.sensitivity import operands_at
from fxquant.nn.weights import Operands, QuantizedWeights
from fxquant.ptq.inspection.layers import LayerCall, intercepting_layers, unrounded_activations
from fxquant.utils.modules import evaluating


def loss_increases(model: nn.Module, loss: Callable[[], Tensor], bits: Sequence[int]) -> dict[str, list[float]]:
    """Return for each layer the rise of ``loss()``, which runs the calibrated ``model``, at each of ``bits``."""

    def loss_with(name: str | None, bit: int) -> float:
        def operands(call: LayerCall) -> Operands:
            return operands_at(call, bit) if call.layer.owner == name else call.float_operands()

        with intercepting_layers(model, operands):
            return loss().item()

    with evaluating(model), unrounded_activations(model):
        names = dict.fromkeys(each.owner for each in model.modules() if isinstance(each, QuantizedWeights))
        exact = loss_with(None, 0)
        return {name: [loss_with(name, bit) - exact for bit in bits] for name in names}
