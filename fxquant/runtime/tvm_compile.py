"""Compiling an ONNX model with TVM, for its runner and for `compile_aot`.

TVM computes in float between Q and DQ, so its arithmetic is simulated. Q and DQ of weights are folded away.
"""

from __future__ import annotations

import io
import re
import shutil
import warnings
from collections.abc import Mapping, Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

import onnx

from fxquant.errors import EngineError
from fxquant.runtime.half import widened
from fxquant.runtime.loading import load_runtime
from fxquant.runtime.plain_attention import with_plain_attention
from fxquant.runtime.profiles import Shape
from fxquant.runtime.report import Layer

if TYPE_CHECKING:
    from tvm import relax
    from tvm.ir import Type
    from tvm.runtime import Executable

REMEDY = "Check that TVM's ONNX importer supports the operator named above, or use another runtime."
_WEIGHTED = re.compile(r"conv\dd|matmul|einsum|attention")
_PRECISIONS = {"float32": "fp32", "float16": "fp16", "bfloat16": "bf16", "float64": "fp64", "uint8": "int8"}


@dataclass(frozen=True)
class Compiled:
    """TVM's executable, with the kernels and TVM's types for the outputs."""

    executable: Executable
    layers: tuple[Layer, ...]
    output_types: tuple[Type, ...]

    def link(self, library: Path, sources: Sequence[Path] = (), options: Sequence[str] = ()) -> None:
        """Write a shared library that holds the kernels, the weights and ``sources``."""
        addons = [str(source) for source in sources]
        self.executable.export_library(str(library), addons=addons, options=[*options, "-Wl,--no-as-needed", "-lm"])


def load_tvm() -> ModuleType:
    """Import TVM, and check that there is a compiler to link its libraries."""
    tvm = load_runtime("tvm")
    if not any(map(shutil.which, ("g++", "gcc", "clang++", "clang", "c++", "cc"))):
        raise EngineError("TVM links its libraries with a C++ compiler, and none is on PATH. Install g++ or clang++.")
    return tvm


def compile_model(model: onnx.ModelProto, shapes: Mapping[str, Shape], cpu: str) -> Compiled:
    """Compile for an LLVM CPU name. Dynamic axes of inputs that are not in ``shapes`` stay symbolic.

    Unnamed axes of ``model`` are given names, since TVM would take them all for one size.
    """
    tvm = load_tvm()
    from tvm.relax.frontend.onnx import from_onnx

    target = tvm.target.Target({"kind": "llvm", "mtriple": tvm.target.codegen.llvm_get_system_triple(), "mcpu": cpu})
    for number, dim in enumerate(dim for value in model.graph.input for dim in value.type.tensor_type.shape.dim):
        if dim.dim_param in ("", "?") and (not dim.HasField("dim_value") or dim.dim_value < 0):
            dim.dim_param = f"unnamed_axis_{number}"
    # The importer warns of every dynamic axis and every name that is no identifier, and prints what it then raises.
    with warnings.catch_warnings(), redirect_stdout(io.StringIO()):
        warnings.simplefilter("ignore")
        plain = widened(with_plain_attention(model))
        module = from_onnx(plain, shape_dict={name: list(shape) for name, shape in shapes.items()})
    with target:
        module = tvm.relax.transform.DecomposeOpsForInference()(module)
        # Lowers to loops, folds constants and fuses.
        module = tvm.relax.get_pipeline("zero")(module)
    main = module["main"]
    outputs = getattr(main.ret_ty, "fields", [main.ret_ty])
    return Compiled(tvm.compile(module, target), _layers(main), tuple(outputs))


def _layers(main: relax.Function) -> tuple[Layer, ...]:
    layers = []
    for binding in (binding for block in main.body.blocks for binding in block.bindings):
        call = binding.value
        if getattr(getattr(call, "op", None), "name", None) == "relax.call_tir":
            kernel, operands = call.args[0].name_hint, call.args[1].fields
            dtype = str(getattr(operands[0].ty, "dtype", "unknown")) if operands else "unknown"
            kind = kernel.removeprefix("fused_").rstrip("0123456789")
            layers.append(Layer(kernel, kind, _PRECISIONS.get(dtype, dtype), bool(_WEIGHTED.search(kernel))))
    return tuple(layers)
