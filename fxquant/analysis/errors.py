"""The error of each layer, alone and with that of the layers before it."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from torch import Tensor, nn

from fxquant.analysis.baseline import Baseline
from fxquant.analysis.sensitivity import at_width, layer_costs
from fxquant.nn.stored import stored_modules
from fxquant.ptq.calibration import Forward
from fxquant.ptq.core.inspection import RunningProduct, intercepting_products, require_quantizing, unrounded_activations
from fxquant.ptq.core.sample import Sample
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
    """The error of a layer's result: with the layer ``alone`` quantized, and ``accumulated`` with those before it."""

    name: str
    alone: Agreement
    accumulated: Agreement
    effect: float  # Its share of the model's output error.
    output_snr: float  # Of the model, in dB, if this layer were the only one quantized.


@dataclass(frozen=True)
class LayerErrors(Tabular):
    """The errors of the layers, in the order in which they run, and of the model's outputs."""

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
    batches: Iterable[object] | Sample,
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
    baseline = Baseline.of(model, sample.batches[0], float_model)
    costs = layer_costs(baseline, sample, progress)
    alone: dict[str, Agreement] = defaultdict(Agreement)
    accumulated: dict[str, Agreement] = defaultdict(Agreement)
    exact: dict[str, list[Tensor]] = defaultdict(list)
    output = OutputErrors()

    def in_float(product: RunningProduct) -> Tensor:
        call, result = product.call, product.run()
        x = at_width(product.input, call.source, None) if call.source and call.source.quantizing else None
        alone[call.layer.owner].add(result, product.run(baseline.operands(call), x))
        exact[call.name].append(result)
        return result.clone()  # An activation may overwrite it.

    def quantized(product: RunningProduct) -> Tensor:
        call, result = product.call, product.run(product.call.operands())
        if exact[call.name]:
            accumulated[call.layer.owner].add(exact[call.name].pop(0), result)
        return result

    with evaluating(model), evaluating(baseline.model):
        for batch in with_progress(sample.first(_BYTES), "Comparing layers", progress):
            exact.clear()
            with intercepting_products(baseline.model, in_float), unrounded_activations(baseline.model):
                reference = snapshot(named_outputs(batch.run(baseline.model)))
            with intercepting_products(model, quantized):
                output.add(reference, batch.run(model))
    total = sum(cost.errors[None] for cost in costs.values()) or 1.0
    errors = {name: costs[name].errors[None] for name in alone}
    layers = (LayerError(name, alone[name], accumulated[name], e / total, decibels(e)) for name, e in errors.items())
    notes = baseline.notes
    if names := ", ".join(repr(each.owner) for each in stored_modules(model)):
        notes += (f"The accumulated errors include the rounding in {names}, and the shares leave it out.",)
    return LayerErrors(tuple(layers), output, notes)
