"""``create_runner`` for models as well as files."""

import inspect
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fxquant import runtime as runtimes
from fxquant.errors import ConfigError, unknown
from fxquant.runtime import Layer, Runner
from fxquant.utils.batches import to_device
from fxquant.utils.modules import device_of, evaluating, unwrap
from fxquant.utils.trees import named_outputs


class TorchRunner:
    """A module in eval mode behind the runners' interface. Inputs go by the names of its forward's parameters."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        parameters = inspect.signature(unwrap(model).forward).parameters.values()
        self._known = [each.name for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
        self.input_names = [each.name for each in parameters if each.name in self._known and each.default is each.empty]
        self._takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters)
        self.output_names: list[str] = []  # Known once it has run.

    def run(self, inputs: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        for name in () if self._takes_any else inputs.keys() - set(self._known):
            raise unknown("input", name, self._known)
        if missing := [name for name in self.input_names if name not in inputs]:
            raise ConfigError(f"The inputs {missing} are missing. Give an array for each of {self.input_names}.")
        tensors = to_device({name: torch.tensor(array) for name, array in inputs.items()}, device_of(self.model))
        with evaluating(self.model):
            outputs: dict[str, Tensor] = named_outputs(self.model(**tensors), objects=True)
        self.output_names = list(outputs)
        return {name: tensor.cpu().numpy() for name, tensor in outputs.items()}

    def layers(self) -> tuple[Layer, ...]:
        """Return no layers, since a simulation has no integer kernels."""
        return ()


def create_runner(model: Any, runtime: str | None = None, **options: Any) -> Runner | TorchRunner:
    """Return a runner of a file on "onnxruntime" (the default), "openvino", "tvm" or "tensorrt".

    A module runs on "torch".
    """
    if isinstance(model, nn.Module) != (str(runtime or "").lower() == "torch") and runtime is not None:
        raise ConfigError('The runtime "torch" takes a module, and the others the file that convert_deploy wrote.')
    if not isinstance(model, nn.Module):
        return runtimes.create_runner(getattr(model, "onnx", model), runtime or "onnxruntime", **options)
    if options:
        raise ConfigError(f'The runtime "torch" has no options. Leave out {", ".join(options)}.')
    return TorchRunner(model)
