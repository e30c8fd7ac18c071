"""Takes a quantized model and a float copy through their layers side by side, and has a method fit each in turn."""

import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fxquant.nn.weights import Operands
from fxquant.ptq.core.importance import Importances, position_importances
from fxquant.ptq.core.inspection import (
    LayerCall,
    ProductMode,
    RunningProduct,
    Survey,
    in_float,
    intercepting_layers,
    unrounded_activations,
)
from fxquant.ptq.core.interleaving import Pass, interleaved, pause, run_to_pauses
from fxquant.ptq.core.recorded_batch import RecordedBatch
from fxquant.ptq.core.sample import Sample
from fxquant.utils.metrics import OutputErrors
from fxquant.utils.modules import copy_model, evaluating
from fxquant.utils.padding import padded
from fxquant.utils.progress import with_progress
from fxquant.utils.snapshots import snapshot
from fxquant.utils.trees import float_tensors

# For each batch, a layer's product in the quantized and in the float model.
ProductPairs = Sequence[tuple[RunningProduct, RunningProduct]]
LayerMethod = Callable[[ProductPairs, torch.Generator], None]  # Changes one layer's weight or bias in place.
_MEMORY = 1_500 << 20  # For the activations of all passes together.
_SAME_DB = 70  # Two runs of a pass differ only where a kernel is not deterministic.


def fit_model(model: nn.Module, sample: Sample, method: LayerMethod, progress: bool) -> None:
    """Apply ``method`` to each layer that can be fitted, with the input that the fitted layers before it give."""
    reference, survey = copy_model(model), Survey(model, sample.batches[0])
    batches = sample.first(_MEMORY / (5 * survey.inner_memory_ratio))
    with evaluating(model), evaluating(reference), side_by_side(model, reference, batches) as models:
        importances = position_importances(reference, batches[: len(models.passes)], progress)
        replace(models, importances=importances).fit_layers(survey.fittable_layers(), method, progress)


@contextmanager
def side_by_side(model: nn.Module, reference: nn.Module, batches: list[RecordedBatch]) -> Iterator["SideBySide"]:
    """Yield the passes of both models over as many of ``batches`` as there may be threads for."""
    batches = batches[: max(8, 1024 // torch.get_num_threads())]  # Each thread keeps a pool of OpenMP threads.
    passes = [(partial(batch.run, model), partial(batch.run, reference)) for batch in batches]
    with batches[0].installed(model):  # Passes that overlap would each put back another's state.
        yield SideBySide(model, reference, passes, _can_interleave(model, batches))


@dataclass(frozen=True)
class SideBySide:
    """Pairs of passes, one through the quantized ``model`` and one through ``reference``, which rounds nothing."""

    model: nn.Module
    reference: nn.Module
    passes: Sequence[tuple[Pass, Pass]]
    interleave: bool
    importances: Sequence[Importances] = ()  # For each pair of passes, if they are known.
    _fitted: dict[str, Operands] = field(default_factory=dict, init=False)  # The layer that was fitted last.

    @contextmanager
    def running(self, before_product: Callable[[RunningProduct], None]) -> Iterator[Iterator[tuple[Any, list[Any]]]]:
        """Yield an iterator over the keys at which the passes ``pause``, each with the pairs of values left there."""
        thread = threading.local()

        def compute(rounds: bool, importances: Importances, product: RunningProduct) -> Tensor:
            importance = importances.get(product.call.name)
            if product.call.weight.dim() == 2 and (padding := padded(product.input)) is not None:
                real = (~padding).flatten().float()
                importance = real * importance if importance is not None and importance.shape == real.shape else real
            before_product(replace(product, importance=importance))
            return product.run((self._fitted.get(product.call.name) or product.call.operands()) if rounds else None)

        def run(one_pass: Pass, rounds: bool, importances: Importances) -> None:
            with ProductMode(partial(compute, rounds, importances)) as thread.products:
                one_pass()

        pairs = zip(self.passes, self.importances or [{}] * len(self.passes), strict=True)
        passes = [partial(run, each, not index, own) for pair, own in pairs for index, each in enumerate(pair)]
        with (
            intercepting_layers(self.model, lambda call: thread.products.operands(call)),
            intercepting_layers(self.reference, lambda call: thread.products.operands(call)),
            unrounded_activations(self.reference),
            closing(run_to_pauses(passes, self.interleave)) as pauses,
        ):
            yield _in_pairs(pauses)

    def fit_layers(self, names: set[str], method: LayerMethod, progress: bool = False) -> None:
        """Apply ``method`` to the layers in ``names``, in the order in which the passes reach them."""
        pending, generator = set(names), torch.Generator().manual_seed(0)

        def stop(product: RunningProduct) -> None:
            if product.call.name in pending:
                pause(product.call.name, product)

        with self.running(stop) as pauses:
            for name, pairs in with_progress(pauses, "Fitting weights", progress, len(pending)):
                self._fitted.clear()
                pairs[:] = [(a, b) for a, b in pairs if a.input.shape == b.input.shape and a.input.numel()]
                if pairs and name in pending:
                    method(pairs, generator)
                    self._fitted[name] = pairs[0][0].call.operands()  # Each pass would round the weight again.
                pending.discard(name)
                if not pending:
                    break
        self._fitted.clear()


def _in_pairs(pauses: Iterator[tuple[Hashable, dict[int, object]]]) -> Iterator[tuple[Hashable, list[object]]]:
    """Yield each key with the values of passes 0 and 1, 2 and 3 and so on, where both have paused."""
    for key, values in pauses:
        pairs: list[object] = [(values[n], values[n + 1]) for n in values if n % 2 == 0 and n + 1 in values]
        yield key, pairs
        pairs.clear()  # This frees the activations before the passes go on.


def _can_interleave(model: nn.Module, batches: list[RecordedBatch]) -> bool:
    """Return whether two passes that take turns, layer by layer, give what they give one after the other.

    They do not if the model keeps a tensor on ``self``, writes a cache, draws random numbers or holds a lock.
    """
    pair = [batches[0], next((each for each in batches if each.bytes != batches[0].bytes), batches[-1])]
    outputs, errors = dict[int, object](), OutputErrors()

    def take_turn(call: LayerCall) -> Operands:
        pause(None, None)
        return call.detached_operands()

    def run(index: int) -> None:
        outputs[index] = snapshot(float_tensors(pair[index].run(model)))

    with in_float(model):
        try:
            with intercepting_layers(model, take_turn):
                list(interleaved([partial(run, 0), partial(run, 1)]))
        except Exception:  # If it is the model's own fault, it comes again when the passes run alone.
            return False
        for index, batch in enumerate(pair):
            errors.add(float_tensors(batch.run(model)), outputs[index])
    return not errors.uncompared and errors.snr > _SAME_DB
