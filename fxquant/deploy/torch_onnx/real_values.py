"""Computes on the real values of a model's parameters while an exporter traces it.

``torch.export`` puts fake tensors, which have only a shape, in the place of parameters and buffers. torch has no public
way back to the real ones, so this file reads the fake mode's own record. If that fails, the export is refused.

All of torch's tracing is local to a thread, so what runs in another thread leaves no nodes.
"""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch._guards import active_fake_mode
from torch.overrides import TorchFunctionMode

from fxquant.errors import ExportError
from fxquant.graph.ops import CASTS, ITEM_ASSIGNMENTS
from fxquant.utils.trees import leaves_in, map_tensors, tensors_in


def has_fake_tensors() -> bool:
    """Return whether ``torch.export`` traces this thread."""
    return active_fake_mode() is not None


def _parameters_by_fake() -> dict[int, tuple[Tensor, Tensor]]:
    """Return by id each fake tensor that was made for a real one, together with that."""
    mode: Any = active_fake_mode()
    try:
        converter = mode.fake_tensor_converter.meta_converter
        pairs = [(converter.tensor_memo.get(key), real) for real, key in converter.describer.lookup_tensor.items()]
    except AttributeError:
        return {}
    return {id(fake): (fake, real) for fake, real in pairs if fake is not None and not _is_fake(real)}


def _is_fake(x: Tensor) -> bool:
    return torch._subclasses.fake_tensor.is_fake(x)


class RealValues(TorchFunctionMode):
    """Knows the values of parameters and buffers. As a mode, it also computes all that follows from them alone."""

    def __init__(self) -> None:
        super().__init__()
        self._is_needed = has_fake_tensors()
        self._original = _parameters_by_fake() if self._is_needed else {}
        self._computed: dict[int, tuple[Tensor, Tensor | None]] = {}  # None once the input has been written into it.
        self._thread = ThreadPoolExecutor(1)

    def __exit__(self, *details: Any) -> None:
        self._thread.shutdown()
        super().__exit__(*details)

    def of(self, value: object, name: str) -> Any:
        """Return the real tensor behind an operand of the module called ``name``, or any other value as it is."""
        if not isinstance(value, Tensor):
            return value
        if (real := self._real(value)) is None:
            raise ExportError(
                f"Under torch.export, the values of a weight or range of {name!r} are not known. "
                "Pass dynamo=False to torch.onnx.export, or use fxquant.convert_deploy."
            )
        return real

    def apart[Result](self, modules: Iterable[nn.Module], function: Callable[..., Result], *args: object) -> Result:
        """Return ``function(*args)``, which is not traced, and for which ``modules`` hold their real tensors."""
        with ExitStack() as stack:
            held: Any
            for module in {part for each in modules for part in each.modules()} if self._is_needed else ():
                for held in (module._parameters, module._buffers):
                    stack.callback(held.update, dict(held))
                    held.update({key: self.of(x, key) for key, x in held.items()})
            return self._thread.submit(torch.inference_mode()(function), *args).result()

    def _real(self, x: Tensor) -> Tensor | None:
        if not (self._is_needed and _is_fake(x)):
            return x
        return (self._computed.get(id(x)) or self._original.get(id(x), (x, None)))[1]

    def _own_copy(self, x: Tensor) -> Tensor | None:
        """Return the real tensor for ``x`` in a form that may be written."""
        if id(x) not in self._computed and (real := self._real(x)) is not None:
            self._computed[id(x)] = x, self._thread.submit(lambda: real.detach().clone()).result()
        return self._real(x)

    def __torch_function__(
        self, func: Callable[..., object], types: object, args: Sequence[Any] = (), kwargs: Any = None
    ) -> object:
        result = func(*args, **(kwargs := kwargs or {}))
        if self._is_needed and (func in ITEM_ASSIGNMENTS or next(tensors_in(result, ""), None)):
            self._follow(func, args, kwargs, result)
        return result

    def _follow(
        self, func: Callable[..., object], args: Sequence[Any], kwargs: Mapping[str, object], result: object
    ) -> None:
        """Repeat a call on real values if all its operands have some."""
        if func in CASTS and isinstance(result, Tensor):  # The other operand gives only a type.
            func, args, kwargs = Tensor.to, (args[0], result.device, result.dtype), {}
        leaves = [leaf for _, leaf in leaves_in((args, kwargs), "")]
        bounds = (bound for x in leaves if isinstance(x, slice) for bound in (x.start, x.stop, x.step))
        is_known = all(self._real(x) is not None for x in leaves if isinstance(x, Tensor))
        # To compute with a dynamic size would fix it at the example's.
        is_known &= not any(isinstance(x, torch.SymInt | torch.SymFloat | torch.SymBool) for x in leaves)
        if is_known and all(isinstance(each, int | None) for each in bounds):
            with suppress(Exception):  # The result then has no value, which matters only if it is a weight.
                real_args, real_kwargs = map_tensors(self._own_copy, (args, kwargs))
                real = self._thread.submit(functools.partial(func, *real_args, **real_kwargs)).result()
                pairs = zip(tensors_in(result, ""), tensors_in(real, ""), strict=True)
                self._computed |= {id(fake): (fake, value) for (_, fake), (_, value) in pairs}
                return
        if args and isinstance(args[0], Tensor) and (result is args[0] or func in ITEM_ASSIGNMENTS):
            for written in (args[0], args[0]._base):
                if written is not None and self._real(written) is not None:
                    self._computed[id(written)] = written, None
