"""Decides whether and how one layer or matrix product is quantized, in a graph and in untraced code alike."""

import math
from collections.abc import Container, Sequence
from dataclasses import dataclass

from torch import nn

from fxquant.custom_quantizer.plan import QUANTIZER_SUFFIX, LocalPlan, OpPlan, TensorPlan
from fxquant.custom_quantizer.rules import Rules
from fxquant.graph.ops import module_op
from fxquant.kinds import LAYERS, Kind
from fxquant.nn.layer_kinds import LAYER_CLASSES, layer_kind
from fxquant.observer.masks import Masks

ATTENTION_EXCLUDED = "excluded by exclude_attention"
_WEIGHT_AXES = {Kind.CONV: 0, Kind.DECONV: 1, Kind.LINEAR: 0}  # Where torch's functions have the output channels.
_FEW_CHANNELS, _LARGEST_FILTER = 16, 32
FASTER_IN_FLOAT = "it is faster in FP16"
# The quantizers around a call in untraced code.
INPUT_NAMES, OUTPUT_NAME = [f"input{index}{QUANTIZER_SUFFIX}" for index in range(3)], f"output{QUANTIZER_SUFFIX}"


@dataclass(frozen=True)
class Product:
    """All that the decisions depend on, for one layer or one call of a functional product."""

    name: str
    kind: Kind
    owner: str  # The module whose rules apply: the one that holds the weight, or else the one that makes the call.
    weight_shape: tuple[int, ...] = ()  # Output channels come first. It is empty if there is no weight.
    weight_axis: int | None = None  # Where the weight itself has its output channels.
    input_channels: tuple[int | None, int] = (None, 1)
    is_functional: bool = True
    is_edge: bool = False  # Whether it is among the model's first or last layers.
    node: str | None = None
    caller: str | None = None  # The module whose code makes the call. Excluding that excludes the call too.

    @classmethod
    def of_layer(cls, layer: nn.Module, path: str, edges: Container[str] = (), node: str | None = None) -> "Product":
        """Describe the layer at ``path``, as ``node`` calls it if one is given."""
        kind = layer_kind(layer)
        shape = channels_first(kind.weight_shape, kind.weight_axis)
        return cls(path, kind.op_kind, path, shape, kind.weight_axis, input_channels(layer), False, path in edges, node)

    def activations[T](self, operands: Sequence[T]) -> Sequence[T]:
        """Return the operands other than the weight."""
        return operands[:1] if self.weight_shape else operands


def is_layer(module: nn.Module) -> bool:
    """Return whether the op table knows ``module`` as a layer that can be quantized."""
    return (op := module_op(module)) is not None and op.kind in LAYERS


def operand_axis(kind: Kind, rank: int) -> int | None:
    """Return the output-channel axis of a constant second operand of ``rank``, or None if it is no weight."""
    if kind is Kind.MATMUL:
        return 1 if rank == 2 else None
    return _WEIGHT_AXES.get(kind) if rank >= 2 else None


def channels_first(shape: Sequence[int], axis: int) -> tuple[int, ...]:
    return shape[axis], *shape[:axis], *shape[axis + 1 :]


def input_channels(layer: nn.Module | None) -> tuple[int | None, int]:
    """Return the channel axis of a layer's input, counted from the end, and its length."""
    if not isinstance(layer, LAYER_CLASSES):
        return None, 1
    return layer_kind(layer).channel_axis, layer_kind(layer).input_channels


def float_reason(rules: Rules, product: Product) -> str | None:
    """Return why a product stays in float, or None if it is quantized."""
    name, kind, shape = product.name, product.kind, product.weight_shape
    settings = rules.settings(name, product.is_edge, owner=product.owner)
    block_size = settings.weight.scheme.block_size
    if not shape and settings.weight_only:
        return "it has no weight"
    if not shape and settings.activation.scheme.block_size:
        return f"{settings.activation.scheme} is only for products with a weight"
    if block_size and len(shape) > 2 and rules.backend.block_weight:
        return "only a matrix has blocks"
    if block_size and shape and (len(shape) != 2 or (shape[1] % block_size and not rules.backend.block_weight)):
        return f"only a matrix whose inputs are a multiple of {block_size} has blocks"
    if kind not in rules.backend.inputs:
        return f"{rules.backend.name} has no integer {kind.value}"
    if not shape and kind not in LAYERS and rules.config.quantizer.get("exclude_attention"):
        return ATTENTION_EXCLUDED
    function = kind.value if product.is_functional else ""
    owners = (each for each in (product.caller, product.owner) if each is not None)
    reasons = (rules.exclusion(name, function, product.node or "", owner=x) for x in owners)
    return next(filter(None, reasons), None) or _narrow_conv_reason(rules, product)


def _narrow_conv_reason(rules: Rules, product: Product) -> str | None:
    """Return why a convolution gains nothing from its format. The limits are those of NVIDIA's Model Optimizer."""
    settings, shape = rules.settings(product.name, owner=product.owner), product.weight_shape
    numbers = {settings.weight.scheme.number, settings.activation.scheme.number}
    applies = product.kind is Kind.CONV and len(shape) > 2 and numbers.issubset(rules.backend.dense_convs_only)
    if not applies or settings.weight_only or rules.insists_on(product.name, product.node or "", owner=product.owner):
        return None
    if min(shape[:2]) <= _FEW_CHANNELS:
        return f"with {_FEW_CHANNELS} or fewer output channels, or input channels in a group, {FASTER_IN_FLOAT}"
    if math.prod(shape[2:]) > _LARGEST_FILTER:
        return f"with a filter of more than {_LARGEST_FILTER} elements, {FASTER_IN_FLOAT}"
    return None


def plan_product(rules: Rules, product: Product, reason: str | None) -> OpPlan:
    """Return the plan of a product, which stays in float if there is a ``reason``."""
    if reason:
        return OpPlan(product.name, product.kind, product.node, reason=reason)
    settings, shape = rules.settings(product.name, product.is_edge, owner=product.owner), product.weight_shape
    activation = settings.dynamic if settings.dynamic and len(shape) == 2 else settings.activation
    return OpPlan(
        product.name,
        product.kind,
        product.node,
        weight=settings.weight if shape else None,
        activation=None if settings.weight_only else activation,
        axis=product.weight_axis,
        channels=_count_scales(shape, settings.weight.scheme.block_size) if shape else 1,
        weight_owner=product.owner if shape else None,
        quantizes_result=not settings.weight_only and product.kind in rules.backend.outputs,
    )


def plan_call(rules: Rules, product: Product, op: OpPlan) -> LocalPlan:
    """Return ``op`` with the tensors around one call of it in untraced code.

    No graph shows where such a tensor comes from or goes, so each has a quantizer of its own and may hold a mask.
    """
    if op.activation is None:
        return LocalPlan((op,))
    settings = op.activation
    axis, channels = product.input_channels if settings.scheme.per_channel else (None, 1)
    rescaling = "weights" if product.weight_shape and axis is None else None
    tensors = [
        TensorPlan(name, settings, axis=axis, channels=channels, rescaling=rescaling, masks=Masks.UNLIKELY)
        for name in product.activations(INPUT_NAMES[: 3 if product.kind is Kind.ATTENTION else 2])
    ]
    if op.quantizes_result:
        tensors.append(TensorPlan(OUTPUT_NAME, settings, rescaling="output", masks=Masks.UNLIKELY))
    return LocalPlan((op,), tuple(tensors), ("output",) if rules.backend.table and not op.quantizes_result else ())


def _count_scales(shape: tuple[int, ...], block_size: int) -> int:
    """Return how many channels or blocks a weight has. The last block of a row may be short."""
    return shape[0] * math.ceil(shape[1] / block_size) if block_size else shape[0]
