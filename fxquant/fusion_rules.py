"""A runtime's fusion rules as data, and the one algorithm that matches them in a graph.

A runtime computes a layer and the simple steps after it in one *kernel*:

    layer -> bias or BN -> residual sum -> activation -> * constant -> + constant

Each step is optional, and joins only if nothing else reads the tensor before it. The tensors inside a kernel never
reach memory, so they are not rounded. The planner, the writer of calibration tables and their replay all read these
rules, each through its own ``GraphView``.
"""

from collections.abc import Callable, Container, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

from fxquant.kinds import RECTIFIERS, Kind


class GraphView[T: Hashable](Protocol):
    """A graph of tensors, such as fx nodes or ONNX values. An operation is named by the tensor that it writes."""

    def kind(self, tensor: T, /) -> Kind | None:
        """Return the kind of the operation that writes ``tensor``, if it has one."""

    def operands(self, tensor: T, /) -> Sequence[T]:
        """Return the tensors on which that operation computes, constants included."""

    def readers(self, tensor: T, /) -> Sequence[T]:
        """Return the operations that read the values of ``tensor``, and not merely its shape.

        An output of the graph must be written to memory. For one, return nothing, or add a reader that has no kind.
        """

    def is_constant(self, tensor: T, /) -> bool:
        """Return whether ``tensor`` is known before the graph runs."""


@dataclass(frozen=True)
class FusionRules:
    """The kinds of operation that a runtime computes inside a layer's kernel, or directly on integer codes."""

    before_sum: frozenset[Kind]  # These may stand between a layer and its residual sum, with constant other operands.
    activations: frozenset[Kind]  # One of these may follow the sum.
    shares_scale: frozenset[Kind]  # These move codes without changing them.
    other_integer: frozenset[Kind]  # These have integer kernels of their own.

    @property
    def fusable(self) -> frozenset[Kind]:
        """The kinds that can run inside a layer's kernel."""
        return self.before_sum | self.activations | {Kind.ADD}

    @property
    def integer(self) -> frozenset[Kind]:
        """The kinds, other than layers, whose results may be integers if their operands are."""
        return self.fusable | self.commuting | self.other_integer

    @property
    def commuting(self) -> frozenset[Kind]:
        """The kinds for which rounding the operands gives the same as rounding the result."""
        return self.shares_scale | RECTIFIERS | {Kind.IDENTITY}

    @property
    def keeps_range(self) -> frozenset[Kind]:
        """The kinds whose result is no larger than their first operand, and so fits its grid."""
        return self.commuting - {Kind.CONCAT} | {Kind.SELECT, Kind.RESIZE}


REARRANGING = frozenset({Kind.MAX_POOL, Kind.RESHAPE, Kind.UPSAMPLE, Kind.DROPOUT, Kind.DROP_PATH})

# TensorRT with a float graph and a calibration table.
TENSORRT_TABLE = FusionRules(
    before_sum=frozenset({Kind.ADD, Kind.BATCH_NORM}),
    activations=RECTIFIERS | {Kind.ACTIVATION},
    shares_scale=REARRANGING | {Kind.CONCAT},
    other_integer=frozenset({Kind.MUL, Kind.AVG_POOL, Kind.RESIZE}),
)
# TensorRT with a Q/DQ graph, where an activation may also come before the sum. The export removes dropout.
TENSORRT_QDQ = replace(
    TENSORRT_TABLE, before_sum=TENSORRT_TABLE.activations | {Kind.BATCH_NORM, Kind.DROPOUT, Kind.DROP_PATH}
)


@dataclass(frozen=True)
class FusedLayer[T: Hashable]:
    """The tensors of one kernel. ``skip`` is the other operand of its residual sum, if it has one."""

    inner: tuple[T, ...]
    output: T
    skip: T | None


class FusionMatcher[T: Hashable]:
    """Finds in ``graph`` the kernels that begin at the results of ``layers``."""

    def __init__(self, graph: GraphView[T], rules: FusionRules, layers: Iterable[T]) -> None:
        self.graph, self.rules = graph, rules
        self._chains = {layer: self._chain_before_sum(layer) for layer in layers}
        self._branches = {tensor for chain in self._chains.values() for tensor in chain}

    def is_branch(self, tensor: T) -> bool:
        """Return whether ``tensor`` is the result of a layer, or of a step between a layer and its residual sum."""
        return tensor in self._branches

    def skip_of(self, total: T) -> T | None:
        """Return the operand that a sum reads from memory, or None if it fuses with the layer of neither operand.

        Of two layers that meet in a sum only one can take it. TensorRT does not document which; here it is the first.
        """
        operands = self.graph.operands(total)
        if self.graph.kind(total) is not Kind.ADD or len(set(operands)) != 2:
            return None
        for branch, skip in (operands, operands[::-1]):
            if self.is_branch(branch) and self._only_reader(branch, {Kind.ADD}) == total:
                return skip
        return None

    def kernel(self, layer: T, takes_sum: Callable[[T, T, T], bool], is_gate: Callable[[T], bool]) -> FusedLayer[T]:
        """Return the kernel of one of the layers.

        ``takes_sum(branch, skip, total)`` may decline a sum for what kinds do not show, such as broadcasting.
        ``is_gate`` recognizes the sigmoid of an activation that is spelled ``x * gate(x)``, as SiLU is in ONNX.
        """
        chain, fused_skip = list(self._chains[layer]), None
        total = self._only_reader(chain[-1], {Kind.ADD})
        skip = None if total is None else self.skip_of(total)
        if total is not None and skip is not None and skip != chain[-1] and takes_sum(chain[-1], skip, total):
            chain.append(total)
            fused_skip = skip
        chain += self._activation(chain[-1], is_gate)
        for kind in (Kind.MUL, Kind.ADD):
            step = self._only_reader(chain[-1], {kind})
            if step is not None and self.graph.is_constant(self.graph.operands(step)[-1]):
                chain.append(step)
        return FusedLayer(tuple(chain[:-1]), chain[-1], fused_skip)

    def _only_reader(self, tensor: T, kinds: Container[Kind]) -> T | None:
        readers = self.graph.readers(tensor)
        return readers[0] if len(readers) == 1 and self.graph.kind(readers[0]) in kinds else None

    def _chain_before_sum(self, layer: T) -> list[T]:
        chain = [layer]
        while (step := self._only_reader(chain[-1], self.rules.before_sum)) is not None:
            operands = self.graph.operands(step)
            if chain[-1] not in operands or not all(x == chain[-1] or self.graph.is_constant(x) for x in operands):
                break
            chain.append(step)
        return chain

    def _activation(self, tensor: T, is_gate: Callable[[T], bool]) -> list[T]:
        if (activation := self._only_reader(tensor, self.rules.activations)) is not None:
            return [activation]
        readers = self.graph.readers(tensor)
        for gate in filter(is_gate, readers if len(readers) == 2 else ()):
            if (product := self._only_reader(gate, {Kind.MUL})) is not None and product in readers:
                return [gate, product]
        return []


def same_grid_operands[T: Hashable](graph: GraphView[T], rules: FusionRules, tensor: T) -> list[T]:
    """Return the operands that can be given the grid of ``tensor`` without changing what the runtime computes."""
    kind, operands = graph.kind(tensor), graph.operands(tensor)
    variables = [each for each in operands if not graph.is_constant(each)]
    # The bias of a matrix product is an operation of its own, and the tensor before it stays inside the kernel.
    is_bias = kind is Kind.ADD and len(variables) == 1 and graph.kind(variables[0]) is Kind.MATMUL
    if is_bias or (kind is Kind.CONCAT and kind in rules.commuting):
        return variables
    return [each for each in operands[:1] if each in variables] if kind in rules.commuting else []
