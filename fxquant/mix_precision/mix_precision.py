"""Weight widths under a size limit, in MQBench's three steps."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fxquant.analysis.sensitivity import at_width, sensitivity
from fxquant.api.mixed_precision import cheapest
from fxquant.errors import ConfigError, unknown
from fxquant.graph.ops import module_op
from fxquant.kinds import LAYERS
from fxquant.nn import QuantizedWeights
from fxquant.nn.weights import Operands
from fxquant.ptq.calibration import calibrate
from fxquant.ptq.probes import LayerCall, intercepting_activations, intercepting_layers
from fxquant.utils.batches import to_device
from fxquant.utils.modules import copy_model, device_of, evaluating, unwrap

_ALGORITHMS = {"naive": None, "hawq_trace": "hessian", "hawq_eigen": "hessian_eigenvalue"}


def mixprecision_profiling(
    model: nn.Module,
    quantized_model: nn.Module,
    bitwidth_list: Sequence[int],
    data: tuple[Any, Any],
    criterion: Callable[[Any, Any], Tensor],
    algo: str = "naive",
) -> dict[str, list[float]]:
    """For each layer of the prepared ``quantized_model``, the cost of each width, on ``data`` = (inputs, targets).

    "naive" measures the rise of the loss with that layer's weights alone rounded. No model is changed, and ``model``
    is not needed: the prepared one holds the float weights.
    """
    if algo not in _ALGORITHMS:
        raise unknown("algo", algo, _ALGORITHMS)
    prepared = copy_model(unwrap(quantized_model))
    inputs, targets = to_device(tuple(data), device_of(prepared))

    def forward(each: nn.Module, batch: Any) -> Any:
        return each(batch)

    calibrate(prepared, [inputs], forward, progress=False, sync=False)
    if method := _ALGORITHMS[algo]:
        costs = sensitivity(
            prepared, [inputs], forward, bits=bitwidth_list, method=method, loss=lambda y: criterion(y, targets)
        )
        return {name: list(cost.errors.values()) for name, cost in costs.items()}

    def loss(name: str | None, bit: int) -> float:
        def operands(call: LayerCall) -> Operands:
            plain = call.float_operands()
            chosen = call.holder.owner == name
            return (
                call.with_weight(plain, at_width(plain.weight, call.holder.weight_fake_quant, bit)) if chosen else plain
            )

        with intercepting_layers(prepared, operands):
            return criterion(prepared(inputs), targets).item()

    with evaluating(prepared), intercepting_activations(prepared, lambda _, x: x):
        names = dict.fromkeys(each.owner for each in prepared.modules() if isinstance(each, QuantizedWeights))
        base = loss(None, 0)
        return {name: [loss(name, bit) - base for bit in bitwidth_list] for name in names}


@torch.no_grad()
def model_size_analysis(model: nn.Module) -> dict[str, int]:
    """The number of weights in each convolution and linear layer."""
    layers: dict[str, Any] = {
        name: m for name, m in model.named_modules() if (op := module_op(m)) and op.kind in LAYERS
    }
    return {name: layer.weight.numel() for name, layer in layers.items()}


def mixprecision_bit_selection(
    bitwidth_list: Sequence[int],
    sensetive_dict: Mapping[str, Sequence[float]],
    layer_parameters_dict: Mapping[str, int],
    model_size_constraints: float,
    latency_constraints: None = None,
) -> dict[str, int]:
    """The width of each layer, with the least summed cost within ``model_size_constraints`` MiB."""
    if latency_constraints is not None:
        raise ConfigError("Latency cannot be predicted. Pass None, or use fxquant.choose_bits(bit_operations=...).")
    for name in sensetive_dict.keys() - layer_parameters_dict.keys():
        raise unknown("layer", name, layer_parameters_dict)
    sizes = np.outer([layer_parameters_dict[name] for name in sensetive_dict], bitwidth_list) / 2**23
    errors = np.array(list(sensetive_dict.values()), float)
    chosen = cheapest(errors, {"model_size_constraints": (sizes, model_size_constraints)})
    return {name: bitwidth_list[index] for name, index in zip(sensetive_dict, chosen, strict=True)}
