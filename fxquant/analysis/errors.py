"""The error of each layer, alone and with that of the layers before it."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from fxquant.analysis.baseline import FITTED_NOTE, Baseline, is_fitted
from fxquant.analysis.sensitivity import at_width, price_layers
from fxquant.ptq.calibration import Forward
from fxquant.ptq.probes import intercepting_activations, require_quantizing
from fxquant.ptq.products import Product, watchable
from fxquant.ptq.sample import Sample
from fxquant.utils.autocast import outside_autocast
from fxquant.utils.metrics import Agreement, OutputErrors, decibels
from fxquant.utils.modules import evaluating, unwrap
from fxquant.utils.progress import with_progress
from fxquant.utils.snapshots import snapshot
from fxquant.utils.tables import Tabular
from fxquant.utils.trees import named_outputs

_BYTES = 20 << 20  # Of inputs: 32 photos.


@dataclass(frozen=True)
class LayerError:
    """``alone`` and ``accumulated`` are at the layer's result. ``effect`` is its share of the model's output error."""

    name: str
    alone: Agreement
    accumulated: Agreement
    effect: float
    output_snr: float  # Of the model, in dB, if this layer were the only one quantized.


@dataclass(frozen=True)
class LayerErrors(Tabular):
    """The layers in the order in which they run."""

    layers: tuple[LayerError, ...]
    output: OutputErrors
    notes: tuple[str, ...] = ()

    def worst(self, count: int = 5) -> list[LayerError]:
        return sorted(self.layers, key=lambda layer: -layer.effect)[:count]

    def heading(self) -> str:
        return f"Output signal to noise: {self.output}"

    def rows(self) -> list[tuple[str, ...]]:
        rows = [(x.name, f"{x.alone.snr:.1f}", f"{x.accumulated.snr:.1f}", f"{x.effect:.1%}") for x in self.layers]
        return [("layer", "alone, dB", "accumulated, dB", "share of output error"), *rows]

    def remarks(self) -> tuple[str, ...]:
        return self.notes


@outside_autocast
def layer_errors(
    model: nn.Module,
    batches: Iterable[Any] | Sample,
    forward: Forward | None = None,
    *,
    float_model: nn.Module | None = None,
    progress: bool = True,
) -> LayerErrors:
    """Compare a calibrated model, layer by layer, with itself when it rounds nothing. The model is not changed.

    Weights that were fitted to their grids are compared with those of ``float_model``. By default that is the model
    that ``quantize`` was given, if it still exists.
    """
    model = require_quantizing(unwrap(model))
    sample = Sample.of(model, batches, forward)
    baseline = Baseline.of(model, sample.chunks[0], float_model)
    costs = price_layers(baseline, sample, progress)
    alone: dict[str, Agreement] = defaultdict(Agreement)
    accumulated: dict[str, Agreement] = defaultdict(Agreement)
    exact: dict[str, list[Tensor]] = defaultdict(list)
    output, notes = OutputErrors(), set()

    def in_float(product: Product) -> Tensor:
        call, result = product.call, product.run()
        x = at_width(product.input, call.source, None) if call.source and call.source.quantizing else None
        alone[call.holder.owner].add(result, product.run(operands := baseline.operands(call), x))
        if baseline.model is model and is_fitted(call, operands):
            notes.add(FITTED_NOTE)
        exact[call.name].append(result)
        return result.clone()  # An activation may overwrite it.

    def quantized(product: Product) -> Tensor:
        call, result = product.call, product.run(product.call.operands())
        if exact[call.name]:
            accumulated[call.holder.owner].add(exact[call.name].pop(0), result)
        return result

    with evaluating(model), evaluating(baseline.model):
        for chunk in with_progress(sample.first(_BYTES), "Comparing layers", progress):
            exact.clear()
            with (
                watchable(baseline.model) as watch,
                intercepting_activations(baseline.model, lambda _, x: x),
                watch(in_float),
            ):
                reference = snapshot(named_outputs(chunk(baseline.model)))
            with watchable(model) as watch, watch(quantized):
                output.add(reference, chunk(model))
    total = sum(cost.errors[None] for cost in costs.values()) or 1.0
    errors = {name: costs[name].errors[None] for name in alone}
    layers = (LayerError(name, alone[name], accumulated[name], e / total, decibels(e)) for name, e in errors.items())
    return LayerErrors(tuple(layers), output, tuple(notes))
