"""Reconstruction (AdaRound, BRECQ and QDrop): fits each block of a quantized model to the float block's output."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor, nn

from fxquant.nn.switches import Switch
from fxquant.ptq.blockwise.blocks import Block, Values, running_by_blocks
from fxquant.ptq.blockwise.config import ReconstructionConfig, module_filter
from fxquant.ptq.blockwise.descent import Example, descend
from fxquant.ptq.blockwise.resume import Journal
from fxquant.ptq.calibration import Forward
from fxquant.ptq.core.error_estimates import Projection
from fxquant.ptq.core.inspection import RunningProduct, Survey, in_float, intercepting_activations, require_quantizing
from fxquant.ptq.core.interleaving import pause
from fxquant.ptq.core.layerwise import SideBySide, side_by_side
from fxquant.ptq.core.sample import Sample
from fxquant.ptq.weight_rounding import round_layer
from fxquant.utils.autocast import outside_autocast
from fxquant.utils.modules import copy_model, evaluating, unwrap
from fxquant.utils.progress import with_progress
from fxquant.utils.trees import float_tensors

_GRADIENT_BYTES = 20 << 20  # Of inputs to back-propagate: 32 photos.
_Importance = dict[tuple[str, ...], dict[int, Tensor]]  # By a block's layers, and the index of its result.


@dataclass(frozen=True)
class _BlockCall:
    """A block of one model, and its inputs for one batch."""

    run: Callable[..., object]
    inputs: Values

    def __call__(self) -> object:
        return self.run(*self.inputs)


@torch.inference_mode(False)
@outside_autocast
def ptq_reconstruction(
    model: nn.Module,
    cali_data: Iterable[object],
    config: object = None,
    graph_module_list: Sequence[str] | None = None,
    *,
    forward: Forward | None = None,
    progress: bool = True,
) -> nn.Module:
    """Return a copy of a calibrated ``model``, in eval mode, with rounding, biases and scales fitted block by block.

    Each block starts from the closed-form rounding of ``round_weights``. ``graph_module_list`` limits the work to the
    modules that it names. The keys of ``config``, all optional, are the fields of ``ReconstructionConfig``.
    """
    settings, fitted = ReconstructionConfig.parse(config), copy_model(unwrap(model)).eval()
    is_chosen = module_filter(fitted, graph_module_list)
    Switch(quantize="").apply(fitted)
    reference, journal = copy_model(require_quantizing(fitted)), Journal(fitted, settings, graph_module_list or ())
    sample = Sample.of(fitted, journal.reading(cali_data, forward), forward, settings.memory_mib * 2**20 / 4)
    journal.restore()
    survey = Survey(fitted, sample.batches[0])
    layers = survey.fittable_layers()
    layers = set(filter(is_chosen, layers)) - settings.excluded(layers) - set(journal.fitted)
    # While a block is fitted, memory holds both models' inputs, the targets, and the tensors that skip the block.
    batches = sample.first(settings.memory_mib * 2**20 / (4 * survey.memory_ratio))
    with evaluating(fitted), evaluating(reference):
        importance = _channel_importance(reference, sample, settings)
        with side_by_side(fitted, reference, batches) as models:
            _fit_blocks(models, layers, importance, settings, journal, progress)
    return fitted


def _fit_blocks(
    models: SideBySide,
    pending: set[str],
    importance: _Importance,
    config: ReconstructionConfig,
    journal: Journal,
    progress: bool,
) -> None:
    """Fit the blocks that hold ``pending`` layers, as the passes reach them. A layer in untraced code is a block."""

    def stop_at_block(block: Block, run: Callable[..., Values], inputs: Values) -> Values:
        if not pending.isdisjoint(block.layers):
            pause(block.layers, _BlockCall(run, inputs))
        return run(*inputs)

    def stop_at_layer(product: RunningProduct) -> None:
        if product.call.name in pending - in_blocks:
            pause((product.call.name,), _BlockCall(partial(_run_layer, product), (product.input,)))

    with ExitStack() as stack:
        blocks = stack.enter_context(running_by_blocks(models.model, config.pattern == "layer", stop_at_block))
        stack.enter_context(running_by_blocks(models.reference, config.pattern == "layer", stop_at_block))
        in_blocks = {name for block in blocks for name in block.layers}
        total = len(pending - in_blocks) + sum(not pending.isdisjoint(block.layers) for block in blocks)
        pauses = stack.enter_context(models.running(stop_at_layer))
        for names, pairs in with_progress(pauses, "Reconstructing", progress, total):
            if _fit_block(models, pairs, pending.intersection(names), importance.get(names, {}), config):
                journal.record(names)
            pending.difference_update(names)


def _fit_block(
    models: SideBySide,
    pairs: list[tuple[_BlockCall, _BlockCall]],
    layers: set[str],
    importance: dict[int, Tensor],
    config: ReconstructionConfig,
) -> bool:
    """Fit ``layers`` of one block, in closed form and then by descent. Return whether there was anything to fit."""
    with in_float(models.reference):
        examples = [Example(ours.run, ours.inputs, exact.inputs, float_tensors(exact())) for ours, exact in pairs]
    examples = [example for example in examples if example.targets]
    if not examples or not layers:
        return False
    size = sum(each.nbytes for each in (*float_tensors(examples[0].inputs), *examples[0].targets))
    count = max(2, int(config.memory_mib * 2**20 / (16 * size)))  # The closed form holds several copies of each.
    replace(models, passes=pairs[:count]).fit_layers(layers, partial(round_layer, on_grid=False))
    descend(models.model, examples, layers, importance, config)
    return True


def _run_layer(product: RunningProduct, x: Tensor) -> Tensor:
    """Run a layer on ``x``. It asks for its operands again, so that the interception now in force gives them."""
    call = product.call
    fold = {} if call.folded is None else {"fold": True}
    return product.run(call.layer.operands(call.weight, call.bias, call.source, *call.folded or (), **fold), x)


def _channel_importance(model: nn.Module, sample: Sample, config: ReconstructionConfig) -> _Importance:
    """Return how much each channel of each block's results matters to the output (BRECQ's Fisher diagonal)."""
    found: _Importance = defaultdict(dict)
    projection = Projection()

    def add(sums: dict[int, Tensor], index: int, gradient: Tensor) -> None:
        channel = 1 if gradient.dim() > 3 else gradient.dim() - 1
        power = gradient.float().square().mean([a for a in range(gradient.dim()) if a != channel], keepdim=True)
        sums[index] = power + sums[index] if index in sums and sums[index].shape == power.shape else power

    def run_with_hooks(block: Block, run: Callable[..., Values], inputs: Values) -> Values:
        results = run(*inputs)
        for index, result in enumerate(float_tensors(results)):
            if block.layers and result.requires_grad and result.dim() > 1:
                result.register_hook(partial(add, found[block.layers], index))
        return results

    with (
        running_by_blocks(model, config.pattern == "layer", run_with_hooks),
        in_float(model),
        intercepting_activations(model, lambda _, x: projection.track(x)),
        torch.enable_grad(),
    ):
        for batch in sample.first(_GRADIENT_BYTES):
            projection.backward(batch.run(model))
    return found
