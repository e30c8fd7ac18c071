"""The one ONNX export, from which every format is written."""

import io
import logging
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, redirect_stderr
from dataclasses import dataclass
from pathlib import Path

import onnx_ir as ir
import torch
from torch import Tensor, nn

from fxquant.custom_quantizer.record import backend_of
from fxquant.deploy import interface
from fxquant.deploy.axes import DynamicAxes, Size, input_sizes, named_axes, with_lengths
from fxquant.deploy.conditions import Condition, declared_conditions, enforce, traced_conditions
from fxquant.deploy.flat import Flat, ModelFails, attempt, export_copy, plain_modes, unquantized_copy
from fxquant.deploy.inputs import ExampleCall, choose_names
from fxquant.deploy.markers import MarkedModel, Recorder, Role
from fxquant.deploy.passes.cleanup import clean_up
from fxquant.deploy.passes.opset import choose_opset, lower_opset
from fxquant.deploy.recurrent import RecurrentLayers
from fxquant.deploy.state import growing_axes
from fxquant.errors import ConfigError, ExportError, FxquantError
from fxquant.runtime.onnx_files import save_model
from fxquant.utils.trees import named_outputs


@dataclass(frozen=True)
class Export:
    """A marked model. It fails unless the ``enforced`` conditions hold, and takes the ``assumed`` ones on trust."""

    marked: MarkedModel
    interface: interface.Interface
    assumed: list[Condition]
    enforced: list[Condition]


def export_marked(
    model: nn.Module,
    call: ExampleCall,
    *,
    output_names: Sequence[str] | None = None,
    dynamic_axes: DynamicAxes | None = None,
    opset: int | None = None,
    verified: bool = True,
) -> Export:
    """Export ``model`` in eval mode, with BN folded and a marker for each quantizer. ``model`` is not touched.

    Unless it will be ``verified``, nothing tries the other side of a branch on a size, so the graph fails there.
    """
    unquantized = Flat(unquantized_copy(model), call)
    outputs, returned = _named_outputs(unquantized, output_names)
    axes = named_axes(dynamic_axes, call.inputs | outputs)
    for name, growing in growing_axes(call, list(outputs.values())).items():
        axes[name] = {axis: Size(f"{name}_axis_{axis}") for axis in growing} | axes.get(name, {})
    sizes = input_sizes(axes, call.inputs)
    inputs = traceable_inputs(unquantized, sizes)
    flat = Flat(export_copy(model), call)
    recorder, recurrent = Recorder(flat.model), _recurrent_layers(flat)
    with recorder.intercepting():
        flat.run(inputs)
    if not any(marker.grid is not None and marker.role is not Role.RANGE for marker in recorder.markers):
        raise ExportError("Nothing in the model is quantized. See print(fxquant.get_plan(model)) for the reasons.")
    version = choose_opset(opset, backend_of(model).opset, recorder.markers)
    recorder.unregister_state()
    recorder.start_tracing()
    recurrent.position = 0
    with recorder.intercepting():
        graph, conditions = _to_onnx(flat, inputs, list(outputs), sizes, version)
    marked = MarkedModel(graph, recorder.markers)
    labels = {(name, axis): size.label for name in outputs for axis, size in axes.get(name, {}).items()}
    clean_up(marked, {place: size.label for size in sizes for place in size.places} | labels)
    declared = declared_conditions(sizes)
    untried = [each for each in conditions if each.source and not (verified and any(each.violations(sizes, inputs)))]
    enforced = [each for each in untried if not each.follows_from(sizes)]
    enforce(marked.model, declared + enforced, sizes)
    lower_opset(marked.model, version, required=opset is not None)
    names, updates = list(inputs), list(outputs)[len(outputs) - len(call.written) :]
    state = {names[i]: y for i, y in zip(call.written, updates, strict=True) if names[i] not in call.argument_names}
    shapes = {name: list(x.shape) for name, x in inputs.items()}
    described = interface.Interface(state, tuple(sizes), shapes, returned)
    marked.model.metadata_props[interface.KEY] = described.to_json()
    return Export(marked, described, [each for each in conditions if each not in untried], enforced)


def export_float(model: nn.Module, call: ExampleCall, path: Path) -> None:
    """Write a float model with the example's sizes, to compare with."""
    flat = Flat(export_copy(model), call)
    recurrent = _recurrent_layers(flat)
    names = list(_named_outputs(flat, None)[0])
    recurrent.position = 0
    save_model(_to_onnx(flat, call.inputs, names, [], 18)[0], path)


def _named_outputs(flat: Flat, given: Sequence[str] | None) -> tuple[dict[str, Tensor], int]:
    """Return the example's outputs under their names in the file, and how many the model returns in containers."""
    inputs = flat.call.inputs
    result, written = attempt(lambda: flat.invoke([x.clone() for x in inputs.values()]), inputs)
    returned = named_outputs(result, objects=True)
    defaults = [f"{name}_output" if name in inputs else name for name in returned]
    defaults += [f"{list(inputs)[index]}_next" for index in flat.call.written]
    names = choose_names(given, defaults, "output", fewest=(count := len(named_outputs(result))))
    if clash := set(names) & inputs.keys():
        raise ConfigError(f"{min(clash)!r} names both an input and an output. Choose distinct names.")
    return dict(zip(names, [*returned.values(), *written], strict=True)), count


def traceable_inputs(flat: Flat, sizes: Sequence[Size]) -> dict[str, Tensor]:
    """Return the example with no dynamic size below 2, since torch.export takes 0 and 1 for constants."""
    inputs = flat.call.inputs
    lengths = {size: size.at_least(2) for size in sizes if size.of(inputs) < 2}
    if not lengths:
        return inputs
    failure = None
    # A sum of two short sizes, such as the length of a mask, needs more than they do.
    for stretched in (lengths, *({x: n for x, n in lengths.items() if x is not size} for size in lengths)):
        for candidate in with_lengths(inputs, sizes, stretched):
            try:
                if all(size.of(candidate) >= 2 for size in sizes):
                    flat.run(candidate)
                    return candidate
            except ModelFails as error:
                failure = failure or error.__cause__
    raise ExportError(
        f"The model fails once the dynamic {', '.join(repr(size.label) for size in lengths)} is 2: {failure}\nList all "
        "the axes that must change with it in dynamic_axes, or give an example in which each has a size of 2 or more."
    ) from failure


def _recurrent_layers(flat: Flat) -> RecurrentLayers:
    layers = RecurrentLayers()
    has_some = any(isinstance(each, nn.RNNBase) for each in flat.model.modules())
    flat.context = (lambda: layers) if has_some else nullcontext
    return layers


def _to_onnx(
    flat: Flat, inputs: Mapping[str, Tensor], names: list[str], sizes: Sequence[Size], version: int
) -> tuple[ir.Model, list[Condition]]:
    places = [place for size in sizes for place in size.places]
    shapes = tuple({axis: torch.export.Dim.AUTO for each, axis in places if each == name} for name in inputs)
    try:
        with plain_modes(), _quiet():
            example = tuple(tensor.clone() for tensor in inputs.values())
            program = torch.export.export(flat, example, dynamic_shapes=(shapes,), strict=False)
            conditions = traced_conditions(program, list(inputs), sizes)
            exported = torch.onnx.export(
                program, input_names=list(inputs), output_names=names, opset_version=max(version, 18), verbose=False
            )
    except FxquantError:
        raise
    except Exception as error:
        cause = str(error.__cause__ or error).strip().split("\n")[0]
        raise ExportError(
            f"torch cannot export the model: {cause}\nIt must be exportable in float too, with no branch on a "
            "tensor's values; export the part before such a step, or drop the dynamic axis that it fixes."
        ) from error
    assert exported is not None
    signature = exported.exported_program.graph_signature if exported.exported_program else program.graph_signature
    for name in signature.buffers_to_mutate.values():
        raise ExportError(
            f"The model writes into {name.removeprefix('model.')!r}, which the file cannot carry from call to call. "
            "Keep that tensor in a buffer of the model, and nowhere else."
        )
    return exported.model, conditions


@contextmanager
def _quiet() -> Iterator[None]:
    """The exporter warns of its own internals, and prints the partial graph when it fails."""
    loggers = {logger: logger.level for logger in map(logging.getLogger, ("torch.onnx", "onnxscript", "onnx_ir"))}
    try:
        for logger in loggers:
            logger.setLevel(logging.ERROR)
        with warnings.catch_warnings(), redirect_stderr(io.StringIO()):
            warnings.simplefilter("ignore")
            yield
    finally:
        for logger, level in loggers.items():
            logger.setLevel(level)
