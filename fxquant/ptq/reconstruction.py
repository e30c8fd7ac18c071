"""Takes a quantized model and its float twin through their blocks side by side, and fits each block in turn."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fxquant.errors import suggest
from fxquant.graph.traced import regions_of
from fxquant.graph.untraced import paused
from fxquant.nn.interception import overriding
from fxquant.ptq.blocks import Block, find_blocks, forward_by_blocks
from fxquant.ptq.descent import Example, descend
from fxquant.ptq.fitting import Steps
from fxquant.ptq.lockstep import in_pairs, lockstep, most_pairs, pause
from fxquant.ptq.probes import in_float, intercepting_activations
from fxquant.ptq.products import Product, watchable
from fxquant.ptq.projection import back_propagate
from fxquant.ptq.recipe import Recipe
from fxquant.ptq.rounding import can_interleave, fit_layers, survey
from fxquant.ptq.sample import Chunk, Sample
from fxquant.utils.autocast import Autocast, autocasting, current_autocast
from fxquant.utils.logger import logger
from fxquant.utils.modules import evaluating
from fxquant.utils.progress import with_progress
from fxquant.utils.trees import float_tensors

_GRADIENT_BYTES = 20 << 20  # Of inputs: 32 photos.


@dataclass(frozen=True)
class _Stop:
    run: Callable[..., Any]
    inputs: tuple[Any, ...]


def reconstruct(
    model: nn.Module,
    reference: nn.Module,
    sample: Sample,
    recipe: Recipe,
    wanted: Callable[[str], bool],
    done: Callable[[tuple[str, ...]], None],
    progress: bool,
) -> None:
    """Fit the ``wanted`` layers of ``model`` in place. ``done`` hears of each block, by its layers."""
    with evaluating(model), evaluating(reference), ExitStack() as stack:
        products, bytes_per_input_byte = survey(model, sample)
        for prefix in recipe.unmatched(products):
            logger.warning(
                "%r in 'exclude_node' matches no layer that is fitted. %s", prefix, suggest(prefix, products)
            )
        pending = set(filter(wanted, products))
        # At a stop there are two models' inputs, the targets, and tensors that skip the block.
        chunks = sample.first(recipe.memory_mib * 2**20 / (4 * bytes_per_input_byte))[: most_pairs()]
        importance, interleave = _importance(reference, sample, recipe), can_interleave(model, chunks)
        stack.enter_context(chunks[0].installed(model))  # Passes that overlap would each put back another's state.

        def stop(block: Block, run: Callable[..., Any], inputs: tuple[Any, ...]) -> Any:
            if not pending.isdisjoint(block.layers):
                pause(block.layers, _Stop(run, inputs))
            return run(*inputs)

        blocks, _ = (stack.enter_context(_by_blocks(each, recipe, stop)) for each in (model, reference))
        in_blocks = {name for block in blocks for name in block.layers}
        watches = {each: stack.enter_context(watchable(each)) for each in (model, reference)}
        stack.enter_context(intercepting_activations(reference, lambda _, x: x))

        def single(rounds: bool, product: Product) -> Tensor:
            if product.call.name in pending - in_blocks:
                pause((product.call.name,), _Stop(partial(_run_product, product), (product.input,)))
            return product.run(product.call.operands() if rounds else None)

        def run(chunk: Chunk, which: nn.Module) -> None:
            with watches[which](partial(single, which is model)):
                chunk(which)

        total = len(pending - in_blocks) + sum(not pending.isdisjoint(block.layers) for block in blocks)
        stops = lockstep([partial(run, chunk, each) for chunk in chunks for each in (model, reference)], interleave)
        for names, found in with_progress(stops, "Reconstructing", progress, total):
            examples = []
            with in_float(reference):
                for ours, exact in in_pairs(found):
                    if targets := float_tensors(exact.run(*exact.inputs)):
                        examples.append(Example(ours.run, ours.inputs, exact.inputs, targets))
            if examples and (free := pending.intersection(names)):
                # The closed form holds several tensors of each example at once.
                size = sum(each.nbytes for each in (*float_tensors(examples[0].inputs), *examples[0].targets))
                some = in_pairs(found)[: max(2, int(recipe.memory_mib * 2**20 / (16 * size)))]
                runs = [[partial(each.run, *each.inputs) for each in pair] for pair in some]
                fit_layers(model, reference, runs, free, Steps(on_grid=False), interleave=interleave)
                del some, runs
                descend(model, examples, free, importance.get(names, {}), recipe)
                done(names)
            pending.difference_update(names)
            del examples


def _run_product(product: Product, x: Tensor) -> Tensor:
    """Through the layer's own ``operands``, which whoever runs this has taken over."""
    call = product.call
    folded = {} if call.terms is None else {"fold": True}
    return product.run(call.holder.operands(call.weight, call.bias, call.source, *call.terms or (), **folded), x)


def _importance(model: nn.Module, sample: Sample, recipe: Recipe) -> dict[tuple[str, ...], dict[int, Tensor]]:
    """For each block and each of its results, how much each channel matters to the output (BRECQ's Fisher diagonal)."""
    found: dict[tuple[str, ...], dict[int, Tensor]] = defaultdict(dict)
    generator, handle = torch.Generator().manual_seed(0), torch.zeros((), requires_grad=True)

    def add(sums: dict[int, Tensor], index: int, gradient: Tensor) -> None:
        channel = 1 if gradient.dim() > 3 else gradient.dim() - 1
        power = gradient.float().square().mean([a for a in range(gradient.dim()) if a != channel], keepdim=True)
        sums[index] = power + sums[index] if index in sums and sums[index].shape == power.shape else power

    def watch(block: Block, run: Callable[..., Any], inputs: tuple[Any, ...]) -> Any:
        results = run(*inputs)
        for index, result in enumerate(float_tensors(results)):
            if block.layers and result.requires_grad and result.dim() > 1:
                result.register_hook(partial(add, found[block.layers], index))
        return results

    with _by_blocks(model, recipe, watch), in_float(model, handle), torch.enable_grad():
        for chunk in sample.first(_GRADIENT_BYTES):
            back_propagate(chunk(model), handle, generator, 1)
    return found


@contextmanager
def _by_blocks(model: nn.Module, recipe: Recipe, step: Callable[..., Any]) -> Iterator[list[Block]]:
    """Have ``step(block, run, inputs)`` run each block of the model's graphs."""

    def run(module: nn.Module, block: Block, autocast: Autocast, *inputs: Any) -> Any:
        with paused(), autocasting(autocast):
            return block.run(module, *inputs)

    def each_block(module: nn.Module, block: Block, inputs: tuple[Any, ...]) -> Any:
        return step(block, partial(run, module, block, current_autocast()), inputs)

    with ExitStack() as stack:
        found: list[Block] = []
        for region in regions_of(model):
            blocks = find_blocks(region, recipe.pattern == "layer")
            shared = {name for block in blocks for name in block.inputs}
            # A write into a tensor that other blocks read would be lost or repeated, so layers then go one by one.
            if not any(n.all_input_nodes[0].name in shared for n in region.graph.nodes if region.is_in_place(n)):
                found += blocks
                forward = forward_by_blocks(region, blocks, partial(each_block, region.module))
                stack.enter_context(overriding(region.module, "forward", forward))
        yield found
