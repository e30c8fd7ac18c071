"""A model as a function from tensors to tensors, with no memory: the form that a graph has."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fxquant.custom_quantizer.call_sites import Sites
from fxquant.deploy.export.example import ExampleCall
from fxquant.errors import ExportError, FxquantError
from fxquant.nn.ranges import quantizers
from fxquant.nn.switches import Switch
from fxquant.utils.modules import copy_model
from fxquant.utils.random_state import random_state_kept
from fxquant.utils.trees import map_tensors, named_outputs, named_tensors

_DATA: Any = Tensor.data


class Flat(nn.Module):
    """Takes the inputs of ``call``. Gives what the model returns, and then the inputs that it has written."""

    def __init__(self, model: nn.Module, call: ExampleCall, mode: TorchFunctionMode | None = None) -> None:
        super().__init__()
        self.model, self.call, self.mode, self.training = model, call, mode, False

    def invoke(self, tensors: Sequence[Tensor]) -> tuple[object, list[Tensor]]:
        """Return the model's own result, and the values of the written inputs after the call."""
        call = self.call
        (args, kwargs), state = call.filled([x.clone() if i in call.written else x for i, x in enumerate(tensors)])
        paths = list(named_tensors((args, kwargs, state), objects=True)) if call.written else []
        earlier = {path: _exchange(self.model, path, value) for path, value in state.items()}
        try:
            with self.mode or nullcontext():
                result = (getattr(self.model, call.method) if call.method else self.model)(*args, **kwargs)
        finally:
            state = {path: _exchange(self.model, path, value) for path, value in earlier.items()}
        after = named_tensors((args, kwargs, state), objects=True) if call.written else {}
        return result, [after[paths[index]] for index in call.written]

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        data = _DataAttribute()
        with data if self.call.written and torch.compiler.is_exporting() else nullcontext():
            result, written = self.invoke(tensors)
        return tuple(map(data.current, [*named_outputs(result, objects=True).values(), *written]))

    def run(self, inputs: Mapping[str, Tensor]) -> list[Tensor]:
        """Return the outputs for real tensors, which are left as they are."""
        return list(attempt(lambda: self(*(x.clone() for x in inputs.values())), inputs))


class ModelFails(ExportError):
    """The model's own code does not take the inputs."""


def attempt[Result](function: Callable[[], Result], inputs: Mapping[str, Tensor]) -> Result:
    """Return the result of one run of a model on ``inputs``, in torch's plain modes."""
    try:
        with plain_modes():
            return function()
    except FxquantError:
        raise
    except Exception as error:
        raise ModelFails(
            f"The model fails on example inputs of shapes {[list(x.shape) for x in inputs.values()]}: {error}\n"
            "Check input_shape_dict, or pass real inputs as dummy_input."
        ) from error


@contextmanager
def plain_modes() -> Iterator[None]:
    """Run without gradients, inference mode and autocast, and leave the random state as it was."""
    with torch.inference_mode(False), torch.no_grad(), torch.autocast("cpu", enabled=False), random_state_kept():
        yield


def _exchange(model: nn.Module, path: str, value: object) -> object:
    """Make ``value`` the buffer, parameter or attribute at ``path``, and return the one that was there."""
    parent, _, name = path.rpartition(".")
    module = model.get_submodule(parent)
    slots: dict[str, Any] = next((each for each in (module._buffers, module._parameters) if name in each), vars(module))
    earlier, slots[name] = slots.get(name), value
    return earlier


def require_quantizing(model: nn.Module) -> None:
    found = quantizers(model).values()
    if found and not any(each.quantizing for each in found):
        raise ExportError(
            "Fake quantization is off, so the export would not be what was simulated. "
            "Call fxquant.calibrate(model, batches), or enable_quantization(model) after calibrating by hand."
        )


def export_copy[M: nn.Module](model: M, share_parameters: bool = True) -> M:
    """Return a copy in eval mode, in float32 on the CPU, that makes no new quantizers."""
    require_quantizing(model)
    is_ready = all(each.is_cpu and each.dtype == torch.float32 for each in model.parameters())
    with torch.inference_mode(False):
        copy = copy_model(model, share_parameters=is_ready and share_parameters).to("cpu", torch.float32).eval()
    for module in copy.modules():
        if isinstance(module, Sites):
            module.closed = True
    for quantizer in quantizers(copy).values():
        quantizer.observing = False
    return copy


def unquantized_copy[M: nn.Module](model: M, share_parameters: bool = True) -> M:
    """Return an ``export_copy`` with quantization off."""
    Switch().apply(copy := export_copy(model, share_parameters))
    return copy


class _DataAttribute(TorchFunctionMode):
    """Lets ``torch.export`` follow the writes through ``Tensor.data`` with which models often update their buffers.

    It reads ``x.data`` as a view of ``x``. After ``x.data = y``, operators that are given ``x`` get ``y``.
    """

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
