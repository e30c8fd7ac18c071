"""Lets ``torch.export`` follow the writes through ``Tensor.data`` with which models often update their buffers."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from fxquant.utils.trees import map_tensors

_DATA: Any = Tensor.data


class DataAttribute(TorchFunctionMode):
    """Reads ``x.data`` as a view of ``x``. After ``x.data = y``, operators that are given ``x`` get ``y``."""

    def __init__(self) -> None:
        super().__init__()
        self._assigned: dict[int, tuple[Tensor, Tensor]] = {}  # By id, with the tensor that keeps the id in use.

    def current(self, x: Tensor) -> Tensor:
        return self._assigned.get(id(x), (x, x))[1]

    def __torch_function__(
        self, func: Callable[..., object], types: object, args: Any = (), kwargs: Mapping[str, object] | None = None
    ) -> object:
        if func == _DATA.__set__:
            self._assigned[id(args[0])] = args[0], self.current(args[1]).detach()
            return None
        if self._assigned:
            args, kwargs = map_tensors(self.current, (args, kwargs))
        return args[0].detach() if func == _DATA.__get__ else func(*args, **(kwargs or {}))
