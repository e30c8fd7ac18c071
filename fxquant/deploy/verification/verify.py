"""``verify``: constants first, then runs on the example, on other values and at other sizes, then the table route."""

import os
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import onnx_ir as ir
import torch
from torch import Tensor, nn

from fxquant.custom_quantizer import Backend
from fxquant.custom_quantizer.preparation import backend_of, backends_in, is_prepared, preparation_of
from fxquant.deploy.export.example import ExampleCall, bound, entry_point
from fxquant.deploy.export.flat_model import Flat, export_copy
from fxquant.deploy.export.interface import Interface, example_inputs_of
from fxquant.deploy.export.size_conditions import Condition
from fxquant.deploy.export.state import with_state
from fxquant.deploy.export.tracing import traceable_inputs
from fxquant.deploy.passes.deconv import PerChannelDeconvPass
from fxquant.deploy.passes.transposes import UnfoldTransposesPass
from fxquant.deploy.verification.activations import TensorFunction, open_probe, open_runner, shaped_like
from fxquant.deploy.verification.contents import constant_fault, table_fault
from fxquant.deploy.verification.runs import Runs, SizeRuns, differs, first_line
from fxquant.deploy.verification.simulation import Simulation, Simulator
from fxquant.deploy.verification.stored_weights import lookup_fault, matrix_fault, table_names
from fxquant.errors import ConfigError, EngineError
from fxquant.nn.parts import standalone
from fxquant.runtime.half import WidenPass, holds_half
from fxquant.runtime.nms import copy_without_nms, has_nms
from fxquant.runtime.onnx_files import existing_model, load_model, model_files, open_model
from fxquant.runtime.table_to_graph import replay_table
from fxquant.utils.cuda import on_the_cpu
from fxquant.utils.metrics import OutputErrors, describe_levels
from fxquant.utils.modules import unwrap
from fxquant.utils.padding import padding_of, zero_padding

_TABLE_FILES = ("_deploy_model.onnx", "_calibration.cache", "_clip_ranges.json")
_FUSED_BY_ONNXRUNTIME = ("ONNXRuntime", "ONNX_QNN")
_WRITE_NO_FORMAT = ("qlinear", "tensorrt_qdq")  # Writers that leave no file unchecked.
_NOT_RUNNABLE = ("NOT_IMPLEMENTED", "is not a registered", "opset")  # In errors that are no fault of the file.


@dataclass(frozen=True)
class Verification:
    """What agreed with the simulation, how far the file is from float, and what could not be checked.

    The figures are signal to noise in dB. ``snr_db`` has each output's against ``reference``, on the example, and
    ``held_out_snr_db`` what ``quantize`` measured. ``table_cost`` is what TensorRT's table route loses. ``sizes`` are
    the other sizes at which the file was run. ``notes`` is not empty if it could not be run at all.
    """

    weights: int
    tensors: int
    table_cost: float | None = None
    table_float_layers: Sequence[str] = ()
    notes: tuple[str, ...] = ()
    snr_db: Mapping[str, float] = field(default_factory=dict)
    reference: str = ""
    held_out_snr_db: Mapping[str, float] = field(default_factory=dict)
    sizes: Mapping[str, Sequence[int]] = field(default_factory=dict)
    unchecked: tuple[str, ...] = ()

    def __str__(self) -> str:
        text = f"Verified: {self.weights} weights and biases, and {self.tensors} tensors, match the simulation"
        sizes = "; ".join(f"{label} = {', '.join(map(str, lengths))}" for label, lengths in self.sizes.items())
        text += f", also at {sizes}." if sizes else "."
        if self.snr_db:
            text += f" The file's signal to noise against {self.reference}: {describe_levels(self.snr_db)}."
        if self.held_out_snr_db:
            text += (
                f" quantize measured {describe_levels(self.held_out_snr_db)} against the float model, on held-out data."
            )
        if self.table_cost is not None:
            text += f" The table route costs {self.table_cost:.1f} dB on the example input"
            text += f", and leaves {len(self.table_float_layers)} layers in float." if self.table_float_layers else "."
        return text + (f" Not checked: {'; '.join(self.unchecked)}." if self.unchecked else "")


@on_the_cpu
def verify(
    model: nn.Module,
    exported: str | os.PathLike[str],
    example_inputs: object = None,
    *,
    method: str | None = None,
    float_model: nn.Module | None = None,
) -> Verification:
    """Compare a prepared model with its Q/DQ file, given by path or as ``convert_deploy``'s result.

    Table files beside it are checked too. ``example_inputs`` are as ``dummy_input``, and random by default. The
    first difference raises a ``VerificationError`` that names the layer. The file's error is measured against
    ``float_model``, or else against ``model`` with quantization off.
    """
    backend_of(model)
    check_float_model(float_model)
    path, model = Path(exported), standalone(model)
    example = example_inputs
    if example is None:
        args, kwargs = bound(entry_point(model, method), example_inputs_of(path))
        example = kwargs or args
    call = with_state(model, ExampleCall.build(model, None, example, None, method))
    return verify_call(model, path, call, float_model=float_model, is_random=example_inputs is None)


def check_float_model(float_model: nn.Module | None) -> None:
    if float_model is not None and (not isinstance(float_model, nn.Module) or backends_in(float_model)):
        raise ConfigError("float_model must be the module as it was before it was prepared or quantized.")


@torch.no_grad()
def verify_call(
    model: nn.Module,
    path: Path,
    call: ExampleCall,
    conditions: Sequence[Condition] = (),
    float_model: nn.Module | None = None,
    is_random: bool = False,
    in_fp32: ir.Model | None = None,
) -> Verification:
    """Verify the files at ``path``. ``conditions`` are those that the trace assumed of the dynamic sizes.

    ``in_fp32`` is the graph from which an FP16 file was converted. Its layers can be checked far more closely.
    """
    if has_nms(existing_model(path)):
        with tempfile.TemporaryDirectory(prefix="fxquant-") as scratch:
            copy = _copy_files_without_nms(path, backend_of(model), Path(scratch))
            found = verify_call(model, copy, call, conditions, float_model, is_random, in_fp32)
        note = "the appended NMS, so the figures are those of the outputs before it"
        return replace(found, unchecked=(*found.unchecked, note))
    files = _Files(path, backend_of(model), in_fp32)
    call = files.named(call)
    simulator = Simulator(model, call)
    first = simulator.run(traceable_inputs(simulator.unquantized, files.sizes))
    files.check_constants(first, simulator.smoothing_scales)
    if fault := lookup_fault(files.written, simulator.model) or matrix_fault(files.written.graph, first.matrices):
        raise differs(files.qdq, fault)
    # What was measured of a whole model says nothing of a part, a wrapper or another method.
    accuracy = preparation_of(model).accuracy if is_prepared(model) and call.method in (None, "forward") else None
    weights = len(
        {step.name for step in first.steps if step.round is None}
        | first.matrices.keys()
        | table_names(files.written.graph)
    )
    result = Verification(weights, 0, held_out_snr_db=dict((accuracy or {}).get("snr_db", {})))

    try:
        runs = Runs(files.model, files.final, files.open_whole(), simulator, first)
        tensors, outputs = runs.check(first)
    except EngineError as error:
        if not any(text in first_line(error) for text in _NOT_RUNNABLE):
            raise differs(files.qdq, first_line(error)) from error
        files.check_table()
        note = f"Only the constants of {files.qdq.name} are verified. {first_line(error)}"
        branches = (f"sizes that break {each}" for each in conditions if each.source)
        return replace(result, notes=(note,), unchecked=("all that the file computes", *branches))
    files.check_table()
    simulated, size_runs = first.outputs, SizeRuns(runs, files.sizes, conditions)
    del first  # It holds every tensor of the model.
    if runs.inputs is not call.inputs:  # The example was too short to trace.
        simulated, outputs = _run_example(size_runs, simulator.run(call.inputs), files.qdq)
    runs.try_values()
    result = replace(result, tensors=tensors, sizes=size_runs.try_sizes(), unchecked=tuple(runs.unchecked))

    if runs.is_detector:  # Float keeps other boxes, in another order.
        note = "the boxes against float's, which fxquant.report compares"
        return replace(result, unchecked=(*result.unchecked, note, *_unread_formats(files.backend)))
    in_float = simulator.unquantized if float_model is None else Flat(export_copy(unwrap(float_model)), call)
    reference = "the model with quantization off" if float_model is None else "the float model"
    reference += ", on random input" if is_random else ", on the example"
    exact = in_float.run(call.inputs)
    padding = padding_of(call.inputs)
    result = _with_error(replace(result, reference=reference), *zero_padding((exact, outputs), padding))
    return _with_table_cost(result, files, call.inputs, exact, simulated)


def _copy_files_without_nms(path: Path, backend: Backend, folder: Path) -> Path:
    """Put the files that `_Files` reads into ``folder``, and return the one that stands for ``path``."""
    stem = path.stem.removesuffix(backend.qdq_suffix)
    siblings = (path.with_name(stem + each) for each in (".onnx", f"{backend.qdq_suffix}.onnx", *_TABLE_FILES))
    for file in filter(Path.exists, {path, *siblings}):
        if (file != path and file.suffix != ".onnx") or copy_without_nms(file, folder) == file:
            shutil.copyfile(file, folder / file.name)
    return folder / path.name


class _Files:
    """The files of one export: the Q/DQ graph, the model that users run, and those of the table route, if any."""

    def __init__(self, path: Path, backend: Backend, in_fp32: ir.Model | None) -> None:
        final = path.with_stem(path.stem.removesuffix(backend.qdq_suffix))
        qdq = final.with_stem(final.stem + backend.qdq_suffix)
        self.backend, self.qdq = backend, qdq if qdq.exists() else path
        self.final = final if final.exists() else self.qdq
        proto = load_model(self.qdq, external_weights=False)
        self.written, self.sizes = open_model(proto, path.parent), Interface.of(proto).sizes
        self.model = in_fp32 or UnfoldTransposesPass()(open_model(proto, path.parent)).model
        PerChannelDeconvPass()(self.model)
        self.stripped, *self.tables = (path.with_name(self.qdq.stem + suffix) for suffix in _TABLE_FILES)
        self.has_table = backend.table and all(each.exists() for each in (self.stripped, *self.tables))

    def open_whole(self) -> TensorFunction:
        """Return a function that runs the model that users run. ONNX Runtime alone would skip FP16's rounding."""
        if holds_half(self.written) and self.final == self.qdq:
            return open_probe(WidenPass(rounding=True)(self.written).model)
        return open_runner(self.final, self.backend.name in _FUSED_BY_ONNXRUNTIME)

    def named(self, call: ExampleCall) -> ExampleCall:
        """Return the call with the file's names for its inputs, which go by position unless the names are the same."""
        names = [str(each.name) for each in self.model.graph.inputs]
        if len(names) != len(call.inputs):
            raise differs(self.qdq, "it has another number of inputs or outputs")
        if set(names) == call.inputs.keys():
            return call
        return replace(call, inputs=dict(zip(names, call.inputs.values(), strict=True)))

    def check_constants(self, simulation: Simulation, smoothing_scales: list[Tensor]) -> None:
        if len(self.model.graph.outputs) != len(simulation.outputs):
            raise differs(self.qdq, "it has another number of inputs or outputs")
        if fault := constant_fault(self.model.graph, simulation.steps, smoothing_scales):
            raise differs(self.qdq, fault)

    def check_table(self) -> None:
        if self.has_table and (fault := table_fault(self.model.graph, self.stripped, self.tables)):
            raise differs(self.qdq, fault) from None


def _run_example(runs: SizeRuns, example: Simulation, path: Path) -> tuple[list[Tensor], dict[str, Tensor]]:
    """Return the simulation's outputs and the file's at the example's own sizes. Raise if they differ."""
    try:
        return example.outputs, runs.check(example)
    except EngineError as error:
        raise differs(path, f"it fails at the example's sizes: {first_line(error)}") from error


def _with_error(result: Verification, exact: list[Tensor], outputs: dict[str, Tensor]) -> Verification:
    """Return ``result`` with the signal to noise of the file's ``outputs`` against the ``exact`` ones."""
    if len(exact) != len(outputs):
        raise ConfigError(f"float_model gives {len(exact)} outputs, and the file {len(outputs)}. Pass the same model.")
    errors = OutputErrors()
    errors.add({name: shaped_like(x, outputs[name]) for name, x in zip(outputs, exact, strict=True)}, outputs)
    uncompared = (f"{name!r} against float, as {why}" for name, why in errors.uncompared.items())
    return replace(result, snr_db=errors.by_output, unchecked=(*result.unchecked, *uncompared))


def _unread_formats(backend: Backend) -> list[str]:
    others = [] if backend.table else [each for each in backend.writers if each not in _WRITE_NO_FORMAT]
    return [f"the files in the format of {', '.join(others)}"] if others else []


def _with_table_cost(
    result: Verification, files: _Files, inputs: dict[str, Tensor], exact: list[Tensor], simulated: list[Tensor]
) -> Verification:
    """Return ``result`` with the dB that the table route loses, or else with the files that are not checked."""
    if not files.has_table:
        return replace(result, unchecked=(*result.unchecked, *_unread_formats(files.backend)))
    if len(model_files(files.stripped)) > 1:  # The replay has to fit into one protobuf.
        return replace(result, unchecked=(*result.unchecked, "the cost of the table route, for a model beyond 2 GB"))
    replay = replay_table(files.stripped, files.tables[0])
    ours, theirs = OutputErrors(), OutputErrors()
    ours.add(exact, simulated)
    theirs.add(exact, list(open_runner(replay.model)(inputs).values()))
    cost = 0.0 if ours.snr == theirs.snr else ours.snr - theirs.snr
    return replace(result, table_cost=cost, table_float_layers=tuple(replay.float_layers))
