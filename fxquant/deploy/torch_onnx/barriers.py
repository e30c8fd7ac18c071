"""Puts into a traced graph the barriers of ``deploy/passes/barriers.py``, which says why ONNX Runtime needs them."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from fxquant.deploy.torch_onnx.nodes import onnx_node
from fxquant.graph.ops import function_op
from fxquant.kinds import ALIASING, PRODUCTS, Kind


class Barriers(TorchFunctionMode):
    """Tracks which tensors come from a DQ. If barriers are ``wanted``, it hides those from layers in float."""

    def __init__(self, wanted: bool) -> None:
        super().__init__()
        self.wanted = wanted
        self._grids: dict[int, tuple[Tensor, str]] = {}  # By id, each such tensor and the name of its marker.

    def note(self, x: Tensor, marker: str) -> Tensor:
        """Record that ``x`` comes from the DQ of a marker, and return it."""
        if self.wanted:
            self._grids[id(x)] = x, marker
        return x

    def hidden(self, x: Tensor, unless: str | None = None) -> Tensor:
        """Return ``x`` behind a barrier if it comes from a DQ, of another marker than ``unless``."""
        return x if self._grids.get(id(x), (x, unless))[1] == unless else onnx_node("Sum", x)

    def __torch_function__(
        self, func: Callable[..., object], types: object, args: Sequence[Any] = (), kwargs: Any = None
    ) -> object:
        kwargs = kwargs or {}
        op = function_op(func, args, kwargs) if args and id(args[0]) in self._grids else None
        if op and op.kind in PRODUCTS - {Kind.ATTENTION}:
            others = [each for each in (*args[1:], *kwargs.values()) if isinstance(each, Tensor)]
            if not all(id(each) in self._grids for each in others):
                args = (self.hidden(args[0]), *args[1:])
        result = func(*args, **kwargs)
        if op and op.kind in ALIASING | {Kind.MAX_POOL} and isinstance(result, Tensor):
            self.note(result, self._grids[id(args[0])][1])
        return result
