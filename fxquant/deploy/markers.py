"""Markers: what stands in the exported graph where the simulation has a quantizer.

The model first runs on real tensors, and each quantizer notes its grid, each layer its final weight. When it then
runs under ``torch.export``, each of them leaves one node that holds the number of its note. Writers replace these
nodes, and so never have to guess what a tensor is.
"""

import enum
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor, nn

from fxquant.deploy.export.recurrent import not_noted, onnx_weights, write_layers
from fxquant.deploy.traced_nodes import traced_as
from fxquant.errors import ExportError
from fxquant.fake_quantize import FakeQuantize
from fxquant.nn import QuantizedLayer
from fxquant.nn.embedding import QuantizedEmbedding
from fxquant.nn.interception import intercept
from fxquant.nn.recurrent import QuantizedRecurrent, Recurrence, Results, is_packed
from fxquant.nn.stored import StoredMatrix
from fxquant.nn.weights import Operands, QuantizedWeights
from fxquant.observer import RangeObserver
from fxquant.observer.base import KeepsPrecision
from fxquant.scheme import Grid
from fxquant.utils.modules import join

DOMAIN = "fxquant"
# The nodes for the rows of a table, for a recurrent layer's weight, and for a result of one that rounds its inputs.
STORED_DOMAIN, LOOKUP, MATRIX, RESULT = "fxquant.stored", "Lookup", "Matrix", "Result"
_STAND_IN = "Selu"  # It keeps a shape and has two attributes. No model's own has a negative gamma.


class Role(enum.Enum):
    ACTIVATION = "activation"
    RANGE = "range"  # Not quantized; the grid only says how large the tensor gets.
    WEIGHT = "weight"
    BIAS = "bias"
    STORED = "stored"  # The weights of an embedding or a recurrent layer.


@dataclass(frozen=True, eq=False)
class Marker:
    """``value`` is a weight or a bias, which lies on ``grid`` if it has one. An activation has no value."""

    name: str
    role: Role
    grid: Grid | None
    value: Tensor | None = None
    # An activation becomes round(x * smoothing_scale + offset) * inverse_smoothing_scale.
    smoothing_scale: Tensor | None = None
    offset: Tensor | None = None
    inverse_smoothing_scale: Tensor | None = None
    codes: Tensor | None = None  # Of a value that has been rescaled: float32 cannot tell a bias's large ones apart.
    stored: tuple[StoredMatrix, ...] | None = None


@dataclass
class MarkedModel:
    """An ONNX model with marker nodes. Each writer replaces them in a clone of the model."""

    model: ir.Model
    markers: list[Marker]


class Recorder:
    """Records the markers of ``model`` in one run, and leaves their nodes in the next. ``model`` must be a copy."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.markers: list[Marker] = []
        self._numbers: dict[str, list[int]] = {}
        self._calls: list[tuple[str, list[int | None]]] = []  # The markers of each call of a layer, in order.
        self._biases: dict[str, list[Tensor]] = {}  # Of each recurrent module, layer by layer.
        self._marks: Counter[str] = Counter()
        self._replay: Iterator[tuple[str, list[int | None]]] | None = None

    def record(self, run: Callable[[], object]) -> None:
        """Fill ``markers`` while ``run`` calls the model on real tensors."""
        with self._intercepting():
            run()
        if not any(each.stored or (each.grid is not None and each.role is not Role.RANGE) for each in self.markers):
            raise ExportError("Nothing in the model is quantized. See print(fxquant.get_plan(model)) for the reasons.")

    def tracing(self) -> AbstractContextManager[None]:
        """Return a context in which the model leaves a node for each recorded marker."""
        # Export spends time on each registered tensor, so those that markers stand for become plain attributes.
        modules = list(self.model.modules())
        norms = [each.bn for each in modules if isinstance(each, QuantizedLayer) and not each.sites and each.bn]
        for module in (*(each for each in modules if isinstance(each, KeepsPrecision)), *norms):
            for registered in (module._parameters, module._buffers):
                vars(module).update({name: x if x is None else x.detach() for name, x in registered.items()})
                registered.clear()
        self._replay = iter(self._calls)
        return self._intercepting()

    def _intercepting(self) -> AbstractContextManager[None]:
        return intercept(
            self.model,
            activation=self._activation,
            operands=self._operands,
            range_only=self._range,
            lookup=self._lookup,
            recurrence=self._recurrence,
        )

    def _lookup(
        self, name: str, table: QuantizedEmbedding, own: Callable[..., Tensor], ids: Tensor, gather: object
    ) -> Tensor:
        if self._replay is None:
            if name not in self._numbers:
                self._number(Marker(name, Role.STORED, None, stored=(stored_table(name, table),)))
            return own(ids, gather)
        number = self._recorded(name)
        (stored,) = self.markers[number].stored or ()
        if torch.jit.is_tracing():
            return stored.values(ids)
        return _stored_node(LOOKUP, [ids], (*ids.shape, stored.codes.shape[1]), number=number)

    def _recurrence(
        self, name: str, layer: QuantizedRecurrent, own: Recurrence, function: Recurrence, args: Sequence[Any]
    ) -> Results:
        if is_packed(args):
            raise ExportError(
                f"{name!r} is given a packed sequence, which torch cannot export. Give it a padded tensor, or one "
                "sequence at a time."
            )
        if self._replay is None:
            weights = onnx_weights(function, args)
            self._biases[name] = [bias for *_, bias in weights]
            for label, stored in stored_matrices(name, layer, weights).items():
                self._number(Marker(label, Role.STORED, None, stored=stored))
            with not_noted():
                results = own(function, args)
            for index in range(len(results)) if layer.rounds_inputs else ():
                self._number(Marker(result_name(name, index), Role.STORED, None))
            return results

        def matrix(label: str) -> Tensor:
            stored = self.markers[number := self._recorded(label)].stored or ()
            shape = (len(stored), *stored[0].codes.shape)
            return _stored_node(MATRIX, [], shape, number=number, rounds_inputs=int(layer.rounds_inputs))

        matrices = [[*map(matrix, _matrix_names(name, index))] for index in range(args[4])]
        results = write_layers(function, args, [[*x, b] for x, b in zip(matrices, self._biases[name], strict=True)])
        if not layer.rounds_inputs:
            return results
        self._marks[name] += 1
        numbers, call = (self._recorded(result_name(name, n)) for n in range(len(results))), self._marks[name] - 1
        return tuple(
            _stored_node(RESULT, [y], y.shape, number=n, call=call) for y, n in zip(results, numbers, strict=True)
        )

    def _recorded(self, name: str) -> int:
        if name not in self._numbers:
            raise ExportError(f"The model takes another path under torch.export, from {name!r} on.")
        return self._numbers[name][0]

    def _number(self, marker: Marker) -> int:
        """Return the marker's number. Calls that give the same marker share it."""
        same_name = self._numbers.setdefault(marker.name, [])
        for number in same_name:
            if _same(self.markers[number], marker):
                return number
        same_name.append(len(self.markers))
        self.markers.append(replace(marker, name=f"{marker.name}_{len(same_name) - 1}") if same_name[1:] else marker)
        return same_name[-1]

    def _mark(self, name: str, x: Tensor) -> Tensor:
        self._marks[name] += 1
        return _node(self._numbers[name][0], x, call=self._marks[name] - 1) if name in self._numbers else x

    def _activation(
        self, name: str, quantizer: FakeQuantize, own: Callable[..., object], x: object, on_grid: bool = False
    ) -> object:
        if not isinstance(x, Tensor) or not x.is_floating_point():
            return x
        if not quantizer.quantizing:
            return own(x, on_grid)
        name = marker_name(name, quantizer, on_grid)
        if self._replay is not None:
            return self._mark(name, x)
        self._number(activation_marker(name, quantizer, x.dim(), on_grid, is_empty=not x.numel()))
        return own(x, on_grid)

    def _range(self, name: str, observer: RangeObserver, own: Callable[..., object], x: object) -> object:
        if not isinstance(x, Tensor) or not x.is_floating_point():
            return x
        if self._replay is not None:
            return self._mark(name, x)
        scale, zero_point = observer.calculate_qparams()
        if observer.count.item() and scale.isfinite().all():
            grid = Grid(scale, zero_point, -128, 127)
            self._number(Marker(name, Role.RANGE, grid, smoothing_scale=observer.smoothing_scale))
        return x

    def _operands(
        self, name: str, layer: QuantizedWeights, compute: Callable[..., Operands], *args: object, **kwargs: object
    ) -> Operands:
        if self._replay is not None:
            recorded, numbers = next(self._replay, ("", []))
            if recorded != name:
                raise ExportError(f"The model takes another path under torch.export, from {name!r} on.")
            weight, bias = (None if n is None else _node(n, self.markers[n].value, False) for n in numbers)  # type: ignore[arg-type]
            return Operands(weight, bias)  # type: ignore[arg-type]
        require_calibrated_weight(name, layer)
        made = compute(*args, **kwargs)
        self._calls.append(
            (name, [None if each is None else self._number(each) for each in operand_markers(name, made)])
        )
        return made


def activation_marker(name: str, quantizer: FakeQuantize, rank: int, on_grid: bool, is_empty: bool = False) -> Marker:
    """Return the marker for a call of an activation's quantizer. One that ``is_empty`` needs no range."""
    if not is_empty:
        _require_calibrated(name, quantizer)
    grid = quantizer.grid()
    grid = grid if grid.axis is None else replace(grid, axis=grid.axis % rank)
    smoothing = () if on_grid else (quantizer.smoothing_scale, quantizer.offset, quantizer.inverse_smoothing_scale)
    return Marker(name, Role.ACTIVATION, grid, None, *smoothing)


def operand_markers(name: str, made: Operands) -> list[Marker | None]:
    """Return the markers of a layer's weight and of its bias."""
    markers = []
    for role, grid, x in ((Role.WEIGHT, made.weight_grid, made.weight), (Role.BIAS, made.bias_grid, made.bias)):
        if x is not None and not x.isfinite().all():
            raise ExportError(f"The {role.value} of {name!r} holds NaN or infinity. Export an earlier checkpoint.")
        markers.append(None if x is None else Marker(join(name, role.value), role, grid, x.detach()))
    return markers


def stored_table(name: str, table: QuantizedEmbedding) -> StoredMatrix:
    """Return the codes of an embedding, or raise if it has none."""
    _require_finite(name, table.weight)
    return table.stored()


def stored_matrices(
    name: str, layer: QuantizedRecurrent, weights: list[list[Tensor]]
) -> dict[str, tuple[StoredMatrix, ...]]:
    """Return by name the codes of a recurrent layer's `onnx_weights`, each with a matrix for each direction."""
    found = {}
    for index, own in enumerate(weights):
        for label, directions in zip(_matrix_names(name, index), own, strict=False):
            _require_finite(name, directions)
            found[label] = tuple(StoredMatrix.of(layer.rounded_rows(each)) for each in directions)
    return found


def result_name(name: str, index: int) -> str:
    """Return the name of a recurrent layer's output, or of one of its final states."""
    return join(name, ("output", "hidden", "cell")[index])


def _matrix_names(name: str, layer: int) -> tuple[str, str]:
    return join(name, f"weight_ih_l{layer}"), join(name, f"weight_hh_l{layer}")


def _require_finite(name: str, weight: Tensor) -> None:
    if not weight.isfinite().all():
        raise ExportError(f"The weight of {name!r} holds NaN or infinity. Export an earlier checkpoint.")


def _stored_node(op_type: str, inputs: list[Tensor], shape: Sequence[int], **attributes: Any) -> Tensor:
    name = f"{STORED_DOMAIN}::{op_type}"
    return torch.onnx.ops.symbolic(name, inputs, attributes, dtype=torch.float32, shape=shape, version=1)


def marker_name(name: str, quantizer: FakeQuantize, on_grid: bool) -> str:
    """Return the name of a call's marker. A tensor that is smoothed already needs one with no smoothing scale."""
    return f"{name}.again" if on_grid and quantizer.smoothing_scale is not None else name


def call_name(name: str, call: int) -> str:
    """Return what the nodes of a quantizer's first, second or later call are named after."""
    return f"{name}.call{call}" if call else name


def _node(number: int, x: Tensor, is_read: bool = True, call: int = 0) -> Tensor:
    """Leave the node of a marker that stands for ``x``. A weight or a bias is not read, as the marker holds it."""
    if not torch.jit.is_tracing():
        attributes: dict[str, Any] = {"number": number, "call": call}
        return torch.onnx.ops.symbolic(
            f"{DOMAIN}::Marker", [x] * is_read, attributes, dtype=torch.float32, shape=x.shape, version=1
        )

    # The TorchScript exporter would give a node of another domain the example's sizes, and make constants of them.
    def write(graph: Any, value: object) -> object:
        return graph.op(_STAND_IN, value, alpha_f=number, gamma_f=-2 - call if is_read else -1)

    return traced_as(write, torch.clone, x)


def replace_stand_ins(model: ir.Model) -> None:
    """Turn the nodes that stand for markers in a TorchScript trace into marker nodes."""
    for node in model.graph:
        if node.op_type == _STAND_IN and (gamma := node.attributes.get_float("gamma", 1)) < 0:
            numbers = {"number": node.attributes["alpha"].as_float(), "call": max(0, -2 - gamma)}
            node.attributes.clear()
            node.attributes.update({name: ir.AttrInt64(name, int(value)) for name, value in numbers.items()})
            node.domain, node.op_type, model.opset_imports[DOMAIN] = DOMAIN, "Marker", 1
            node.resize_inputs(int(gamma != -1))


def rounds_alike(first: Marker, second: Marker) -> bool:
    """Return whether two markers are of activations, and give the same result for the same input."""
    if not (first.role is second.role is Role.ACTIVATION and first.grid and second.grid):
        return False
    ours, theirs = (
        (x.smoothing_scale, x.offset, x.inverse_smoothing_scale, *vars(x.grid).values()) for x in (first, second)
    )
    pairs = zip(ours, theirs, strict=True)
    return all(
        torch.equal(a, b) if torch.is_tensor(a) and torch.is_tensor(b) else type(a) is type(b) and a == b
        for a, b in pairs
    )


def _same(first: Marker, second: Marker) -> bool:
    pairs = zip(*((each.value, each.grid.scale if each.grid else None) for each in (first, second)), strict=True)
    return all(a is b or (a is not None and b is not None and torch.equal(a, b)) for a, b in pairs)


def require_calibrated_weight(name: str, layer: QuantizedWeights) -> None:
    quantizer = layer.weight_fake_quant
    if quantizer.quantizing and quantizer.needs_calibration:
        _require_calibrated(join(name, "weight_fake_quant"), quantizer)


def _require_calibrated(name: str, quantizer: FakeQuantize) -> None:
    if not quantizer.calibrated:
        raise ExportError(
            f"The quantizer {name!r} is not calibrated. Call fxquant.calibrate(model, batches) before exporting, "
            "with data that takes the same path through the model as the example input."
        )
    if not quantizer.grid().scale.isfinite().all():
        raise ExportError(
            f"The scale of {name!r} is NaN or infinite. Calibrate again, or export an earlier checkpoint."
        )
