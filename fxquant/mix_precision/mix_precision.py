"""Weight widths under a size limit, in MQBench's three steps."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
from torch import Tensor, nn

from fxquant.analysis.precision import cheapest
from fxquant.analysis.sensitivity import loss_increases, sensitivity
from fxquant.custom_quantizer.planning.products import is_layer
from fxquant.errors import ConfigError, unknown
from fxquant.ptq.calibration import calibrate
from fxquant.utils.batches import Labelled, to_device
from fxquant.utils.modules import copy_model, device_of, unwrap

_ALGORITHMS = {"naive": None, "hawq_trace": "hessian", "hawq_eigen": "hessian_eigenvalue"}


def mixprecision_profiling(
    model: nn.Module,
    quantized_model: nn.Module,
    bitwidth_list: Sequence[int],
    data: tuple[object, object],
    criterion: Callable[..., Tensor],
    algo: str = "naive",
) -> dict[str, list[float]]:
    """Return the cost of each width for each layer of ``quantized_model``, on ``data`` = (inputs, targets).

    "naive" measures the rise of the loss with that layer's weights alone rounded. No model is changed, and ``model``
    is not needed: the prepared one holds the float weights.
    """
    if algo not in _ALGORITHMS:
        raise unknown("algo", algo, _ALGORITHMS)
    prepared = copy_model(unwrap(quantized_model))
    inputs, targets = to_device(tuple(data), device_of(prepared))

    calibrate(prepared, batches := [Labelled(inputs, None)], progress=False, sync=False)
    if (method := _ALGORITHMS[algo]) is None:
        return loss_increases(prepared, lambda: criterion(prepared(inputs), targets), bitwidth_list)
    costs = sensitivity(prepared, batches, bits=bitwidth_list, method=method, loss=lambda y: criterion(y, targets))
    return {name: [cost.errors[bit] for bit in bitwidth_list] for name, cost in costs.items()}


def model_size_analysis(model: nn.Module) -> dict[str, int]:
    """Return the number of weights in each convolution and linear layer."""
    return {name: each.weight.numel() for name, each in model.named_modules() if is_layer(each)}


def mixprecision_bit_selection(
    bitwidth_list: Sequence[int],
    sensetive_dict: Mapping[str, Sequence[float]],
    layer_parameters_dict: Mapping[str, int],
    model_size_constraints: float,
    latency_constraints: None = None,
) -> dict[str, int]:
    """Return the width of each layer, with the least summed cost within ``model_size_constraints`` MiB."""
    if latency_constraints is not None:
        raise ConfigError("Latency cannot be predicted. Pass None, or use fxquant.choose_bits(bit_operations=...).")
    for name in sensetive_dict.keys() - layer_parameters_dict.keys():
        raise unknown("layer", name, layer_parameters_dict)
    sizes = np.outer([layer_parameters_dict[name] for name in sensetive_dict], bitwidth_list) / 2**23
    errors = np.array(list(sensetive_dict.values()), float)
    chosen = cheapest(errors, {"model_size_constraints": (sizes, model_size_constraints)})
    return {name: bitwidth_list[index] for name, index in zip(sensetive_dict, chosen, strict=True)}
