"""Takes a quantized model and a float copy through their layers side by side, and has a method fit each in turn."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fxquant.kinds import Kind
from fxquant.nn.weights import Operands
from fxquant.ptq.core.inspection import (
    LayerCall,
    Product,
    ProductInterceptor,
    Survey,
    in_float,
    intercepting_layers,
    unrounded_activations,
)
from fxquant.ptq.core.passes import Pass, interleaved, pause, run_to_pauses
from fxquant.ptq.core.replay import RecordedBatch
from fxquant.ptq.core.sample import Sample
from fxquant.utils.matmul import matmul
from fxquant.utils.metrics import OutputErrors
from fxquant.utils.modules import copy_model, evaluating
from fxquant.utils.progress import with_progress
from fxquant.utils.snapshots import snapshot
from fxquant.utils.trees import float_tensors

ProductPairs = Sequence[tuple[Product, Product]]  # For each batch, a layer's product in the quantized and float model.
LayerMethod = Callable[[ProductPairs, torch.Generator], None]  # Changes one layer's weight or bias in place.
_MEMORY = 1_500 << 20  # For the activations of all passes together.
_SAME_DB = 70  # Two runs of a pass differ only where a kernel is not deterministic.
_MOST_ROWS, _MOST_ELEMENTS = 16_384, 40 << 20  # Of a layer's sampled input.


def fit_model(model: nn.Module, sample: Sample, method: LayerMethod, progress: bool) -> None:
    """Apply ``method`` to each layer that can be fitted, with the input that the fitted layers before it give."""
    reference, survey = copy_model(model), Survey(model, sample.batches[0])
    batches = sample.first(_MEMORY / (5 * survey.memory_ratio))
    with evaluating(model), evaluating(reference), side_by_side(model, reference, batches) as models:
        models.fit_layers(survey.fittable_layers(), method, progress)


@contextmanager
def side_by_side(model: nn.Module, reference: nn.Module, batches: list[RecordedBatch]) -> Iterator["SideBySide"]:
    """Yield the passes of both models over as many of ``batches`` as there may be threads for."""
    batches = batches[: max(8, 1024 // torch.get_num_threads())]  # Each thread keeps a pool of OpenMP threads.
    passes = [(partial(batch.replay, model), partial(batch.replay, reference)) for batch in batches]
    with batches[0].installed(model):  # Passes that overlap would each put back another's state.
        yield SideBySide(model, reference, passes, _can_interleave(model, batches))


@dataclass(frozen=True)
class SideBySide:
    """Pairs of passes, one through the quantized ``model`` and one through ``reference``, which rounds nothing."""

    model: nn.Module
    reference: nn.Module
    passes: Sequence[tuple[Pass, Pass]]
    interleave: bool

    @contextmanager
    def running(self, before_product: Callable[[Product], None]) -> Iterator[Iterator[tuple[Any, list[Any]]]]:
        """Yield an iterator over the keys at which the passes ``pause``, each with the pairs of values left there."""
        products = ProductInterceptor()

        def compute(rounds: bool, product: Product) -> Tensor:
            before_product(product)
            return product.run(product.call.operands() if rounds else None)

        def run(one_pass: Pass, rounds: bool) -> None:
            with products.handled_by(partial(compute, rounds)):
                one_pass()

        passes = [partial(run, each, not index) for pair in self.passes for index, each in enumerate(pair)]
        with (
            intercepting_layers(self.model, products.operands),
            intercepting_layers(self.reference, products.operands),
            unrounded_activations(self.reference),
            closing(run_to_pauses(passes, self.interleave)) as pauses,
        ):
            yield _in_pairs(pauses)

    def fit_layers(self, names: set[str], method: LayerMethod, progress: bool = False) -> None:
        """Apply ``method`` to the layers in ``names``, in the order in which the passes reach them."""
        pending, generator = set(names), torch.Generator().manual_seed(0)

        def stop(product: Product) -> None:
            if product.call.name in pending:
                pause(product.call.name, product)

        with self.running(stop) as pauses:
            for name, pairs in with_progress(pauses, "Fitting weights", progress, len(pending)):
                pairs[:] = [(a, b) for a, b in pairs if a.input.shape == b.input.shape and a.input.numel()]
                if pairs and name in pending:
                    method(pairs, generator)
                pending.discard(name)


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
        outputs[index] = snapshot(float_tensors(pair[index].replay(model)))

    with in_float(model):
        try:
            with intercepting_layers(model, take_turn):
                list(interleaved([partial(run, 0), partial(run, 1)]))
        except Exception:  # If it is the model's own fault, it comes again when the passes run alone.
            return False
        for index, batch in enumerate(pair):
            errors.add(float_tensors(batch.replay(model)), outputs[index])
    return not errors.uncompared and errors.snr > _SAME_DB


class Regression:
    """Holds sampled rows of a layer's input, ``x``, and the float layer's output for them, ``target``.

    Both are [groups, rows, channels], and centred if the layer has a bias. The last fifth of the rows is held out.
    """

    def __init__(self, pairs: ProductPairs, generator: torch.Generator) -> None:
        first = pairs[0][0]
        self.call, self._axis = first.call, first.call.layer.output_axis
        self._groups = first.option("groups", 1) if first.op.kind is Kind.CONV else 1
        self.weight = self.as_matrix(self.call.float_operands().weight).clone()
        width = self.weight.shape[2]
        wanted = min(_MOST_ROWS if self._groups == 1 else _MOST_ROWS // 4, _MOST_ELEMENTS // (self._groups * width))
        rows = [_sample_rows(pair, -(-wanted // len(pairs)), generator) for pair in pairs]
        x, exact = (torch.cat(each).unflatten(1, (-1, width)).transpose(0, 1) for each in zip(*rows, strict=True))
        held = sum(len(pair[0]) for pair in rows[-max(1, len(rows) // 5) :]) if len(rows) > 1 else x.shape[1] // 5
        del rows
        if (source := self.call.source) is not None and source.offset is not None:
            x, exact = x.sub_(source.offset), exact.sub_(source.offset)
        distance, size = torch.dist(x, exact), exact.norm()
        self.usable = held > 0 and bool((distance + size).isfinite())
        if distance > 0.7 * size:
            exact = x  # The two models have selected different rows, as a detector's second stage may.
        target = matmul(exact, self.weight.mT)
        del exact
        sizes = [x.shape[1] - held, held]
        self.mean_x, self.mean_target = (
            each[:, : sizes[0]].mean(1, keepdim=True) * self.call.has_bias for each in (x, target)
        )
        self.x, self._held_x = x.sub_(self.mean_x).contiguous().split(sizes, 1)
        self.target, self._held_target = target.sub_(self.mean_target).split(sizes, 1)

    def as_matrix(self, weight: Tensor) -> Tensor:
        """Return a tensor that broadcasts to the layer's weight as [groups, outputs, inputs]."""
        weight = weight.expand_as(self.call.weight).movedim(self._axis, 0)
        return weight.reshape(self._groups, len(weight) // self._groups, -1).float()

    def rounded_weight(self) -> Tensor:
        return self.as_matrix(self.call.operands().weight)

    def store(self, matrix: Tensor) -> None:
        """Make ``matrix`` the layer's weight before rounding."""
        self.call.store_weight(matrix.reshape(self.call.weight.movedim(self._axis, 0).shape).movedim(0, self._axis))

    def held_out_error(self, weight: Tensor) -> Tensor:
        """Return the error of ``weight`` on the held-out rows, less its mean error on the others."""
        return self._held_target - matmul(self._held_x, weight.mT)


def _sample_rows(products: Sequence[Product], count: int, generator: torch.Generator) -> list[Tensor]:
    """Return at most ``count`` windows of each product's input, from the same random positions, as [count, window]."""
    views = [_windows(product) for product in products]
    positions = views[0][0].shape[: views[0][1]]
    chosen = torch.randperm(positions.numel(), generator=generator)[:count].to(views[0][0].device)
    index = torch.unravel_index(chosen, positions)
    return [view[index].flatten(1).float() for view, _ in views]


def _windows(product: Product) -> tuple[Tensor, int]:
    """Return a view of the input as [*positions, *window], and how many of its axes are positions.

    A window is what one output position is computed from, in the order of a row of the weight.
    """
    x, sizes = product.input, product.call.weight.shape[2:]
    if product.op.kind is not Kind.CONV:
        return x.reshape(-1, x.shape[-1]), 1

    def per_axis(value: int | Sequence[int]) -> list[int]:
        values = [value] if isinstance(value, int) else list(value)
        return values * (len(sizes) // len(values))

    x = x if x.dim() == len(sizes) + 2 else x[None]
    strides, dilations = (per_axis(product.option(name, 1)) for name in ("stride", "dilation"))
    spans = [(size - 1) * dilation for size, dilation in zip(sizes, dilations, strict=True)]
    padding = product.option("padding", 0)
    totals = spans if padding == "same" else [2 * each for each in per_axis(0 if padding == "valid" else padding)]
    if any(totals):
        x = F.pad(x, [side for total in reversed(totals) for side in (total // 2, total - total // 2)])
    for axis, (span, stride, dilation) in enumerate(zip(spans, strides, dilations, strict=True)):
        x = x.unfold(2 + axis, span + 1, stride)[..., ::dilation]
    return x.movedim(1, len(sizes) + 1), len(sizes) + 1
