"""Lets ``torch.export`` follow the writes through ``Tensor.data`` with which models often update their buffers."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

_DATA: Any = Tensor.data


class DataAttribute(TorchFunctionMode):
    """Reads ``x.data`` as a view of ``x``. After ``x.data = y``, operators that are given ``x`` get ``y``."""

    def __init__(self) -> None:
        super().__init__()
        self._assigned: dict[int, tuple[Tensor, Tensor]] = {}  # By id, with the tensor that keeps the id in use.

    def current(self, x: Tensor) -> Tensor:
        return self._assigned.get(id(x), (x, x))[1]

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func == _DATA.__set__:
            self._assigned[id(args[0])] = args[0], self.current(args[1]).detach()
            return None
        if self._assigned:
            args, kwargs = tree_map_only(Tensor, self.current, (args, kwargs))
        return args[0].detach() if func == _DATA.__get__ else func(*args, **(kwargs or {}))
