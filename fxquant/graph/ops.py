"""The op table: every spelling of an operation, mapped to its kind. Passes and backends speak of kinds."""

import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fxquant.kinds import Kind
from fxquant.nn.batch_norm import FrozenBatchNorm


@dataclass(frozen=True)
class Op:
    """One spelling: its kind, the names of its leading parameters, and which of those are the operands."""

    kind: Kind
    parameters: tuple[str, ...] = ("input",)
    operands: tuple[int, ...] = (0,)

    def positional(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        """The same call, with the leading parameters given by position."""
        ordered, named = list(args), dict(kwargs)
        for name in self.parameters[len(args) :]:
            if name not in named:
                break
            ordered.append(named.pop(name))
        return ordered, named


_TABLE: dict[Any, Op] = {}


def register_op(
    spelling: Any, kind: Kind | str, parameters: Sequence[str] = ("input",), operands: Sequence[int] = (0,)
) -> None:
    """Declare that a function or module class is an operation of ``kind``.

    ``parameters`` names its leading parameters, and ``operands`` gives the positions of the tensors that it
    computes on. A registered module is not traced into. A convolution or linear function takes (input, weight, bias).
    """
    _TABLE[spelling] = Op(Kind(kind), tuple(parameters), tuple(operands))


def _register(kind: Kind, names: str, parameters: str = "input", operands: Sequence[int] = (0,)) -> None:
    """Register each name wherever torch has it: as a module class, function, method, operator or in-place form."""
    for name in names.split():
        for space in (nn, F, torch, Tensor, operator):
            for spelling in (getattr(space, name, None), getattr(space, name + "_", None)):
                if isinstance(spelling, type):
                    register_op(spelling, kind)
                elif callable(spelling):
                    register_op(spelling, kind, parameters.split(), operands)


def _dims(*patterns: str) -> str:
    return " ".join(pattern.format(dims) for pattern in patterns for dims in (1, 2, 3))


_register(Kind.CONV, _dims("Conv{}d", "conv{}d"), "input weight bias", (0, 1))
_register(Kind.DECONV, _dims("ConvTranspose{}d", "conv_transpose{}d"), "input weight bias", (0, 1))
_register(Kind.LINEAR, "Linear linear", "input weight bias", (0, 1))
_register(Kind.MATMUL, "matmul __matmul__", "input other", (0, 1))
_register(Kind.MATMUL, "mm bmm", "input mat2", (0, 1))
_register(Kind.MATMUL, "addmm", "input mat1 mat2", (1, 2))
_register(Kind.MATMUL, "baddbmm", "input batch1 batch2", (1, 2))
_register(Kind.MATMUL, "einsum", "equation", (1, 2))
register_op(torch.linalg.matmul, Kind.MATMUL, ("input", "other"), (0, 1))
_register(Kind.ATTENTION, "scaled_dot_product_attention", "query key value", (0, 1, 2))
_register(Kind.ADD, "add", "input other", (0, 1))
_register(Kind.SUB, "sub subtract", "input other", (0, 1))
_register(Kind.MUL, "mul multiply", "input other", (0, 1))
_register(Kind.DIV, "div divide truediv true_divide", "input other", (0, 1))
for _name in ("cat", "concat", "concatenate"):
    register_op(getattr(torch, _name), Kind.CONCAT, ("tensors",))
_register(Kind.RELU, "ReLU relu")
_register(Kind.RELU6, "ReLU6 relu6")
_register(Kind.ACTIVATION, "SiLU GELU Sigmoid Tanh Hardswish Hardsigmoid Hardtanh LeakyReLU PReLU ELU Mish Softplus")
_register(Kind.ACTIVATION, "silu gelu sigmoid tanh hardswish hardsigmoid hardtanh leaky_relu prelu elu mish softplus")
_register(Kind.SOFTMAX, "Softmax LogSoftmax softmax log_softmax")
_register(Kind.BATCH_NORM, _dims("BatchNorm{}d") + " SyncBatchNorm batch_norm")
register_op(FrozenBatchNorm, Kind.BATCH_NORM)
_register(Kind.NORM, _dims("InstanceNorm{}d") + " LayerNorm GroupNorm RMSNorm")
_register(Kind.NORM, "instance_norm layer_norm group_norm rms_norm")
_register(Kind.MAX_POOL, _dims("MaxPool{}d", "max_pool{}d", "AdaptiveMaxPool{}d", "adaptive_max_pool{}d"))
_register(Kind.AVG_POOL, _dims("AvgPool{}d", "avg_pool{}d", "AdaptiveAvgPool{}d", "adaptive_avg_pool{}d") + " mean")
_register(Kind.RESIZE, "Upsample interpolate", "input size scale_factor mode")
_register(Kind.RESHAPE, "Flatten Unflatten PixelShuffle flatten unflatten pixel_shuffle view reshape")
_register(Kind.RESHAPE, "permute transpose squeeze unsqueeze contiguous getitem")
_register(Kind.DROPOUT, _dims("Dropout{}d", "dropout{}d") + " Dropout dropout")
_register(Kind.IDENTITY, "Identity")
_register(Kind.METADATA, "size dim numel")
# Matched by name, so that using fxquant does not import torchvision.
_BY_NAME = {"torchvision.ops.stochastic_depth.stochastic_depth": Op(Kind.DROP_PATH)}
_METADATA_ATTRIBUTES = frozenset({"shape", "ndim", "dtype", "device"})


def qualified_name(spelling: Any) -> str:
    return f"{getattr(spelling, '__module__', None)}.{getattr(spelling, '__name__', None)}"


def function_op(function: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None) -> Op | None:
    """What a call of a function or unbound tensor method is, or None if the table does not know."""
    kwargs = kwargs or {}
    op = _TABLE.get(function) or _BY_NAME.get(qualified_name(function))
    if op is None:
        return Op(Kind.METADATA) if function is getattr and args and args[1] in _METADATA_ATTRIBUTES else None
    if "out" in kwargs or kwargs.get("return_indices") or kwargs.get("rounding_mode"):
        return None
    if function is torch.einsum and args and len(args) != 3:
        return None
    if op.kind is Kind.RESIZE and (args[3] if len(args) > 3 else kwargs.get("mode", "nearest")) == "nearest":
        return Op(Kind.UPSAMPLE)
    return op


def module_op(module: nn.Module) -> Op | None:
    """What a module is. A subclass counts only if it leaves the computation alone."""
    cls = getattr(type(module), "float_class", type(module))
    base = next((each for each in cls.__mro__ if each in _TABLE), None)
    is_replaced = "forward" in vars(module) or "_own_forward" in vars(module)
    if base is None or is_replaced or getattr(module, "return_indices", False):
        return None
    if any(getattr(cls, name, None) is not getattr(base, name, None) for name in ("forward", "_conv_forward")):
        return None
    if isinstance(module, nn.Upsample) and module.mode == "nearest":
        return Op(Kind.UPSAMPLE)
    if isinstance(module, nn.ReLU6) and (module.min_val, module.max_val) != (0, 6):
        return Op(Kind.ACTIVATION)
    return _TABLE[base]
