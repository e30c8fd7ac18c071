"""Finds the weights that a checkpoint can hold as codes, with no change to what the model computes or exports.

One run on an example shows which parameters the model reads only through rounding, and with which arguments. Such a
weight W is rounded after smoothing or folding has multiplied it by some M, so round(W * M) / M is tried in its place.
Where that gives another code or another grid, as float error can, the elements in question keep their values.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fxquant.api.packed_tensors import RANGE, PackedWeight, narrowed, unpacked
from fxquant.api.saved_attributes import first_few
from fxquant.errors import CheckpointError, FxquantError
from fxquant.fake_quantize import FakeQuantize
from fxquant.fake_quantize.pairs import PAIR_LIMIT, BoundedPairs, partners
from fxquant.nn.embedding import QuantizedEmbedding
from fxquant.nn.interception import intercept, overriding
from fxquant.nn.ranges import quantizers
from fxquant.nn.stored import StoredWeights
from fxquant.nn.weights import Operands, QuantizedWeights
from fxquant.scheme import Grid
from fxquant.utils.batches import run_batch
from fxquant.utils.logger import logger
from fxquant.utils.modules import copy_model, evaluating
from fxquant.utils.random_state import random_state_kept
from fxquant.utils.snapshots import snapshot
from fxquant.utils.trees import holds, map_tensors, named_outputs, tensors_in

_ATTEMPTS = 4
_MOST_KEPT = 0.25  # With a larger share of elements that keep their values, codes save too little.


@dataclass(frozen=True)
class _Reader:
    """One way in which the model rounds a weight."""

    quantizer: FakeQuantize
    operands: Callable[[Tensor], Operands]
    rescales: bool = True

    def multiplier(self, weight: Tensor) -> Tensor:
        """Return M."""
        if not self.rescales:
            return weight.new_ones(1, dtype=torch.float32)
        with overriding(self.quantizer, "quantizing", False):  # type: ignore[arg-type]
            return self.operands(torch.ones_like(weight, dtype=torch.float32)).weight


class _Reads(TorchFunctionMode):
    """Sorts the reads of parameters into those that round them, and the others."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.names = {id(each): name for name, each in model.named_parameters()}
        self.readers: dict[str, dict[object, _Reader]] = defaultdict(dict)
        self.in_float: set[str] = set()
        self._rounding: set[int] = set()

    def __torch_function__(
        self, func: Callable[..., object], types: object, args: Any = (), kwargs: Mapping[str, object] | None = None
    ) -> object:
        result = func(*args, **(kwargs or {}))
        if isinstance(result, float | list) or holds(result, (Tensor, np.ndarray)):  # Not sizes and types.
            read = (x for _, x in tensors_in((args, kwargs), "") if id(x) not in self._rounding)
            self.in_float.update(self.names[id(x)] for x in read if id(x) in self.names)
        return result

    @contextmanager
    def rounding(self, weights: Sequence[Tensor], key: object, reader: _Reader) -> Iterator[None]:
        """Count all reads of ``weights`` in the block as those of ``reader``. Calls with one ``key`` round alike."""
        rounded = {id(x) for x in weights if reader.quantizer.quantizing and id(x) in self.names}
        for each in rounded:
            self.readers[self.names[each]].setdefault(key, reader)
        earlier, self._rounding = self._rounding, self._rounding | rounded
        try:
            yield
        finally:
            self._rounding = earlier

    def stored_call(self, module: StoredWeights, *args: Any, **kwargs: Any) -> object:
        """Stand in for the call of an embedding or a recurrent layer."""
        reader = _Reader(module.weight_fake_quant, module.rounded_rows, rescales=False)
        if isinstance(module, QuantizedEmbedding) and (head := module.head()) is not None:
            if head.weights.output_axis:  # The head reads a transposed table, which stays in float.
                return type(module).call(module, *args, **kwargs)
            reader = _Reader(head.weights.weight_fake_quant, head.operands)
        matrices = [each for each in module.parameters(recurse=False) if each.dim() == 2]
        with self.rounding(matrices, module, reader):
            return type(module).call(module, *args, **kwargs)

    def operands(
        self, _: str, layer: QuantizedWeights, own: Callable[..., Operands], weight: Tensor, *args: Any, **kwargs: Any
    ) -> Operands:
        def operands(x: Tensor) -> Operands:
            return own(x, *(args if x.dtype == weight.dtype else map_tensors(Tensor.float, args)), **kwargs)

        key = layer, *map(id, args), *kwargs
        with self.rounding([weight], key, _Reader(layer.weight_fake_quant, operands)):
            return own(weight, *args, **kwargs)


@torch.no_grad()
def pack(
    model: nn.Module, tensors: dict[str, Tensor], aliases: dict[str, str], example: object
) -> dict[str, dict[str, Any]]:
    """Pack the distinct ``tensors`` of a model's state in place, add to ``aliases``, and return the metadata."""
    if not any(each.quantizing for each in quantizers(model).values()):
        raise CheckpointError("Quantization is off, so there are no codes to pack. Calibrate the model first.")
    if any(each.for_weight and each.needs_calibration and each.observing for each in quantizers(model).values()):
        raise CheckpointError("The grids of weights still move. Call fxquant.enable_quantization(model) to fix them.")
    twin = _twin(model)
    reads = _Reads(twin)
    with ExitStack() as stack, intercept(twin, operands=reads.operands), reads:
        for module in (each for each in twin.modules() if isinstance(each, StoredWeights)):
            stack.enter_context(overriding(module, "call", functools.partial(reads.stored_call, module)))
        _run(twin, example)
    packed: dict[str, dict[str, Any]] = {"narrow": {}, "weights": {}, "ranges": {}}
    paths = {module: path for path, module in twin.named_modules()}
    for name, readers in reads.readers.items():
        key = aliases.get(name, name)
        found = None if name in reads.in_float else _as_codes(twin.get_parameter(name), list(readers.values()))
        if found is not None:
            parts, packed["weights"][key] = found.stored(key)
            tensors |= {part: x.cpu().contiguous() for part, x in parts.items()}
            for quantizer in {each.quantizer for each in readers.values()}:
                _share_grid(key, paths[quantizer], quantizer, tensors, aliases, packed)
            _narrow([key], tensors, packed, always=True)
    own = tuple(f"{path}." for path in quantizers(model)) + tuple(f"{name}:" for name in packed["weights"])
    _narrow([name for name in tensors if name.startswith(own)], tensors, packed)
    _check(model, unpacked(tensors, packed, aliases), example)
    _name_float_weights(twin, {aliases.get(name, name) for name in reads.names.values()} - {*packed["weights"]})
    return packed


def _twin(model: nn.Module, state: Mapping[str, Tensor] | None = None) -> nn.Module:
    """Return a copy in eval mode with quantizers of its own, and the other parameters shared or from ``state``."""
    own = {id(x) for each in quantizers(model).values() for x in each.parameters()}
    others = {name: x for name, x in model.named_parameters() if id(x) not in own}
    replacing = {
        id(x): x if state is None else nn.Parameter(state[name].to(x.device), x.requires_grad)
        for name, x in others.items()
    }
    return copy_model(model, replacing=replacing).eval()


def _run(model: nn.Module, example: object) -> dict[str, Tensor]:
    try:
        with evaluating(model), random_state_kept(model):
            return named_outputs(run_batch(model, snapshot(example), labelled=False), objects=True)
    except Exception as error:  # The user's code may raise anything.
        cause = error if isinstance(error, FxquantError) else f"{type(error).__name__}: {error}"
        raise CheckpointError(
            f"Packing runs the model once, and that failed: {cause}\nPass one of its batches as example_inputs."
        ) from error


def _as_codes(weight: Tensor, readers: Sequence[_Reader]) -> PackedWeight | None:
    """Return codes for which all ``readers`` give what they give for ``weight``, in its own type and in an export's."""
    weight, types = weight.detach(), dict.fromkeys((weight.dtype, torch.float32))
    wanted = [(reader, dtype, reader.operands(weight.to(dtype))) for reader in readers for dtype in types]
    for reader, dtype, made in wanted:
        if dtype != torch.float32 or (grid := made.weight_grid) is None:
            continue
        found, kept = _on_grid(made.weight, grid, reader.multiplier(weight), weight.dtype), weight != weight
        for attempt in range(_ATTEMPTS):
            trial, wrong = found.weight(), torch.zeros_like(kept)
            for each, its_type, expected in wanted:
                wrong |= _differences(each, expected, each.operands(trial.to(its_type)), found, attempt == 0)
            if not wrong.any():
                return found
            kept |= wrong
            if kept.sum() > _MOST_KEPT * kept.numel():
                break
            found = found.keeping(weight, kept)
    return None


def _on_grid(rounded: Tensor, grid: Grid, multiplier: Tensor, dtype: torch.dtype) -> PackedWeight:
    """Return ``rounded / multiplier`` as codes."""
    scale, zero_point = (_flat(x, grid) for x in (grid.scale, grid.zero_point))
    factors = _as_factors((1 / multiplier).nan_to_num(0, 0, 0))
    return PackedWeight(grid.codes(rounded), scale, zero_point, factors, grid.axis, grid.block_size, dtype)


def _flat(x: Tensor, grid: Grid) -> Tensor:
    return (x.movedim(grid.axis or 0, -1) if grid.block_size else x).flatten().clone()


def _as_factors(x: Tensor) -> tuple[Tensor, ...]:
    """Return small tensors whose product is ``x``: a column and a row if those do, or else ``x`` without repeats."""
    for axis in range(x.dim()):
        if (x == (first := x.narrow(axis, 0, 1))).all():
            x = first
    if x.dim() > 1 and 1 < len(x) < x.numel():
        row = x[x.flatten(1).abs().amax(1).argmax()][None]
        index = row.abs().argmax()
        column = (x.flatten(1)[:, index] / row.flatten()[index]).reshape(-1, *[1] * (x.dim() - 1))
        if torch.allclose(column * row, x, rtol=1e-5, atol=0):
            return column, row.clone()
    return () if (x == 1).all() else (x.clone(),)


def _differences(reader: _Reader, expected: Operands, got: Operands, packed: PackedWeight, only_ends: bool) -> Tensor:
    """Return which elements must keep their values. Of a grid that has moved, the ends are tried before all else."""
    wrong, grid, other = expected.weight != got.weight, expected.weight_grid, got.weight_grid
    if grid is None or other is None:
        return wrong
    moved = _flat((grid.scale != other.scale) | (grid.zero_point != other.zero_point), grid)
    if not moved.any():
        return wrong
    if (grid.axis, grid.block_size) != (packed.axis, packed.block_size):
        return torch.ones_like(wrong)
    ends = _ends(grid.codes(expected.weight), grid, reader.quantizer) if only_ends else True
    return torch.where(packed.spread(moved), ends, wrong)


def _ends(codes: Tensor, grid: Grid, quantizer: FakeQuantize) -> Tensor:
    """Return where the elements stand from which a grid that follows its weight may have come."""
    ends = (codes.abs() >= grid.quant_max) | (codes <= grid.quant_min)
    if isinstance(quantizer, BoundedPairs) and quantizer.bounds_pairs_of(codes):
        return ends | ((codes + partners(codes, quantizer.output_axis)).abs() >= PAIR_LIMIT - 1)
    return ends


def _share_grid(
    name: str,
    path: str,
    quantizer: FakeQuantize,
    tensors: dict[str, Tensor],
    aliases: dict[str, str],
    packed: dict[str, dict[str, Any]],
) -> None:
    """Store once what a weight and its quantizer both have, and leave out the range that the observer has seen."""
    for part in ("scale", "zero_point"):
        own, shared = f"{name}:{part}", f"{path}.{part}"
        if own in tensors and shared in tensors and torch.equal(tensors[own], tensors[shared]):
            del tensors[own]
            aliases[own] = shared
    if quantizer.has_free_scale and all(
        f"{path}.{each}" in tensors and tensors[f"{path}.{each}"].any() for each in RANGE
    ):
        packed["ranges"][path] = [quantizer.quant_min, quantizer.quant_max]
        for each in RANGE:
            del tensors[f"{path}.{each}"]


def _narrow(
    names: Sequence[str], tensors: dict[str, Tensor], packed: dict[str, dict[str, Any]], always: bool = False
) -> None:
    for name in names:
        if (found := narrowed(tensors[name], always)) is not None:
            tensors[name], packed["narrow"][name] = found


def _check(model: nn.Module, state: Mapping[str, Tensor], example: object) -> None:
    """Raise unless the parameters in ``state`` give the model's own outputs."""
    expected = _run(_twin(model), example)
    for name, got in _run(_twin(model, state), example).items():
        if not torch.equal(got.nan_to_num(), expected[name].nan_to_num()):
            raise CheckpointError(f"With packed weights the model's {name or 'output'!r} differs. Save it unpacked.")


def _name_float_weights(model: nn.Module, unpacked_names: set[str]) -> None:
    """Log the weights that have a quantizer and yet stay in float."""
    layers = (each for each in model.modules() if "weight_fake_quant" in each._modules)
    held = {id(x) for layer in layers for name, x in layer.named_parameters(recurse=False) if "weight" in name}
    if names := [name for name, x in model.named_parameters() if id(x) in held and name in unpacked_names]:
        logger.info(
            "These weights are saved in float, since the example does not reach them or their codes alone would give "
            "other results: %s.",
            first_few(names),
        )
