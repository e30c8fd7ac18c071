"""From a calibrated or trained model to the files that a runtime takes."""

import html
import inspect
import os
import shutil
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import nn

from fxquant.custom_quantizer.backends import Backend, BackendType, get_backend
from fxquant.custom_quantizer.preparation import backend_of
from fxquant.deploy.export.dynamic_axes import DynamicAxes
from fxquant.deploy.export.example import ExampleCall
from fxquant.deploy.export.state import with_state
from fxquant.deploy.export.tracing import Export, export_marked
from fxquant.deploy.file_set import QLINEAR_COPY, earlier_files, list_files
from fxquant.deploy.half import HalfRequest, with_half
from fxquant.deploy.nms import append_nms, check_layout, check_nms
from fxquant.deploy.passes.attention import count_unfused
from fxquant.deploy.passes.deconv import PerTensorDeconvPass
from fxquant.deploy.proof import ProofInputs, given_inputs, write_proof
from fxquant.deploy.verification.verify import Verification, check_float_model, verify_call
from fxquant.deploy.writers.graphs import qdq_graph
from fxquant.deploy.writers.job import WRITERS, Job
from fxquant.errors import ConfigError, ExportError, VerificationError, unknown
from fxquant.nn.parts import standalone
from fxquant.runtime.nms import NMS
from fxquant.runtime.onnx_files import save_model
from fxquant.runtime.releases import DEFAULT_VERSION, release_of
from fxquant.training import convert_merge_bn
from fxquant.utils.cuda import on_the_cpu
from fxquant.utils.files import check_file_name, staged
from fxquant.utils.logger import logger

__all__ = ["DeployResult", "convert_deploy", "convert_merge_bn", "convert_onnx"]


@dataclass(frozen=True)
class DeployResult:
    """The files written. ``commands`` holds a ``trtexec`` line for each TensorRT route, to run in their folder.

    ``state`` names, for each input that stands for a buffer of the model, the output that has its next value.
    """

    onnx: Path
    files: tuple[Path, ...]
    commands: Mapping[str, str]
    notes: tuple[str, ...]
    verification: Verification | None = None
    state: Mapping[str, str] = field(default_factory=dict)

    def __fspath__(self) -> str:
        return str(self.onnx)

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
        lines = [f"wrote {file}" for file in self.files]
        lines += [f"{route} route: {command}" for route, command in self.commands.items()]
        return "\n".join([*lines, *self.notes, str(self.verification or "Not verified.")])


@on_the_cpu
def convert_deploy(
    model: nn.Module,
    backend_type: BackendType | Backend | str,
    input_shape_dict: Mapping[str, Sequence[int]] | None = None,
    dummy_input: object = None,
    output_path: str | os.PathLike[str] = "./",
    model_name: str = "mqbench_qmodel",
    deploy_to_qlinear: bool = False,
    *,
    input_names: Sequence[str] | None = None,
    output_names: Sequence[str] | None = None,
    dynamic_axes: DynamicAxes | None = None,
    opset: int | None = None,
    tensorrt_version: str = DEFAULT_VERSION,
    method: str | None = None,
    fp16: bool | None = None,
    verify: bool = True,
    float_model: nn.Module | None = None,
    proof: ProofInputs = False,
    nms: NMS | None = None,
    metadata: Mapping[str, str] | None = None,
    **unexpected: object,
) -> DeployResult:
    """Write ``<model_name>.onnx``, the Q/DQ graph that computes what ``model`` simulates, and the backend's files.

    Give the inputs as shapes by name, or as ``dummy_input``: a tensor, a tuple of arguments or a dict of keyword
    arguments. ``tensorrt_version`` is the release that will read the files. ``method`` exports another entry point
    than ``forward``. With ``fp16``, the default for TensorRT, what is not quantized computes in FP16 where that is
    safe. Unless ``verify`` is False, the files are checked against the simulation, also on other values and sizes, and
    measured against ``float_model`` or else against ``model`` with quantization off. ``proof`` adds the files with
    which `prove` checks the export on its device: True takes the example, and a list of batches adds those. ``nms``
    appends non-maximum suppression to a detector, and ``metadata`` goes into each ONNX file. The model is not changed.
    The files replace all those of an earlier export of that name, and a failure leaves these as they were.
    """
    for name in unexpected:
        raise unknown("argument of convert_deploy", name, inspect.unwrap(convert_deploy).__kwdefaults__ or ())
    backend, asked = backend_of(model), get_backend(backend_type)
    if asked.name != backend.name:
        raise ExportError(
            f"The model was prepared for {backend.name}, and does not simulate {asked.name}. "
            f"Export it for {backend.name}, or prepare the float model for {asked.name}."
        )
    check_file_name(model_name)
    for name in backend.writers:
        if name not in WRITERS:
            raise unknown("writer", name, WRITERS)
    request = HalfRequest.of(fp16, backend, release := release_of(tensorrt_version), opset)
    check_float_model(float_model)
    check_nms(nms, backend)
    _check_metadata(metadata)

    model = standalone(model)
    call = with_state(model, ExampleCall.build(model, input_shape_dict, dummy_input, input_names, method))
    proof_inputs = given_inputs(model, call, proof)
    export = export_marked(
        model,
        call,
        output_names=output_names,
        dynamic_axes=dynamic_axes,
        opset=opset,
        default_opset=request.default_opset,
        verified=verify,
    )
    if nms:
        check_layout(nms, model, call, export.marked)
    export.marked.model.metadata_props.update(metadata or {})
    exact = qdq_graph(export.marked, backend)
    fitted = exact if release.deconv_per_channel else PerTensorDeconvPass()(exact.clone()).model
    half = with_half(request, fitted, export.marked, call.inputs)
    with staged(output_path, replacing=earlier_files(output_path, model_name)) as folder:
        job = Job(export.marked, folder, model_name, tensorrt_version, half.by_flag, sizes=export.interface.sizes)
        save_model(half.model, job.path(f"{backend.qdq_suffix}.onnx"))
        for name in backend.writers:
            WRITERS[name](job)
        if nms:
            append_nms(nms, folder, release)
        list_files(path := job.path(".onnx"))
        if deploy_to_qlinear and path.name != QLINEAR_COPY:
            shutil.copyfile(path, folder / QLINEAR_COPY)
        verification = None
        if verify:
            in_fp32 = None if half.model is exact else exact
            verification = verify_call(model, path, call, export.assumed, float_model, dummy_input is None, in_fp32)
        if proof_inputs:  # Last, since it holds the digests of the other files.
            write_proof(job, model, call, export, proof_inputs, verification, float_model)
        files = tuple(Path(output_path, file.name) for file in sorted(folder.iterdir()))
    notes = (*half.notes, *job.notes, *_notes(call, export, verification, backend))
    for note in notes:
        logger.warning(note)
    return DeployResult(Path(output_path, path.name), files, job.commands, notes, verification, export.interface.state)


def _check_metadata(metadata: Mapping[str, str] | None) -> None:
    if metadata is not None and not isinstance(metadata, Mapping):
        raise ConfigError(f"metadata must be a dict of strings, not {metadata!r}.")
    for key, value in (metadata or {}).items():
        if not (isinstance(key, str) and isinstance(value, str)) or key.startswith("fxquant."):
            raise ConfigError(
                f"metadata takes strings, and no key that starts with 'fxquant.', not {key!r}: {value!r}."
            )


def _notes(call: ExampleCall, export: Export, verification: Verification | None, backend: Backend) -> Iterator[str]:
    """Yield what users must know of how the file differs from their call of the model."""
    yield from call.notes
    if state := export.interface.state:
        pairs = [f"{output!r} back as {name!r}" for name, output in state.items()]
        more = f", and so on for {len(pairs) - 2} more" if pairs[2:] else ""
        yield f"The model keeps state, which the file takes and returns. Feed {', '.join(pairs[:2])}{more}."
    for condition in export.enforced:
        yield f"The file raises an error unless {condition}, since the model's code was traced on that side only."
    if "attention" in backend.rewrites and (count := count_unfused(export.marked)):
        yield (
            f"TensorRT will not fuse {count} quantized attentions, since no quantizer follows them directly. "
            "Prepare the model with 'exclude_attention', and they run fused in FP16."
        )
    if verification is not None:
        yield from verification.notes
        if branches := [str(each) for each in export.assumed if each.source]:
            yield (
                f"The model's code branches on a size, and the file has the side where {' and '.join(branches)}. "
                "The verification lists the sizes at which it was found right."
            )
    elif export.interface.sizes:
        yield "The trace assumed that no dynamic size is 0 or 1. Without verification, the file may be wrong there."


def deploy_any_batch(model: nn.Module, dummy_input: object, **options: Any) -> DeployResult:
    """Run ``convert_deploy`` with a dynamic batch, or with a fixed one if the model cannot be exported so.

    The batch is axis 0 of the first input, and of the others that are as long.
    """
    backend, inputs = backend_of(model), ExampleCall.build(standalone(model), None, dummy_input).inputs
    lengths = {name: len(tensor) for name, tensor in inputs.items() if tensor.dim()}
    try:
        axes = {name: [0] for name, length in lengths.items() if length == next(iter(lengths.values()))}
        return convert_deploy(model, backend, dummy_input=dummy_input, dynamic_axes=axes, **options)
    except VerificationError:
        raise
    except ExportError:
        result = convert_deploy(model, backend, dummy_input=dummy_input, **options)
        logger.warning("The model's code depends on its batch size, so the export has the example's.")
        return result


@on_the_cpu
def convert_onnx(
    model: nn.Module,
    input_shape_dict: Mapping[str, Sequence[int]] | None,
    dummy_input: object,
    onnx_model_path: str | os.PathLike[str],
    *,
    input_names: Sequence[str] | None = None,
    **options: Any,
) -> None:
    """Write the Q/DQ graph alone, in FP32. ``options`` are ``output_names``, ``dynamic_axes`` and ``opset``.

    With dynamic axes it is verified, since nothing else shows that the code does not branch on them.
    """
    backend, model, path = backend_of(model), standalone(model), Path(onnx_model_path)
    call = with_state(model, ExampleCall.build(model, input_shape_dict, dummy_input, input_names))
    export = export_marked(model, call, **options)
    earlier = earlier_files(path.parent, path.stem) if path.suffix == ".onnx" else ()
    with staged(path.parent, replacing=earlier) as folder:
        save_model(qdq_graph(export.marked, backend), folder / path.name)
        verification = verify_call(model, folder / path.name, call, export.assumed) if export.interface.sizes else None
    for note in _notes(call, export, verification, backend):
        logger.warning(note)
