"""What quantizing each layer costs the model's output, at its present width or at others.

"output": with d the change in a layer's result and g the gradient of a random projection of the model's outputs, the
mean of (g . d)^2 is the relative squared output error to first order. One backward pass serves all layers and widths.

"hessian": the trace of the loss's Hessian per weight, times the weights' squared error (HAWQ-V2; Dong et al., 2020).
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from fxquant.analysis.baseline import Baseline
from fxquant.analysis.hessian import Loss, curvature
from fxquant.errors import ConfigError, unknown
from fxquant.fake_quantize import FakeQuantize
from fxquant.fake_quantize.rounding import fake_quantize
from fxquant.graph.ops import multiply_adds
from fxquant.nn import QuantizedLayer
from fxquant.nn.weights import Operands, QuantizedWeights
from fxquant.observer import MSEObserver
from fxquant.ptq.calibration import Forward
from fxquant.ptq.core.error_estimates import Projection
from fxquant.ptq.core.inspection import (
    LayerCall,
    ProductMode,
    RunningProduct,
    intercepting_activations,
    intercepting_layers,
    require_quantizing,
    unrounded_activations,
)
from fxquant.ptq.core.sample import Sample
from fxquant.utils.autocast import outside_autocast
from fxquant.utils.logger import logger
from fxquant.utils.modules import evaluating, plain_attributes, unwrap
from fxquant.utils.progress import with_progress

_METHODS = ("output", "hessian", "hessian_eigenvalue")
_BYTES = 40 << 20  # Of inputs: 64 photos.


@dataclass
class LayerCost:
    """What a layer costs: its ``errors`` by bit width, with None for the present one, and its multiply-adds."""

    errors: dict[int | None, float] = field(default_factory=lambda: defaultdict(float))
    weights: int = 0
    work: int = 0  # On all the data that was run.
    learned: bool = False  # Whether the weights are parameters, and not a fixed matrix such as a filterbank.


@outside_autocast
def sensitivity(
    model: nn.Module,
    batches: Iterable[object] | Sample,
    forward: Forward | None = None,
    *,
    bits: Sequence[int | None] = (None,),
    activations: bool = True,
    method: str = "output",
    loss: Loss | None = None,
    float_model: nn.Module | None = None,
    progress: bool = True,
) -> dict[str, LayerCost]:
    """Return the cost of each layer of a calibrated model, under the name by which a config selects it.

    "output" counts the rounding of the layer's input too, unless ``activations`` is False. The Hessian methods count
    weights alone; they take ``loss(outputs)``, which by default is the squared distance from the float outputs.
    ``float_model`` is as for ``layer_errors``.
    """
    if method not in _METHODS:
        raise unknown("method", method, _METHODS)
    model = require_quantizing(unwrap(model))
    sample = Sample.of(model, batches, forward)
    # A Sample comes from quantize or choose_bits, which pass a model with float weights.
    has_float_weights = sample is batches and float_model is None
    baseline = Baseline(model) if has_float_weights else Baseline.of(model, sample.batches[0], float_model)
    for note in baseline.notes:
        logger.warning(note)
    return layer_costs(baseline, sample, progress, bits, activations, method, loss)


def layer_costs(
    baseline: Baseline,
    sample: Sample,
    progress: bool,
    bits: Sequence[int | None] = (None,),
    activations: bool = True,
    method: str = "output",
    loss: Loss | None = None,
) -> dict[str, LayerCost]:
    """Return what ``sensitivity`` does, for arguments that have been checked."""
    model, batches, bits = baseline.model, sample.first(_BYTES), list(dict.fromkeys(bits))
    costs: dict[str, LayerCost] = defaultdict(LayerCost)
    rounded: dict[str, list[Operands]] = {}  # For each layer, at each width.
    sources: set[FakeQuantize | None] = set()
    latest: str | None = None  # The layer that ran last.
    constants = (x for each in model.modules() for x in (*each.buffers(False), *plain_attributes(each).values()))
    fixed = {_storage(each) for each in constants if isinstance(each, Tensor) and not each.is_sparse}
    projection = Projection()

    def add_layer_error(product: RunningProduct, x: Tensor, gradient: Tensor) -> None:
        exact, call = product.run(input=x), product.call
        for bit, operands in zip(bits, rounded[call.name], strict=True):
            given = at_width(x, call.source, bit) if activations and call.source and call.source.quantizing else x
            costs[call.layer.owner].errors[bit] += _squared_effect(product.run(operands, given) - exact, gradient)

    def add_tensor_error(owner: str, quantizer: FakeQuantize, x: Tensor, gradient: Tensor) -> None:
        for bit in bits if quantizer not in sources else ():
            costs[owner].errors[bit] += _squared_effect(at_width(x, quantizer, bit) - x, gradient)

    def on_activation(quantizer: FakeQuantize, x: Tensor) -> Tensor:
        """Have a tensor that no layer reads count against the layer that ran last."""
        if latest is None or not (activations and x.requires_grad):
            return x
        hook, x = functools.partial(add_tensor_error, latest, quantizer, x.detach()), x.clone()
        x.register_hook(hook)
        return x

    def on_product(product: RunningProduct) -> Tensor:
        nonlocal latest
        call, result = product.call, product.run()
        sources.add(call.source)
        cost = costs[latest := call.layer.owner]
        if call.name not in rounded:
            with torch.no_grad():
                rounded[call.name] = [
                    baseline.operands(call) if bit is None else operands_at(call, bit) for bit in bits
                ]
            cost.weights += call.weight.numel()
            cost.learned |= isinstance(call.layer, QuantizedLayer) or _storage(call.weight) not in fixed
            if method != "output":
                weight = call.float_operands().weight
                for bit, operands in zip(bits, rounded[call.name], strict=True):
                    cost.errors[bit] += curvatures[call.name] * (operands.weight - weight).square().sum().item()
        cost.work += multiply_adds(product.op.kind, product.input, call.weight, result)
        if method == "output" and (result := projection.track(result)).requires_grad:
            result.register_hook(functools.partial(add_layer_error, product, product.input.detach()))
        return result

    with evaluating(model), unrounded_activations(model):
        if method != "output":
            curvatures = curvature(model, batches, loss, method == "hessian_eigenvalue", progress)
        with torch.inference_mode(False), intercepting_activations(model, on_activation):
            for batch in with_progress(batches, "Estimating layer errors", progress):
                products = ProductMode(on_product)
                with torch.set_grad_enabled(method == "output"), intercepting_layers(model, products.operands):
                    with products:
                        outputs = batch.run(model)
                    projection.backward(outputs, 1 / len(batches))  # Checkpointed code runs its layers again here.
    for cost in costs.values():
        cost.errors = {bit: cost.errors[bit] for bit in bits}
    return dict(costs)


def _storage(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _squared_effect(change: Tensor, gradient: Tensor) -> float:
    effect = torch.atleast_2d(change.mul_(gradient).float())
    return effect.flatten(1).sum(1).square().sum().item()


def operands_at(call: LayerCall, bit: int) -> Operands:
    """Return the operands of a layer with its weight rounded to ``bit`` bits."""
    plain = call.float_operands()
    return call.with_weight(plain, at_width(plain.weight, call.quantizer, bit))


def at_width(x: Tensor, quantizer: FakeQuantize, bit: int | None) -> Tensor:
    """Return ``x`` rounded as ``quantizer`` does, or on the best such grid of ``bit`` bits."""
    if bit is None or (bit == quantizer.bitwidth and not quantizer.for_weight):
        return type(quantizer).quantize(quantizer, x)
    scheme, axis = quantizer.scheme.updated({"bit": bit, "dynamic": False}), quantizer.axis  # Dynamic needs 8 bits.
    observer_class = MSEObserver if quantizer.needs_calibration else type(quantizer.activation_post_process)
    if scheme.block_size or not scheme.format.is_integer:
        raise ConfigError(f"Only plain integer schemes have other widths, and not {quantizer.scheme}.")
    observer = observer_class(scheme, axis, quantizer.scale.numel()).to(x.device)
    observer(x)
    return fake_quantize(x, scheme.grid(*observer.calculate_qparams(), axis))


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
