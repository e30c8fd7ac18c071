"""What an exported file says of itself in its metadata, beyond the names and shapes of its inputs and outputs."""

import json
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import onnx
import torch
from torch import Tensor

from fxquant.deploy.export.dynamic_axes import Size
from fxquant.deploy.export.example import random_input
from fxquant.runtime.onnx_files import input_signatures, load_model

INTERFACE_KEY = "fxquant.interface"


@dataclass(frozen=True)
class Interface:
    """The inputs that are not arguments, the sizes that are dynamic, and the shapes at which the model was traced."""

    state: dict[str, str] = field(default_factory=dict)  # For each such input, the output that has its next value.
    sizes: tuple[Size, ...] = ()
    shapes: dict[str, list[int]] = field(default_factory=dict)
    returned: int | None = None  # The outputs before those inside objects such as caches, and the written inputs.

    @classmethod
    def of(cls, model: onnx.ModelProto) -> "Interface":
        """Return a file's interface. If it states none, its symbolic axes are taken for the dynamic sizes."""
        if text := next((entry.value for entry in model.metadata_props if entry.key == INTERFACE_KEY), None):
            saved = json.loads(text)
            sizes = [Size(**each | {"places": tuple(map(tuple, each["places"]))}) for each in saved["sizes"]]
            return cls(saved["state"], tuple(sizes), saved["shapes"], saved["returned"])
        places: dict[str, list[tuple[str, int]]] = {}
        for value in model.graph.input:
            for axis, dim in enumerate(value.type.tensor_type.shape.dim):
                if dim.dim_param:
                    places.setdefault(dim.dim_param, []).append((value.name, axis))
        return cls(sizes=tuple(Size(label, tuple(each)) for label, each in places.items()))


def example_inputs_of(path: Path) -> dict[str, Tensor]:
    """Return random floats, and ones for integers, for the inputs of an ONNX file that are not state.

    They have the shapes that were traced. Where the file does not say, a dynamic batch is 2 and other such axes 64.
    """
    model = load_model(path, external_weights=False)
    interface, inputs = Interface.of(model), {}
    for name, (dtype, shape) in input_signatures(model.graph).items():
        guessed = [size if size >= 0 else 64 if axis else 2 for axis, size in enumerate(shape or ())]
        sizes = interface.shapes.get(name, guessed)
        if name not in interface.state:
            inputs[name] = random_input(name, sizes) if dtype.kind == "f" else torch.from_numpy(np.ones(sizes, dtype))
    return inputs
