"""Writes several ONNX models whose weights lie in one file, each once."""

import hashlib
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass, RemoveUnusedOpsetsPass

_INLINE_BYTES = 1024  # Shape inference reads only the constants that are in the graph's own file.


def save_together(models: Mapping[str, ir.Model], folder: Path, data: str) -> None:
    """Write the models into ``folder`` under their names, and their weights into the file called ``data``."""
    equal: dict[tuple[object, ...], list[ir.Value]] = defaultdict(list)
    tensors: dict[tuple[object, ...], ir.TensorProtocol] = {}
    for model in models.values():
        RemoveUnusedNodesPass()(model)
        RemoveUnusedOpsetsPass()(model)
        for value in model.graph.initializers.values():
            if (tensor := value.const_value) is not None and tensor.nbytes > _INLINE_BYTES:
                key = tensor.dtype, tensor.shape.numpy(), hashlib.sha256(tensor.tobytes()).digest()
                equal[key].append(value)
                tensors[key] = tensor
    written = ir.external_data.convert_tensors_to_external(list(tensors.values()), folder, data, alignment=4096)
    for values, x in zip(equal.values(), written, strict=True):
        for value in values:
            value.const_value = ir.ExternalTensor(
                data, x.offset, x.length, x.dtype, shape=x.shape, name=str(value.name), base_dir=folder
            )
    for name, model in models.items():
        ir.save(model, folder / name, format="protobuf")
