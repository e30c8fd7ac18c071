"""``verify``: constants first, then runs on the example, on other values and at other sizes, then the table route."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Protocol, runtime_checkable

import torch
from torch import Tensor, nn

from fxquant.custom_quantizer.record import backend_of, backends_in, is_prepared, record_of
from fxquant.deploy.conditions import Condition
from fxquant.deploy.export import traceable_inputs
from fxquant.deploy.flat import Flat, export_copy, unquantized_copy
from fxquant.deploy.inputs import ExampleCall, bound, entry_point
from fxquant.deploy.interface import Interface, example_inputs_of
from fxquant.deploy.state import with_state
from fxquant.deploy.verification.activations import Outcome
from fxquant.deploy.verification.constants import Constants
from fxquant.deploy.verification.result import Verification
from fxquant.deploy.verification.runs import Runs, described, differs
from fxquant.deploy.verification.simulation import Simulator
from fxquant.deploy.verification.table import table_cost, table_fault
from fxquant.errors import ConfigError, EngineError
from fxquant.nn.parts import standalone
from fxquant.runtime.onnx_files import load_model, model_files, to_ir
from fxquant.utils.metrics import OutputErrors
from fxquant.utils.modules import unwrap

_TABLE_FILES = ("_deploy_model.onnx", "_calibration.cache", "_clip_ranges.json")
_FUSED_BY_ONNXRUNTIME = ("ONNXRuntime", "ONNX_QNN")


@runtime_checkable
class Exported(Protocol):
    """The result of ``convert_deploy``."""

    @property
    def onnx(self) -> Path: ...


def verify(
    model: nn.Module,
    exported: str | os.PathLike[str] | Exported,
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
    path, model = exported.onnx if isinstance(exported, Exported) else Path(exported), standalone(model)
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
) -> Verification:
    """Verify the files at ``path``. ``conditions`` are those that the trace assumed of the dynamic sizes."""
    check_float_model(float_model)
    backend = backend_of(model)
    whole = path.with_stem(path.stem.removesuffix(backend.qdq_suffix))
    if (graph := whole.with_stem(whole.stem + backend.qdq_suffix)).exists():
        path = graph
    proto = load_model(path, external_weights=False)
    file, sizes = to_ir(proto, path.parent), Interface.of(proto).sizes
    call = _named_as(call, [str(each.name) for each in file.graph.inputs], path)
    simulator, unquantized = Simulator(model, call), Flat(unquantized_copy(model), call)
    first = simulator.run(traceable_inputs(unquantized, sizes))
    if len(file.graph.outputs) != len(first.outputs):
        raise differs(path, "it has another number of inputs or outputs")
    constants = Constants(file.graph, simulator.smoothing_scales)
    for step in first.steps:
        if fault := constants.fault(step):
            raise differs(path, described(Outcome(step, fault)))
    stripped, *tables = (path.with_name(path.stem + suffix) for suffix in _TABLE_FILES)
    has_table = backend.table and all(each.exists() for each in (stripped, *tables))
    table_problem = has_table and table_fault(file.graph, stripped, tables)
    weights = len({step.name for step in first.steps if step.round is None})
    # What was measured of a whole model says nothing of a part, a wrapper or another method.
    accuracy = record_of(model).accuracy if is_prepared(model) and call.method in (None, "forward") else None
    result = Verification(weights, 0, held_out_snr_db=dict((accuracy or {}).get("snr_db", {})))
    try:
        optimize = backend.name in _FUSED_BY_ONNXRUNTIME
        runs = Runs(file, whole if whole.exists() else path, optimize, simulator, unquantized, first)
        tensors, outputs = runs.check(first)
    except EngineError as error:
        cause = str(error).split("\n")[0]
        if not any(text in str(error) for text in ("NOT_IMPLEMENTED", "is not a registered", "opset")):
            raise differs(path, cause) from error
        if table_problem:
            raise differs(path, table_problem) from None
        unchecked = ("all that the file computes", *(f"sizes that break {each}" for each in conditions if each.source))
        return replace(result, notes=(f"Only the constants of {path.name} are verified. {cause}",), unchecked=unchecked)
    if table_problem:
        raise differs(path, table_problem)
    simulated, is_stretched = first.outputs, first.inputs is not call.inputs
    del first  # It holds every tensor of the model.
    if is_stretched:
        example = simulator.run(call.inputs)
        try:
            simulated, outputs = example.outputs, runs.check_size(example, sizes, conditions)
        except EngineError as error:
            raise differs(path, f"it fails at the example's sizes: {str(error).splitlines()[0]}") from error
        del example
    runs.try_values()
    runs.try_sizes(sizes, conditions)

    exact = (unquantized if float_model is None else Flat(export_copy(unwrap(float_model)), call)).run(call.inputs)
    errors = _errors(exact, outputs)
    unchecked = (*runs.unchecked, *(f"{name!r} against float, as {why}" for name, why in errors.uncompared.items()))
    if has_table and len(model_files(stripped)) == 1:  # The replay has to fit into one protobuf.
        cost, float_layers = table_cost(exact, simulated, call.inputs, stripped, tables[0])
        result = replace(result, table_cost=cost, table_float_layers=tuple(float_layers))
    elif has_table:
        unchecked += ("the cost of the table route, for a model beyond 2 GB",)
    elif not backend.table and (others := [each for each in backend.writers if each != "qlinear"]):
        unchecked += (f"the files in the format of {', '.join(others)}",)
    reference = "the model with quantization off" if float_model is None else "the float model"
    reference += ", on random input" if is_random else ", on the example"
    measured = replace(result, tensors=tensors, snr_db=errors.by_output, reference=reference)
    return replace(measured, sizes=dict(runs.sizes), unchecked=unchecked)


def _named_as(call: ExampleCall, names: list[str], path: Path) -> ExampleCall:
    """Return the call with the file's names for its inputs, which go by position unless the names are the same."""
    if len(names) != len(call.inputs):
        raise differs(path, "it has another number of inputs or outputs")
    if set(names) == call.inputs.keys():
        return call
    return replace(call, inputs=dict(zip(names, call.inputs.values(), strict=True)))


def _errors(exact: Sequence[Tensor], outputs: dict[str, Tensor]) -> OutputErrors:
    if len(exact) != len(outputs):
        raise ConfigError(f"float_model gives {len(exact)} outputs, and the file {len(outputs)}. Pass the same model.")
    pairs = zip(outputs.items(), exact, strict=True)
    errors = OutputErrors()
    errors.add(
        {name: x.reshape(y.shape) if x.squeeze().shape == y.squeeze().shape else x for (name, y), x in pairs}, outputs
    )
    return errors
