"""From a calibrated or trained model to the files that a runtime takes."""

import html
import os
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import nn

from fxquant.custom_quantizer.backends import Backend, BackendType
from fxquant.custom_quantizer.record import record_of
from fxquant.custom_quantizer.registry import get_backend
from fxquant.deploy.export import export_marked
from fxquant.deploy.half import to_half
from fxquant.deploy.inputs import DynamicAxes, ExampleCall
from fxquant.deploy.qdq import to_qdq
from fxquant.deploy.verification import Verification, verify_call
from fxquant.deploy.writers import WRITERS, Job
from fxquant.errors import ExportError, VerificationError, unknown
from fxquant.runtime import format_calibration_cache
from fxquant.training import convert_merge_bn
from fxquant.utils.files import check_file_name, staged
from fxquant.utils.logger import logger
from fxquant.utils.modules import unwrap

__all__ = ["DeployResult", "convert_deploy", "convert_merge_bn", "convert_onnx"]


@dataclass(frozen=True)
class DeployResult:
    """The files written. ``commands`` holds a ``trtexec`` line for each TensorRT route, to run in their folder."""

    onnx: Path
    files: tuple[Path, ...]
    commands: Mapping[str, str]
    notes: tuple[str, ...]
    verification: Verification | None = None

    def _sibling(self, suffix: str) -> Path | None:
        path = self.onnx.with_name(self.onnx.stem + suffix)
        return path if path in self.files else None

    @property
    def deploy_model(self) -> Path | None:
        return self._sibling("_deploy_model.onnx")

    @property
    def clip_ranges(self) -> Path | None:
        return self._sibling("_clip_ranges.json")

    @property
    def calibration_cache(self) -> Path | None:
        return self._sibling("_calibration.cache")

    def _repr_html_(self) -> str:
        return f"<pre>{html.escape(str(self))}</pre>"

    def __str__(self) -> str:
        commands = [f"{route} route: {command}" for route, command in self.commands.items()]
        return "\n".join(
            [
                *(f"wrote {file}" for file in self.files),
                *commands,
                *self.notes,
                str(self.verification or "Not verified."),
            ]
        )


def convert_deploy(
    model: nn.Module,
    backend_type: BackendType | Backend | str,
    input_shape_dict: Mapping[str, Sequence[int]] | None = None,
    dummy_input: Any = None,
    output_path: str | os.PathLike[str] = "./",
    model_name: str = "mqbench_qmodel",
    deploy_to_qlinear: bool = False,
    *,
    input_names: Sequence[str] | None = None,
    output_names: Sequence[str] | None = None,
    dynamic_axes: DynamicAxes | None = None,
    opset: int | None = None,
    tensorrt_version: str = "10.3.0",
    method: str | None = None,
    fp16: bool = False,
    verify: bool = True,
    **unexpected: Any,
) -> DeployResult:
    """Write ``<model_name>.onnx``, the Q/DQ graph that computes what ``model`` simulates, and the backend's files.

    Give the inputs as shapes by name, or as ``dummy_input``: a tensor, a tuple of arguments or a dict of keyword
    arguments. ``tensorrt_version`` goes into the calibration cache's header. ``method`` exports another entry point
    than ``forward``. With ``fp16``, what is not quantized computes in FP16. The files are checked against the
    simulation layer by layer, unless ``verify`` is False. The model is not changed, and a failure leaves earlier files
    as they were.
    """
    for name in unexpected:
        raise unknown("argument of convert_deploy", name, convert_deploy.__kwdefaults__ or ())
    backend, asked = record_of(model).rules.backend, get_backend(backend_type)
    if asked.name != backend.name:
        raise ExportError(
            f"The model was prepared for {backend.name}, and does not simulate {asked.name}. "
            f"Export it for {backend.name}, or prepare the float model for {asked.name}."
        )
    check_file_name(model_name)
    for name in backend.writers:
        if name not in WRITERS:
            raise unknown("writer", name, WRITERS)
    format_calibration_cache({"check": 1.0}, tensorrt_version)  # A bad version should not cost a whole export.

    model = unwrap(model)
    call = ExampleCall.build(model, input_shape_dict, dummy_input, input_names, method)
    marked = export_marked(model, call, output_names=output_names, dynamic_axes=dynamic_axes, opset=opset)
    with staged(output_path) as folder:
        job = Job(marked, folder, model_name, tensorrt_version, fp16)
        editor = to_qdq(marked, backend)
        if fp16:
            to_half(editor)
        editor.save(job.path(f"{backend.qdq_suffix}.onnx"))
        for name in backend.writers:
            WRITERS[name](job)
        if deploy_to_qlinear and model_name != "onnx_quantized_model":
            shutil.copyfile(job.path(".onnx"), folder / "onnx_quantized_model.onnx")
        verification = verify_call(model, job.path(".onnx"), call) if verify else None
        job.notes += verification.notes if verification else ()
        files = tuple(Path(output_path, file.name) for file in sorted(folder.iterdir()))
    for note in job.notes:
        logger.warning(note)
    return DeployResult(Path(output_path, f"{model_name}.onnx"), files, job.commands, tuple(job.notes), verification)


def deploy_any_batch(model: nn.Module, dummy_input: Any, **options: Any) -> DeployResult:
    """``convert_deploy`` with axis 0 of every input dynamic, or fixed if the model cannot be exported so."""
    backend, inputs = record_of(model).rules.backend, ExampleCall.build(unwrap(model), None, dummy_input).inputs
    try:
        axes = {name: [0] for name, tensor in inputs.items() if tensor.dim()}
        return convert_deploy(model, backend, dummy_input=dummy_input, dynamic_axes=axes, **options)
    except VerificationError:
        raise
    except ExportError:
        result = convert_deploy(model, backend, dummy_input=dummy_input, **options)
        logger.warning("The model's code fixes its batch size, so the export has the example's.")
        return result


def convert_onnx(
    model: nn.Module,
    input_shape_dict: Mapping[str, Sequence[int]] | None,
    dummy_input: Any,
    onnx_model_path: str | os.PathLike[str],
    *,
    input_names: Sequence[str] | None = None,
    **options: Any,
) -> None:
    """Write the Q/DQ graph alone. ``options`` are ``output_names``, ``dynamic_axes`` and ``opset``."""
    backend, model, path = record_of(model).rules.backend, unwrap(model), Path(onnx_model_path)
    marked = export_marked(model, ExampleCall.build(model, input_shape_dict, dummy_input, input_names), **options)
    with staged(path.parent) as folder:
        to_qdq(marked, backend).save(folder / path.name)
