"""`compile_aot`: from an ONNX file to a shared library and its C header."""

import numbers
import os
import shutil
import sys
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

import numpy as np

from fxquant.errors import ConfigError, EngineError, unknown
from fxquant.runtime.c_source import CTensor, c_tensors, glue_source, header_source, identifier
from fxquant.runtime.loading import runtime_errors
from fxquant.runtime.onnx_files import Signature, input_signatures, load_model
from fxquant.runtime.profiles import Shape, check_shape
from fxquant.runtime.report import Layer
from fxquant.runtime.tvm_compile import REMEDY, Compiled, compile_model, load_tvm
from fxquant.utils.files import staged

if TYPE_CHECKING:
    from tvm.ir import Type


@dataclass(frozen=True)
class AotLibrary:
    """The result of `compile_aot`. Ship all of ``files`` in one folder."""

    library: Path
    header: Path
    files: tuple[Path, ...]
    prefix: str  # What the C names begin with, and what to link: -l<prefix>.
    inputs: dict[str, CTensor]
    outputs: dict[str, CTensor]
    layers: tuple[Layer, ...]


def compile_aot(
    onnx_path: str | os.PathLike[str],
    out_dir: str | os.PathLike[str],
    *,
    name: str | None = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
    cpu: str = "generic",
) -> AotLibrary:
    """Write ``libfxq_<name>.so``, ``fxq_<name>.h`` and TVM's runtime libraries. A failure changes no file.

    The library simulates the quantized arithmetic in float32.

    Args:
        onnx_path: A Q/DQ or a float model.
        out_dir: Where the files go.
        name: By default, the stem of the file's name.
        shapes: ``{input: shape}``, for every input that has a dynamic axis.
        cpu: LLVM's name for the oldest CPU of this machine's architecture that must run it, like "x86-64-v3".
    """
    if sys.platform != "linux":
        raise EngineError("compile_aot links Linux libraries. Run it on Linux, on the target's architecture.")
    model = load_model(onnx_path)
    inputs = _static_inputs(input_signatures(model.graph), {} if shapes is None else shapes)
    prefix = identifier("fxq", Path(onnx_path).stem if name is None else str(name))
    tvm = load_tvm()
    known = list(map(str, tvm.target.codegen.llvm_get_cpu_archlist(tvm.target.Target("llvm"))))
    if cpu not in ("generic", *known):
        raise unknown("cpu", cpu, ["generic", *known])
    c_inputs = c_tensors("in", inputs)
    with runtime_errors(f"TVM cannot compile '{onnx_path}'", REMEDY):
        compiled = compile_model(model, {key: shape for key, (_, shape) in inputs.items()}, cpu)
        names = [value.name for value in model.graph.output]
        outputs = {key: _static_output(tvm, key, kind) for key, kind in zip(names, compiled.output_types, strict=True)}
        c_outputs = c_tensors("out", outputs)
        with staged(out_dir) as folder:
            _write(tvm, compiled, folder, prefix, list(c_inputs.values()), list(c_outputs.values()))
            files = tuple(Path(out_dir, file.name) for file in sorted(folder.iterdir()))
    library, header = Path(out_dir, f"lib{prefix}.so"), Path(out_dir, f"{prefix}.h")
    return AotLibrary(library, header, files, prefix, c_inputs, c_outputs, compiled.layers)


def _static_inputs(
    declared: Mapping[str, Signature], shapes: Mapping[str, Sequence[int]]
) -> dict[str, tuple[np.dtype, Shape]]:
    if not isinstance(shapes, Mapping):
        raise ConfigError(f"shapes must be {{input: shape}}, not {shapes!r}.")
    for name in shapes:
        if name not in declared:
            raise unknown("input in shapes:", name, declared)
    inputs = {}
    for name, (dtype, own) in declared.items():
        if name not in shapes and (own is None or -1 in own):
            raise ConfigError(f"Input {name!r} of shape {own} is dynamic (-1). Pass shapes={{{name!r}: its_shape}}.")
        shape = shapes.get(name, own)
        if not isinstance(shape, Sequence) or not all(isinstance(n, numbers.Integral) and int(n) > 0 for n in shape):
            raise ConfigError(f"Input {name!r} has the shape {shape!r}. Give positive sizes, like (1, 3, 224, 224).")
        check_shape(name, shape, own)
        inputs[name] = dtype, tuple(map(int, shape))
    return inputs


def _static_output(tvm: ModuleType, name: str, kind: "Type") -> tuple[np.dtype, Shape]:
    sizes = getattr(getattr(kind, "shape", None), "values", None)
    if sizes is None or not all(isinstance(size, tvm.tirx.IntImm) for size in sizes):
        raise ConfigError(f"Output {name!r} is no tensor of a fixed size. Export it padded to one, or leave it out.")
    return np.dtype(str(kind.dtype)), tuple(map(int, sizes))


def _write(
    tvm: ModuleType, compiled: Compiled, folder: Path, prefix: str, inputs: list[CTensor], outputs: list[CTensor]
) -> None:
    import tvm_ffi.libinfo as ffi

    runtimes = [Path(tvm.libinfo.find_libtvm_runtime()), Path(ffi.find_libtvm_ffi())]
    # Built apart from ``folder``, so that no path of the user's reaches the compiler's command line.
    with tempfile.TemporaryDirectory(prefix="fxquant-") as scratch:
        header, glue, library = (Path(scratch, file) for file in (f"{prefix}.h", "glue.cc", f"lib{prefix}.so"))
        header.write_text(header_source(prefix, inputs, outputs), encoding="ascii")
        glue.write_text(glue_source(prefix, inputs, outputs), encoding="ascii")
        options = ["-std=c++17", "-O1", f"-I{ffi.find_include_path()}", f"-I{ffi.find_dlpack_include_path()}"]
        # All of TVM's libraries export the same names. Bound to their own, several can share a process.
        options += ["-Wl,-Bsymbolic", "-Wl,-rpath,$ORIGIN", f"-Wl,-soname,{library.name}", "-Wl,--no-as-needed"]
        compiled.link(library, [glue], [*options, *map(str, runtimes), "-ldl", "-lstdc++"])
        for file in (header, library, *runtimes):
            shutil.copy(file, folder)
    # TVM's licence asks that these go with its libraries.
    for notice in ("LICENSE", "NOTICE"):
        if (file := Path(str(tvm.__file__)).with_name(notice)).is_file():
            shutil.copyfile(file, folder / f"{notice}.tvm")
