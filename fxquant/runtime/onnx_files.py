"""Reading and writing ONNX files, with errors that say what is wrong with the path."""

import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError, Message
from onnx_ir.passes.common import RemoveUnusedNodesPass, RemoveUnusedOpsetsPass

from fxquant.errors import ConfigError

_INLINE_BYTES = 2**31 - 2**26  # Protobuf holds 2 GiB, which must leave room for the graph.

ModelSource = str | os.PathLike[str] | onnx.ModelProto
Signature = tuple[np.dtype, tuple[int, ...] | None]
"""A tensor's type and its shape, with -1 on a dynamic axis; None if even the rank is unknown."""


def existing_model(path: str | os.PathLike[str]) -> Path:
    """Return ``path``, or raise if it names no file."""
    if not isinstance(path, str | os.PathLike):
        raise ConfigError(f"Expected the path of an ONNX file, got {type(path).__name__}. Export the model first.")
    if not Path(path).is_file():
        raise ConfigError(f"There is no ONNX file at '{path}'. Check the path, or export the model first.")
    return Path(path)


def load_model(path: str | os.PathLike[str], *, external_weights: bool = True) -> onnx.ModelProto:
    """Return the model in a file. Without ``external_weights``, weights stored beside it are not read."""
    file = existing_model(path)
    try:
        model = onnx.load(file, format="protobuf", load_external_data=external_weights)
    except (DecodeError, OSError, onnx.checker.ValidationError) as error:
        raise ConfigError(f"Cannot read '{path}' as an ONNX model ({error}). Export or copy it again.") from error
    if not model.graph.output:
        raise ConfigError(f"'{path}' holds no ONNX graph. Export or copy it again.")
    return model


def save_model(model: ir.Model, path: Path, inline_bytes: int | None = None) -> None:
    """Drop what no output needs, and write the model. If its weights are too large, they go into ``<path>.data``."""
    RemoveUnusedNodesPass()(model)
    RemoveUnusedOpsetsPass()(model)
    size = sum(value.const_value.nbytes for value in model.graph.initializers.values() if value.const_value)
    data = f"{path.name}.data" if size > (inline_bytes or _INLINE_BYTES) else None
    if data is None:  # Weights that lie beside another file would not be found from this one.
        ir.external_data.load_to_model(model)
    ir.save(model, path, format="protobuf", external_data=data)


def model_files(path: str | os.PathLike[str]) -> list[Path]:
    """Return the model's file, and then those of its external weights."""
    tensors = _tensors(load_model(path, external_weights=False))
    names = {entry.value for tensor in tensors for entry in tensor.external_data if entry.key == "location"}
    return [Path(path), *(Path(path).parent / name for name in sorted(names))]


def open_model(source: ModelSource, folder: Path = Path()) -> ir.Model:
    """Return a file or a proto for editing. External weights stay unread, beside the file or else in ``folder``."""
    if not isinstance(source, onnx.ModelProto):
        source, folder = load_model(source, external_weights=False), Path(source).parent
    model = ir.from_proto(source)
    ir.external_data.set_base_dir(model.graph, folder.absolute())
    return model


def fits_protobuf(model: ir.Model, growth: int = 1) -> bool:
    """Return whether a model can be passed in memory once its weights have grown by that factor."""
    return growth * sum(x.const_value.nbytes for x in model.graph.initializers.values() if x.const_value) <= 2 * 10**9


def input_signatures(graph: onnx.GraphProto) -> dict[str, Signature]:
    """Return the type and shape of each input that a caller feeds."""
    weights, signatures = {tensor.name for tensor in graph.initializer}, {}
    for value in (each for each in graph.input if each.name not in weights):
        if not (tensor := value.type.tensor_type).elem_type:
            raise ConfigError(f"The model's input {value.name!r} is not a tensor. Export it with tensors as inputs.")
        shape = tuple(dim.dim_value if dim.HasField("dim_value") else -1 for dim in tensor.shape.dim)
        dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)
        signatures[value.name] = dtype, shape if tensor.HasField("shape") else None
    return signatures


def check_outputs(outputs: list[Path], inputs: list[Path]) -> None:
    """Refuse to write over a folder, an input or another output."""
    taken = {path.resolve() for path in inputs}
    for path in outputs:
        if path.is_dir():
            raise ConfigError(f"'{path}' is a folder. Give the name of a file to write.")
        if path.resolve() in taken:
            raise ConfigError(f"Writing '{path}' would overwrite another file of this build. Choose another name.")
        taken.add(path.resolve())


def _tensors(message: Message) -> Iterator[onnx.TensorProto]:
    if isinstance(message, onnx.TensorProto):
        yield message
        return
    for field, value in message.ListFields():
        if field.message_type is not None:
            for child in [value] if isinstance(value, Message) else value:
                yield from _tensors(child)
