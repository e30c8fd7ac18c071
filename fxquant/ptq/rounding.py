"""Fits the layers of a model one after another, each to the input that the ones before it now give."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fxquant.kinds import Kind
from fxquant.ptq.calibration import Forward
from fxquant.ptq.fitting import LayerFit, Steps, correct_transposed_bias
from fxquant.ptq.lockstep import in_pairs, interleaved, lockstep, most_pairs, pause
from fxquant.ptq.probes import intercepting_activations, require_quantizing
from fxquant.ptq.products import Product, watchable
from fxquant.ptq.sample import Chunk, Sample
from fxquant.ptq.validation import apply_if_better
from fxquant.utils.autocast import outside_autocast
from fxquant.utils.metrics import OutputErrors
from fxquant.utils.modules import copy_model, evaluating, unwrap
from fxquant.utils.progress import with_progress
from fxquant.utils.snapshots import snapshot
from fxquant.utils.trees import float_tensors

_MEMORY = 1_500 << 20  # For the activations of all passes together.
_SAME_DB = 70  # The passes differ only where a kernel is not deterministic.


@outside_autocast
def round_weights(
    model: nn.Module, batches: Iterable[Any] | Sample, forward: Forward | None = None, *, progress: bool = True
) -> bool:
    """Replace the weights of a calibrated model by fitted ones on their grids, and correct its biases, in place.

    The change is undone if it loses on examples held out from ``batches``. Returns whether it was kept.
    """
    model = require_quantizing(unwrap(model))
    return apply_if_better(model, batches, forward, lambda x: [("weights", partial(fit_weights, model, x, progress))])


@outside_autocast
def correct_bias(
    model: nn.Module, batches: Iterable[Any] | Sample, forward: Forward | None = None, *, progress: bool = True
) -> bool:
    """Shift the biases of a calibrated model so that each layer's mean output is the float layer's, in place.

    The change is undone if it loses on examples held out from ``batches``. Returns whether it was kept.
    """
    model = require_quantizing(unwrap(model))
    return apply_if_better(model, batches, forward, lambda x: [("biases", partial(fit_biases, model, x, progress))])


def fit_weights(model: nn.Module, sample: Sample, progress: bool) -> None:
    """Fit all weights and biases to ``sample``."""
    _fit_model(model, sample, Steps(), progress)


def fit_biases(model: nn.Module, sample: Sample, progress: bool) -> None:
    """Fit all biases to ``sample``."""
    _fit_model(model, sample, Steps(weights=False), progress)


def _fit_model(model: nn.Module, sample: Sample, steps: Steps, progress: bool) -> None:
    reference = copy_model(model)
    with evaluating(model), evaluating(reference):
        products, bytes_per_input_byte = survey(model, sample)
        chunks = sample.first(_MEMORY / (5 * bytes_per_input_byte))[: most_pairs()]
        runs = [(partial(chunk, model), partial(chunk, reference)) for chunk in chunks]
        interleave = can_interleave(model, chunks)
        with chunks[0].installed(model):  # Passes that overlap would each put back another's state.
            fit_layers(model, reference, runs, products, steps, progress, interleave)


def can_interleave(model: nn.Module, chunks: list[Chunk]) -> bool:
    """Return whether two passes that take turns, layer by layer, give what they give one after the other.

    They do not if the model keeps a tensor on ``self``, writes a cache, draws random numbers or holds a lock.
    """
    pair = [chunks[0], next((each for each in chunks if each.bytes != chunks[0].bytes), chunks[-1])]
    errors = OutputErrors()
    outputs: dict[tuple[int, bool], object] = {}

    def run(index: int, pausing: bool) -> None:
        turns = itertools.count()

        def take_turn(product: Product) -> Tensor:
            if pausing:
                pause(next(turns), None)
            return product.run()

        with watch(take_turn):
            outputs[index, pausing] = snapshot(float_tensors(pair[index](model)))

    with chunks[0].installed(model), watchable(model) as watch, intercepting_activations(model, lambda _, x: x):
        try:
            for _ in interleaved([partial(run, index, True) for index in range(2)]):
                pass
        except Exception:  # If it is the model's own fault, it comes again when the passes run alone.
            return False
        for index in range(2):
            run(index, False)
            errors.add(outputs[index, False], outputs[index, True])
    return not errors.uncompared and errors.snr > _SAME_DB


def fit_layers(
    model: nn.Module,
    reference: nn.Module,
    runs: list[Any],
    names: set[str],
    steps: Steps,
    progress: bool = False,
    interleave: bool = True,
) -> None:
    """Fit the layers in ``names``. ``runs`` holds pairs of calls of the two models, or of a part of them."""
    pending, generator = set(names), torch.Generator().manual_seed(0)

    def stop(rounds: bool, product: Product) -> Tensor:
        if product.call.name in pending:
            pause(product.call.name, product)
        return product.run(product.call.operands() if rounds else None)

    def watched(run: Callable[[], Any], rounds: bool) -> None:
        with (ours if rounds else theirs)(partial(stop, rounds)):
            run()

    with watchable(model) as ours, watchable(reference) as theirs, intercepting_activations(reference, lambda _, x: x):
        jobs = [partial(watched, run, not index) for pair in runs for index, run in enumerate(pair)]
        stops = lockstep(jobs, interleave)
        for name, paused in with_progress(stops, "Fitting weights", progress, len(pending)):
            pairs = [pair for pair in in_pairs(paused) if pair[0].input.shape == pair[1].input.shape]
            pairs = [pair for pair in pairs if name in pending and pair[0].input.numel()]
            if pairs and pairs[0][0].op.kind is Kind.DECONV:
                correct_transposed_bias(pairs)
            elif pairs:
                LayerFit(pairs, generator).apply(steps)
            pending.discard(name)
            del pairs


def survey(model: nn.Module, sample: Sample) -> tuple[set[str], float]:
    """The layers whose weights can be changed, and the size of the largest tensor over that of the model's input."""
    found, sizes = [], [1]

    def note(product: Product) -> Tensor:
        result = product.run()
        found.append(product.call)
        sizes.extend((product.input.nbytes, result.nbytes))
        return result

    with watchable(model) as watch, watch(note):
        sample.chunks[0](model)
    # A weight with a second use would be fitted to one of them at the cost of the other.
    uses = Counter(call.parameter.data_ptr() for call in found)
    names = Counter(id(parameter) for _, parameter in model.named_parameters(remove_duplicate=False))
    products = set()
    for call in found:
        stored = call.parameter if call.parameter._base is None else call.parameter._base
        if names[id(stored)] == uses[call.parameter.data_ptr()] == 1 and call.holder.weight_fake_quant.quantizing:
            products.add(call.name)
    return products, max(sizes) / max(1, sample.chunks[0].bytes)
