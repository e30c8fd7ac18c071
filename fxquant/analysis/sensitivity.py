"""What quantizing each layer costs the model's output, at its present width or at others.

"output": with d the change in a layer's result and g the gradient of a random projection of the model's outputs, the
mean of (g . d)^2 is the relative squared output error to first order. One backward pass prices all layers and widths.

"hessian": the trace of the loss's Hessian per weight, times the weights' squared error (HAWQ-V2; Dong et al., 2020).
"""

import dataclasses
import functools
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from fxquant.analysis.baseline import FITTED_NOTE, Baseline, has_fitted_weights
from fxquant.analysis.hessian import Loss, curvature
from fxquant.analysis.work import multiply_adds
from fxquant.errors import ConfigError, unknown
from fxquant.fake_quantize import FakeQuantize
from fxquant.fake_quantize.kernels import fake_quantize
from fxquant.nn import QuantizedLayer
from fxquant.nn.weights import Operands
from fxquant.observer import MSEObserver
from fxquant.ptq.calibration import Forward
from fxquant.ptq.probes import LayerCall, intercepting_activations, require_quantizing
from fxquant.ptq.products import Product, watchable
from fxquant.ptq.projection import back_propagate
from fxquant.ptq.sample import Sample
from fxquant.utils.autocast import outside_autocast
from fxquant.utils.logger import logger
from fxquant.utils.modules import evaluating, plain_attributes, unwrap
from fxquant.utils.progress import with_progress

_METHODS = ("output", "hessian", "hessian_eigenvalue")
_BYTES = 40 << 20  # Of inputs: 64 photos.


@dataclass
class LayerCost:
    """``errors`` is by bit width, with None for the present one. ``work`` is multiply-adds on the data run."""

    errors: dict[int | None, float] = field(default_factory=lambda: defaultdict(float))
    weights: int = 0
    work: int = 0
    learned: bool = False  # Whether the weights are parameters, and not a fixed matrix such as a filterbank.


@outside_autocast
def sensitivity(
    model: nn.Module,
    batches: Iterable[Any] | Sample,
    forward: Forward | None = None,
    *,
    bits: Sequence[int | None] = (None,),
    activations: bool = True,
    method: str = "output",
    loss: Loss | None = None,
    float_model: nn.Module | None = None,
    progress: bool = True,
) -> dict[str, LayerCost]:
    """The cost of each layer of a calibrated model, under the name by which a config selects it.

    "output" counts the rounding of the layer's input too, unless ``activations`` is False. The Hessian methods look at
    weights alone; they take ``loss(outputs)``, which by default is the squared distance from the float outputs.
    ``float_model`` is as for ``layer_errors``.
    """
    if method not in _METHODS:
        raise unknown("method", method, _METHODS)
    model = require_quantizing(unwrap(model))
    sample = Sample.of(model, batches, forward)
    baseline = Baseline.of(model, sample.chunks[0], float_model)
    # A Sample comes from quantize, which asks before it has fitted any weight.
    if baseline.model is model and sample is not batches and has_fitted_weights(model, sample.chunks[0]):
        logger.warning(FITTED_NOTE)
    return price_layers(baseline, sample, progress, bits, activations, method, loss)


def price_layers(
    baseline: Baseline,
    sample: Sample,
    progress: bool,
    bits: Sequence[int | None] = (None,),
    activations: bool = True,
    method: str = "output",
    loss: Loss | None = None,
) -> dict[str, LayerCost]:
    """Return what ``sensitivity`` does, for arguments that have been checked."""
    model, chunks = baseline.model, sample.first(_BYTES)
    costs: dict[str, LayerCost] = defaultdict(LayerCost)
    rounded: dict[str, list[Operands]] = {}
    sources: set[FakeQuantize | None] = set()
    latest: list[str] = []
    constants = (x for each in model.modules() for x in (*each.buffers(False), *plain_attributes(each).values()))
    fixed = {_storage(each) for each in constants if isinstance(each, Tensor) and not each.is_sparse}
    generator, handle = torch.Generator().manual_seed(0), torch.zeros((), requires_grad=True)

    def price(product: Product, x: Tensor, gradient: Tensor) -> None:
        exact, source = product.run(input=x), product.call.source
        for bit, operands in zip(bits, rounded[product.call.name], strict=True):
            given = at_width(x, source, bit) if activations and source is not None and source.quantizing else x
            costs[product.call.holder.owner].errors[bit] += _squared_effect(
                product.run(operands, given) - exact, gradient
            )

    def price_result(owner: str, quantizer: FakeQuantize, x: Tensor, gradient: Tensor) -> None:
        for bit in bits if quantizer not in sources else ():
            costs[owner].errors[bit] += _squared_effect(at_width(x, quantizer, bit) - x, gradient)

    def watch_result(quantizer: FakeQuantize, x: Tensor) -> Tensor:
        """A tensor that no layer reads counts against the layer that ran last."""
        if not (latest and activations and x.requires_grad):
            return x
        hook, x = functools.partial(price_result, latest[0], quantizer, x.detach()), x.clone()
        x.register_hook(hook)
        return x

    def watch(product: Product) -> Tensor:
        call, result = product.call, product.run()
        sources.add(call.source)
        latest[:] = [call.holder.owner]
        cost = costs[call.holder.owner]
        if call.name not in rounded:
            with torch.no_grad():
                rounded[call.name] = [baseline.operands(call) if bit is None else _at_bits(call, bit) for bit in bits]
            cost.weights += call.weight.numel()
            cost.learned |= isinstance(call.holder, QuantizedLayer) or _storage(call.weight) not in fixed
            if method != "output":
                weight = call.float_operands().weight
                for bit, operands in zip(bits, rounded[call.name], strict=True):
                    cost.errors[bit] += curvatures[call.name] * (operands.weight - weight).square().sum().item()
        cost.work += multiply_adds(product.op.kind, product.input, call.weight, result)
        if method == "output":
            x, result = product.input.detach(), result + handle.to(result)
            if result.requires_grad:
                result.register_hook(lambda gradient: price(product, x, gradient))
        return result

    with evaluating(model), intercepting_activations(model, lambda _, x: x):
        if method != "output":
            curvatures = curvature(
                model, chunks, loss, top_eigenvalue=method == "hessian_eigenvalue", progress=progress
            )
        with torch.inference_mode(False), watchable(model) as watching, intercepting_activations(model, watch_result):
            for chunk in with_progress(chunks, "Pricing layers", progress):
                with torch.set_grad_enabled(method == "output"):
                    with watching(watch):
                        outputs = chunk(model)
                    back_propagate(outputs, handle, generator, 1 / len(chunks))
    for cost in costs.values():
        cost.errors = {bit: cost.errors[bit] for bit in bits}
    return dict(costs)


def _storage(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _squared_effect(change: Tensor, gradient: Tensor) -> float:
    effect = torch.atleast_2d(change.mul_(gradient).float())
    return effect.flatten(1).sum(1).square().sum().item()


def _at_bits(call: LayerCall, bit: int) -> Operands:
    plain = call.float_operands()
    return call.with_weight(plain, at_width(plain.weight, call.holder.weight_fake_quant, bit))


def at_width(x: Tensor, quantizer: FakeQuantize, bit: int | None) -> Tensor:
    """``x`` rounded as ``quantizer`` does, or on the best such grid of ``bit`` bits."""
    if bit is None or (bit == quantizer.bitwidth and not quantizer.for_weight):
        return type(quantizer).quantize(quantizer, x)
    scheme, axis = dataclasses.replace(quantizer.scheme, bit=bit), quantizer.axis
    observer = MSEObserver if quantizer.needs_calibration else type(quantizer.activation_post_process)
    if scheme.block_size or not scheme.format.is_integer:
        raise ConfigError(f"Only plain integer schemes have other widths, and not {quantizer.scheme}.")
    watcher = observer(scheme, axis, quantizer.scale.numel()).to(x.device)
    watcher(x)
    return fake_quantize(x, scheme.grid(*watcher.calculate_qparams(), axis))
