"""The one ONNX export, from which every format is written."""

import io
import json
import logging
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, redirect_stderr
from dataclasses import asdict, dataclass
from pathlib import Path

import onnx_ir as ir
import torch
from onnx_ir.passes.common import NameFixPass
from torch import Tensor, nn

from fxquant.custom_quantizer.backends import Backend
from fxquant.custom_quantizer.preparation import backend_of
from fxquant.deploy.export.attention import Spelling, with_attention
from fxquant.deploy.export.dynamic_axes import DynamicAxes, Size, input_sizes, named_axes, with_lengths
from fxquant.deploy.export.epsilons import optimize
from fxquant.deploy.export.example import ExampleCall, choose_names
from fxquant.deploy.export.flat_model import Flat, ModelFails, attempt, export_copy, plain_modes, unquantized_copy
from fxquant.deploy.export.interface import INTERFACE_KEY, Interface
from fxquant.deploy.export.recurrent import RecurrentLayers
from fxquant.deploy.export.size_conditions import Condition, declared_conditions, enforce, traced_conditions
from fxquant.deploy.export.torchscript import runs_detector, trace_detector
from fxquant.deploy.markers import MarkedModel, Recorder
from fxquant.deploy.passes.cleanup import clean_up
from fxquant.deploy.passes.opset import choose_opset, lower_opset
from fxquant.errors import ConfigError, ExportError, FxquantError
from fxquant.runtime.onnx_files import save_model
from fxquant.utils.exporters import handling_export
from fxquant.utils.trees import named_outputs


@dataclass(frozen=True)
class Export:
    """A marked model. It fails unless the ``enforced`` conditions hold, and takes the ``assumed`` ones on trust."""

    marked: MarkedModel
    interface: Interface
    assumed: list[Condition]
    enforced: list[Condition]


def export_marked(
    model: nn.Module,
    call: ExampleCall,
    *,
    output_names: Sequence[str] | None = None,
    dynamic_axes: DynamicAxes | None = None,
    opset: int | None = None,
    default_opset: int = 0,
    verified: bool = True,
    in_float_for: Backend | None = None,
) -> Export:
    """Export ``model`` in eval mode, with BN folded and a marker for each quantizer. ``model`` is not touched.

    Unless it will be ``verified``, nothing tries the other side of a branch on a size, so the graph fails there.
    A model that was never prepared is exported ``in_float_for`` a backend.
    """
    # Name the outputs, and find the dynamic sizes.
    unquantized = Flat(unquantized_copy(model), call)
    outputs, returned = _named_outputs(unquantized, output_names)
    axes = named_axes(dynamic_axes, call.inputs | outputs)
    state = _state_outputs(call, list(outputs))
    for name, update in state.items():  # State that changes its size in a call has to be dynamic.
        lengths = enumerate(zip(call.inputs[name].shape, outputs[update].shape, strict=False))
        axes[name] = {i: Size(f"{name}_axis_{i}") for i, (old, new) in lengths if old != new} | axes.get(name, {})
    sizes = input_sizes(axes, call.inputs)
    inputs = traceable_inputs(unquantized, sizes)

    # Run the model once to record its markers, and once to trace it.
    backend, flat = in_float_for or backend_of(model), _flat_copy(model, call)
    recorder = Recorder(flat.model)
    if in_float_for is None:
        recorder.record(lambda: flat.run(inputs))
    version = choose_opset(opset, max(default_opset, backend.opset), recorder.markers)
    with recorder.tracing():
        spelling = Spelling.of(backend.rewrites, opset)
        graph, conditions = _to_onnx(unquantized, flat, inputs, list(outputs), sizes, version, spelling)

    # Clean the graph up, and make it fail at the sizes for which nobody will try it.
    labels = {place: size.label for size in sizes for place in size.places}
    labels |= {(name, axis): size.label for name in outputs for axis, size in axes.get(name, {}).items()}
    clean_up(marked := MarkedModel(graph, recorder.markers), labels, backend)
    untried = [each for each in conditions if each.source and not (verified and any(each.violations(sizes, inputs)))]
    enforced = [each for each in untried if not each.follows_from(sizes)]
    enforce(graph, declared_conditions(sizes) + enforced, sizes)
    lower_opset(graph, version, required=opset is not None)

    interface = Interface(state, tuple(sizes), {name: list(x.shape) for name, x in inputs.items()}, returned)
    graph.metadata_props[INTERFACE_KEY] = json.dumps(asdict(interface))
    return Export(marked, interface, [each for each in conditions if each not in untried], enforced)


def export_float(model: nn.Module, call: ExampleCall, path: Path, sizes: Sequence[Size] = ()) -> None:
    """Write a model in float to compare with, cleaned up as an export is. Only its ``sizes`` are dynamic."""
    flat = _flat_copy(model, call, unquantized_copy)
    names = list(_named_outputs(flat, None)[0])
    graph, _ = _to_onnx(flat, flat, traceable_inputs(flat, sizes), names, sizes, 18)
    clean_up(MarkedModel(graph, []), {place: size.label for size in sizes for place in size.places})
    save_model(graph, path)


def _flat_copy(model: nn.Module, call: ExampleCall, copy: Callable[[nn.Module], nn.Module] = export_copy) -> Flat:
    """Return the copy to trace. It must run once before that, so that its recurrent layers note their weights."""
    is_recurrent = any(isinstance(each, nn.RNNBase) for each in model.modules())
    return Flat(copy(model), call, RecurrentLayers() if is_recurrent else None)


def _state_outputs(call: ExampleCall, outputs: Sequence[str]) -> dict[str, str]:
    """Return, for each input that is state, the output that has its next value. Both come last, in one order."""
    names = list(call.inputs)[len(call.argument_names) :]
    return dict(zip(names, outputs[len(outputs) - len(names) :], strict=True))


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


def _to_onnx(
    unquantized: Flat,
    flat: Flat,
    inputs: Mapping[str, Tensor],
    names: list[str],
    sizes: Sequence[Size],
    version: int,
    spelling: Spelling = Spelling.TORCH,
) -> tuple[ir.Model, list[Condition]]:
    """Return the traced graph of ``flat``, and what the trace assumed of the dynamic ``sizes``."""
    is_detector = runs_detector(unquantized, lambda: unquantized.run(inputs))
    try:
        with plain_modes(), _quiet(), handling_export():
            if is_detector:
                model, conditions = trace_detector(flat, inputs, sizes, version), list[Condition]()
            else:
                model, conditions = _export_program(flat, inputs, sizes, version, spelling)
    except FxquantError:
        raise
    except Exception as error:
        cause = str(error.__cause__ or error).strip().split("\n")[0]
        raise ExportError(
            f"torch cannot export the model: {cause}\nIt must be exportable in float too, with no branch on a "
            "tensor's values; export the part before such a step, or drop the dynamic axis that it fixes."
        ) from error
    graph = model.graph
    for values, given in ((graph.inputs, inputs), (graph.outputs, names)):
        for value, name in zip(values, given, strict=False):
            value.name = name
    NameFixPass()(model)  # An input or a buffer may have the name that torch gives a node, such as "mean".
    return model, conditions


def _export_program(
    flat: Flat, inputs: Mapping[str, Tensor], sizes: Sequence[Size], version: int, spelling: Spelling
) -> tuple[ir.Model, list[Condition]]:
    """Return what ``torch.export`` and its ONNX exporter make of a model, and what they assumed of ``sizes``."""
    places = [place for size in sizes for place in size.places]
    shapes = tuple({axis: torch.export.Dim.AUTO for each, axis in places if each == name} for name in inputs)
    example = tuple(tensor.clone() for tensor in inputs.values())
    program = torch.export.export(flat, example, dynamic_shapes=(shapes,), strict=False)
    conditions = traced_conditions(program, list(inputs), sizes)
    program, lowest = with_attention(program, spelling)
    exported = torch.onnx.export(program, opset_version=max(version, lowest, 18), optimize=False, verbose=False)
    assert exported is not None
    optimize(exported, fuses=version >= lowest)
    for name in (exported.exported_program or program).graph_signature.buffers_to_mutate.values():
        raise ExportError(
            f"The model writes into {name.removeprefix('model.')!r}, which the file cannot carry from call to call. "
            "Keep that tensor in a buffer of the model, and nowhere else."
        )
    return exported.model, conditions


@contextmanager
def _quiet() -> Iterator[None]:
    """Silence the exporter, which warns of its own internals and prints the partial graph when it fails."""
    with ExitStack() as stack, warnings.catch_warnings(), redirect_stderr(io.StringIO()):
        warnings.simplefilter("ignore")
        for logger in map(logging.getLogger, ("torch.onnx", "onnxscript", "onnx_ir")):
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.ERROR)
        yield
