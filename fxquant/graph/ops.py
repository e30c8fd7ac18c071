"""The op table, which maps every spelling of an operation to its kind, and all else that depends on spellings.

Passes and backends speak of kinds, so ``torch.add(a, b)``, ``a.add(b)`` and ``a += b`` are the same to them. An
operation only rearranges values if this table gives it the kind ``RESHAPE``.
"""

import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn
from torch.nn.utils import parametrize

from fxquant.errors import ConfigError
from fxquant.graph.user_code import TORCH_FOLDER
from fxquant.kinds import LAYERS, Kind
from fxquant.nn.batch_norm import FrozenBatchNorm
from fxquant.nn.layer_kinds import LAYER_CLASSES, LAYER_KINDS
from fxquant.utils.modules import has_replaced_forward, user_class


@dataclass(frozen=True)
class Op:
    """One spelling: its kind, the names of its leading parameters, and which of those are the operands."""

    kind: Kind
    parameters: tuple[str, ...] = ("input",)
    operands: tuple[int, ...] = (0,)

    def positional[T](self, args: Sequence[T], kwargs: Mapping[str, T]) -> tuple[list[T], dict[str, T]]:
        """Return the arguments of the same call, with the leading parameters given by position."""
        ordered, named = list(args), dict(kwargs)
        for name in self.parameters[len(args) :]:
            if name not in named:
                break
            ordered.append(named.pop(name))
        return ordered, named


_TABLE: dict[object, Op] = {}


def register_op(
    spelling: Callable[..., object],
    kind: Kind | str,
    parameters: Sequence[str] = ("input",),
    operands: Sequence[int] = (0,),
) -> None:
    """Declare that a function or module class is an operation of ``kind``.

    ``parameters`` names its leading parameters, and ``operands`` gives the positions of the tensors that it
    computes on. A registered module is not traced into. A convolution or linear function takes (input, weight, bias).
    """
    if isinstance(spelling, type) and Kind(kind) in LAYERS and not issubclass(spelling, LAYER_CLASSES):
        raise ConfigError(
            f"{spelling.__name__} is no subclass of torch's layers, so fxquant cannot run it with another weight. "
            "Do not register it: the call of F.linear or F.conv2d in its forward is quantized as it is."
        )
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


# Graphs call these for "a += b" and its like. torch.fx would write operator.iadd as that statement, which also rebinds
# a size that other nodes still read.
def iadd(input: object, other: object) -> object:
    return operator.iadd(input, other)


def isub(input: object, other: object) -> object:
    return operator.isub(input, other)


def imul(input: object, other: object) -> object:
    return operator.imul(input, other)


def itruediv(input: object, other: object) -> object:
    return operator.itruediv(input, other)


def augmented(input: object, other: object, name: str) -> object:
    return getattr(operator, name)(input, other)


def unpack[T](values: Iterable[T], count: int) -> tuple[T, ...]:
    """Return the items of ``values``, as an assignment to ``count`` targets takes them."""
    items = tuple(values)
    if len(items) != count:
        raise ValueError(f"expected {count} values to unpack, got {len(items)}")
    return items


IN_PLACE_ARITHMETIC = {iadd: Kind.ADD, isub: Kind.SUB, imul: Kind.MUL, itruediv: Kind.DIV}
IN_PLACE_OPERATORS = frozenset({*IN_PLACE_ARITHMETIC, augmented, operator.setitem})
ITEM_ASSIGNMENTS = (operator.setitem, "__setitem__", Tensor.__setitem__)
CASTS = ("to", "type", "type_as", Tensor.to, Tensor.type_as)  # Only their first argument gives values.

for _layer_kind in LAYER_KINDS:
    for _cls in _layer_kind.classes:
        register_op(_cls, _layer_kind.op_kind)
_register(Kind.CONV, _dims("conv{}d"), "input weight bias", (0, 1))
_register(Kind.DECONV, _dims("conv_transpose{}d"), "input weight bias", (0, 1))
_register(Kind.LINEAR, "linear", "input weight bias", (0, 1))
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
for _function, _kind in IN_PLACE_ARITHMETIC.items():
    register_op(_function, _kind, ("input", "other"), (0, 1))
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
register_op(unpack, Kind.RESHAPE)
_register(Kind.DROPOUT, _dims("Dropout{}d", "dropout{}d") + " Dropout dropout")
_register(Kind.IDENTITY, "Identity")
_register(Kind.METADATA, "size dim numel")
# Matched by name, so that using fxquant does not import torchvision.
_BY_NAME = {"torchvision.ops.stochastic_depth.stochastic_depth": Op(Kind.DROP_PATH)}
_METADATA_ATTRIBUTES = frozenset({"shape", "ndim", "dtype", "device"})
CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict)
_RANDOM = ("rand", "bernoulli", "uniform", "multinomial", "gumbel", "poisson", "exponential", "geometric", "cauchy")


def qualified_name(spelling: object) -> str:
    return f"{getattr(spelling, '__module__', None)}.{getattr(spelling, '__name__', None)}"


def function_op(function: object, args: Sequence[object] = (), kwargs: Mapping[str, object] | None = None) -> Op | None:
    """Return the entry for a call of a function or unbound tensor method, or None if the table has none."""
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
    """Return the entry for a module, or None. A subclass has its base's entry if it leaves the computation alone."""
    cls = user_class(module)
    base = next((each for each in cls.__mro__ if each in _TABLE), None)
    if base is None or has_replaced_forward(module) or getattr(module, "return_indices", False):
        return None
    if any(getattr(cls, name, None) is not getattr(base, name, None) for name in ("forward", "_conv_forward")):
        return None
    if isinstance(module, nn.Upsample) and module.mode == "nearest":
        return Op(Kind.UPSAMPLE)
    if isinstance(module, nn.ReLU6) and (module.min_val, module.max_val) != (0, 6):
        return Op(Kind.ACTIVATION)
    return _TABLE[base]


def defined_by_torch(module: nn.Module) -> bool:
    """Return whether a module computes with torch's own code, even if its class is a subclass."""
    cls = user_class(module)
    code = getattr(cls.forward, "__code__", None)
    overridden = getattr(getattr(cls, "_conv_forward", None), "__code__", code)
    return all(each is None or each.co_filename.startswith(TORCH_FOLDER) for each in (code, overridden))


def is_primitive(module: nn.Module) -> bool:
    """Return whether a module is one operation, with no layers inside to prepare."""
    if module_op(module) or isinstance(module, torch.jit.ScriptModule | parametrize.ParametrizationList):
        return True
    inner = set(module._modules) - {"parametrizations", "weight_fake_quant"}
    return defined_by_torch(module) and not (inner or isinstance(module, CONTAINERS) or has_replaced_forward(module))


def is_random(name: str) -> bool:
    """Return whether the torch function of this name draws random numbers."""
    return name.rstrip("_").endswith("normal") or any(word in name for word in _RANDOM)


# The functions below describe a node. ``module`` is the module that it calls, if any.


def name_of(node: fx.Node, module: nn.Module | None = None) -> str:
    """Return the name of the function, method or module class that a node calls."""
    return str(getattr(node.target, "__name__", node.target)) if module is None else type(module).__name__


def writes_in_place(node: fx.Node, module: nn.Module | None) -> bool:
    """Return whether a node writes into its first argument."""
    if module is not None:
        return getattr(module, "inplace", False) is True
    if node.op not in ("call_function", "call_method"):
        return False
    if node.target in (operator.and_, operator.or_, operator.not_, operator.is_):
        return False
    name = name_of(node)
    by_name = (name.endswith("_") and not name.endswith("__")) or name == "__setitem__"
    return by_name or node.target in IN_PLACE_OPERATORS or bool(node.kwargs.get("inplace"))


def pooled_axes(node: fx.Node, module: nn.Module | None) -> int:
    """Return how many of the last axes a pool works on, or zero if that is not known."""
    name = name_of(node, module)
    if name == "mean":
        axes = node.args[1] if len(node.args) > 1 else node.kwargs.get("dim")
        return 2 if isinstance(axes, tuple | list) and set(axes) in ({2, 3}, {-1, -2}) else 0
    return next((dims for dims in (1, 2, 3) if f"{dims}d" in name), 0)


def pools_globally(node: fx.Node, module: nn.Module | None) -> bool:
    """Return whether an average pool leaves one value on each axis that it works on."""
    name = name_of(node, module).lower()
    if "adaptive" not in name:
        return name == "mean"
    size = (*node.args[1:], *node.kwargs.values())[0] if module is None else vars(module)["output_size"]
    return set(size if isinstance(size, tuple | list) else [size]) == {1}


def drops_pooled_axes(node: fx.Node, module: nn.Module | None) -> bool:
    """Return whether a node is a mean that does not keep its axes."""
    keeps = node.args[2] if len(node.args) > 2 else node.kwargs.get("keepdim")
    return name_of(node, module) == "mean" and not keeps


def flattens_to_rows(node: fx.Node, module: nn.Module | None) -> bool:
    """Return whether a reshape gives a matrix, as ``flatten(1)`` does."""
    name, options = name_of(node, module), node.args[1:]
    if isinstance(module, nn.Flatten):
        return (module.start_dim, module.end_dim) == (1, -1)
    if name == "flatten":
        return (*options, *node.kwargs.values()) in ((1,), (1, -1))
    sizes = options[0] if len(options) == 1 and isinstance(options[0], tuple | list) else options
    return name in ("view", "reshape") and len(sizes) == 2


def multiply_adds(kind: Kind, first: Tensor, second: Tensor, result: Tensor) -> int:
    """Return the multiply-adds of a product with these two operands."""
    if kind is Kind.ATTENTION:
        return (first.numel() + result.numel()) * second.shape[-2]
    if kind in (Kind.MATMUL, Kind.LINEAR):
        return result.numel() * first.shape[-1]
    return (first if kind is Kind.DECONV else result).numel() * second[0].numel()
