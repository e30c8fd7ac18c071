"""Writes the proof beside an export: inputs, the outputs to expect with their limits, and the float model to time."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from fxquant.custom_quantizer.backends import Backend
from fxquant.custom_quantizer.preparation import backend_of
from fxquant.deploy.export.example import ExampleCall
from fxquant.deploy.export.flat_model import Flat, export_copy, unquantized_copy
from fxquant.deploy.export.tracing import Export, export_float
from fxquant.deploy.proof.inputs import Inputs, check_fit, other_sizes
from fxquant.deploy.proof.variations import simulated_variations
from fxquant.deploy.verification.activations import shaped_like
from fxquant.deploy.verification.choices import Choices
from fxquant.deploy.verification.verify import Verification
from fxquant.deploy.writers.job import Job
from fxquant.errors import ExportError
from fxquant.runtime.half import HalfPrecisionPass
from fxquant.runtime.nms import has_nms, remove_nms
from fxquant.runtime.onnx_files import open_model, save_model
from fxquant.runtime.proof.criterion import expected_of, limits
from fxquant.runtime.proof.file import (
    FLOAT_MODEL,
    HALF_MODEL,
    PROOF,
    Arrays,
    Case,
    Manifest,
    Route,
    digests,
    write_proof_file,
)
from fxquant.utils.modules import unwrap


@torch.no_grad()
def write_proof(
    job: Job,
    model: nn.Module,
    call: ExampleCall,
    export: Export,
    given: Sequence[Inputs],
    verification: Verification | None,
    float_model: nn.Module | None,
) -> None:
    """Write the proof's files. They hold the digests of all the others, so nothing may change those afterwards."""
    for index, inputs in enumerate(given[1:]):
        check_fit(inputs, call.inputs, export, f"proof[{index}]")
    backend = backend_of(model)
    routes, runtime = _routes(job, backend), _runtime(backend)
    unquantized = Flat(unquantized_copy(model), call)
    in_float = unquantized if float_model is None else Flat(export_copy(unwrap(float_model)), call)
    recorder = _Recorder(job, routes, Flat(export_copy(model), call), unquantized, in_float)
    resized = other_sizes(unquantized, export, verification.sizes if verification else {})
    cases = [recorder.case(inputs) for inputs in (*given, *resized)]

    notes = []
    if others := [each for each in backend.writers if not each.startswith(("tensorrt", "openvino", "qlinear"))]:
        notes.append(f"No runner reads the files in the format of {', '.join(others)}, so they are not covered.")
    if has_nms(job.path(".onnx")):
        notes.append("The proof builds, checks and times the network without the NMS that is appended to it.")
    floats: dict[str, str] = {}
    try:
        floats = _write_float_models(
            job, model if float_model is None else unwrap(float_model), call, export, in_half=runtime == "tensorrt"
        )
    except ExportError as error:
        notes.append(f"The float model could not be exported to time against: {str(error).splitlines()[0]}")
    job.notes += notes
    files = [name for route in routes.values() for name in (route.model, route.table) if name]
    manifest = Manifest(
        runtime=runtime,
        routes=routes,
        float_model=floats.get(FLOAT_MODEL),
        half_model=floats.get(HALF_MODEL),
        reference="the model with quantization off" if float_model is None else "the float model",
        notes=tuple(notes),
        digests=digests(job.folder, [*files, *floats.values()]),
    )
    write_proof_file(job.path(PROOF), manifest, cases)


class _Recorder:
    """Makes the cases of a proof."""

    def __init__(
        self, job: Job, routes: Mapping[str, Route], simulated: Flat, unquantized: Flat, in_float: Flat
    ) -> None:
        self.simulated, self.unquantized, self.in_float = simulated, unquantized, in_float
        graph = remove_nms(open_model(job.folder / routes["qdq"].model)).graph
        followers = Choices(graph).followers
        self.is_chosen = {str(value.name): value in followers for value in graph.outputs}
        self.has_table = "table" in routes

    def case(self, inputs: Inputs) -> Case:
        simulated, exact = (_arrays(self.is_chosen, each.run(inputs)) for each in (self.simulated, self.in_float))
        variations = self._by_output(simulated, simulated_variations(self.simulated, inputs))
        expected = {name: expected_of(x, variations[name]) for name, x in simulated.items()}
        own = self._limits(expected, {name: [x, *variations[name]] for name, x in simulated.items()})
        table = self._table_limits(inputs, expected, own) if self.has_table else {}
        return Case(_arrays(inputs, inputs.values()), simulated, exact, expected, own, table)

    def _table_limits(self, inputs: Inputs, expected: Arrays, own: Arrays) -> Arrays:
        """Return limits that are wider by the quantization error, as TensorRT chooses which tensors it rounds."""
        unrounded = self._limits(expected, self._by_output(expected, [self.unquantized.run(inputs)]))
        return {name: np.hypot(own[name], unrounded[name]) for name in own}

    def _limits(self, expected: Arrays, runs: Mapping[str, list[np.ndarray]]) -> Arrays:
        return {name: limits(x, runs[name], self.is_chosen[name]) for name, x in expected.items()}

    @staticmethod
    def _by_output(like: Arrays, runs: list[list[Tensor]]) -> dict[str, list[np.ndarray]]:
        return {
            name: [shaped_like(run[index], torch.from_numpy(x)).numpy() for run in runs]
            for index, (name, x) in enumerate(like.items())
        }


def _arrays(names: Iterable[str], tensors: Iterable[Tensor]) -> Arrays:
    return {name: x.detach().contiguous().numpy() for name, x in zip(names, tensors, strict=False)}


def _runtime(backend: Backend) -> str:
    if any(each.startswith("tensorrt") for each in backend.writers):
        return "tensorrt"
    return "openvino" if "openvino" in backend.writers else "onnxruntime"


def _routes(job: Job, backend: Backend) -> dict[str, Route]:
    routes = {"qdq": Route(f"{job.name}{backend.qdq_suffix}.onnx")}
    stripped, table = job.path("_deploy_model.onnx"), job.path("_calibration.cache")
    if _runtime(backend) == "tensorrt" and stripped.exists() and table.exists():
        routes["table"] = Route(stripped.name, table.name)
    if "openvino" in backend.writers:
        routes["fakequantize"] = Route(stripped.name, runtime="openvino")
    if "qlinear" in backend.writers:
        routes["qlinear"] = Route(f"{job.name}.onnx", runtime="onnxruntime")
    return routes


def _write_float_models(job: Job, model: nn.Module, call: ExampleCall, export: Export, in_half: bool) -> dict[str, str]:
    """Write the float model, and maybe its FP16 form. Return the files' names by their suffixes."""
    export_float(model, call, job.path(FLOAT_MODEL), export.interface.sizes)
    if in_half:
        save_model(HalfPrecisionPass()(open_model(job.path(FLOAT_MODEL))).model, job.path(HALF_MODEL))
    return {suffix: job.path(suffix).name for suffix in (FLOAT_MODEL, HALF_MODEL)[: 1 + in_half]}
