"""The calls into TensorRT. They run in a process of their own, which `build_engine` starts."""

from __future__ import annotations

import faulthandler
import json
import pickle
import sys
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

from fxquant.errors import EngineError, FxquantError
from fxquant.runtime.engine_layers import Record, layers_from_records, onnx_nodes, records_from_log
from fxquant.runtime.job import Job, add_profiles, attach_timings, configure, needs_weak_types, set_ranges, use_dla
from fxquant.runtime.loading import first_runtime
from fxquant.runtime.report import EngineReport

if TYPE_CHECKING:
    from tensorrt import IHostMemory, ILogger, ITensor


def main(reply: str) -> None:
    """Build the job on standard input, and leave the report or the error in the file ``reply``."""
    faulthandler.enable()
    outcome: EngineReport | FxquantError
    try:
        outcome = _build(pickle.load(sys.stdin.buffer), Path(reply).parent)
    except FxquantError as error:
        outcome = error
    Path(reply).write_bytes(pickle.dumps(outcome))


def _build(job: Job, scratch: Path) -> EngineReport:
    trt = first_runtime(job.libraries)
    library = f"{trt.__name__} {trt.__version__}"
    weakly_typed = needs_weak_types(trt, job, library)
    source = job.onnx
    unmatched: tuple[str, ...] = ()
    if job.scales and not weakly_typed:
        from fxquant.runtime.upgrade import write_upgraded  # Only here, since importing onnx is slow.

        upgrade = write_upgraded(source, job.scales, scratch / "qdq.onnx")
        source, unmatched = upgrade.path, upgrade.unmatched
    log = _recording_logger(trt)
    builder = trt.Builder(log)
    network = builder.create_network(0 if weakly_typed else 1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, log)
    if not parser.parse_from_file(str(source)):
        errors = [parser.get_error(index) for index in range(parser.num_errors)]
        reasons = [f"{error.node_name()}: {error.desc()}".removeprefix(": ") for error in errors] or log.errors
        raise _failure(f"{library} cannot parse '{job.onnx}'", reasons)
    layers = [network.get_layer(index) for index in range(network.num_layers)]
    inputs = [network.get_input(index) for index in range(network.num_inputs)]

    config = builder.create_builder_config()
    configure(trt, config, job, weakly_typed)
    add_profiles(builder, config, job.profiles, inputs)
    if job.dla_core is not None:
        use_dla(trt, builder, config, job, inputs)
    if job.scales and weakly_typed:
        unmatched = set_ranges(trt, layers, inputs, job.scales)
    timings = attach_timings(config, job.old_timings) if job.new_timings else None
    plan = builder.build_serialized_network(network, config)
    if plan is None:
        raise _failure(f"{library} cannot build '{job.onnx}'", log.errors)
    job.engine.write_bytes(plan)
    if job.new_timings and timings is not None:
        job.new_timings.write_bytes(timings.serialize())

    is_rtx = trt.__name__ == "tensorrt_rtx"
    records = records_from_log(log.layers) if is_rtx else _inspect(trt, log, plan, inputs, job.dla_core)
    if not records:
        # An empty report would read as "nothing runs in float".
        raise EngineError(f"{library} did not list the engine's layers. Install TensorRT 10, 11 or RTX 1.7.")
    products = (trt.LayerType.CONVOLUTION, trt.LayerType.DECONVOLUTION, trt.LayerType.MATRIX_MULTIPLY)
    weighted = [node for layer in layers if layer.type in products for node in onnx_nodes(layer.metadata)]
    return EngineReport(job.engine, layers_from_records(records, weighted), library, unmatched)


def _recording_logger(trt: ModuleType) -> ILogger:
    """Return a logger that keeps the builder's ``errors``, and its list of the engine's ``layers``."""

    class Recorder(trt.ILogger):  # type: ignore[name-defined]
        def __init__(self) -> None:
            trt.ILogger.__init__(self)
            self.errors: list[str] = []
            self.layers = ""

        def log(self, severity: ILogger.Severity, message: str) -> None:
            if int(severity) <= int(trt.ILogger.Severity.ERROR):
                self.errors.append(message)
            elif message.startswith("Layers:"):
                self.layers += message + "\n"

    return Recorder()


def _failure(what: str, reasons: list[str]) -> EngineError:
    # Without a GPU, TensorRT-RTX appends a complaint about the driver to errors that have another cause.
    lines = [line.strip() for reason in reasons for line in reason.splitlines() if line.strip()]
    causes = [line for line in lines if "CUDA error 35" not in line and "CUDA driver" not in line] or lines
    remedy = "Export the model for the Tensorrt backend, and check the operator or setting named above."
    return EngineError("\n".join([f"{what}:", *(f"  {line}" for line in causes[:8]), remedy]))


def _inspect(
    trt: ModuleType, log: ILogger, plan: IHostMemory, inputs: list[ITensor], dla_core: int | None
) -> list[Record]:
    """Return what TensorRT's inspector says of each layer of the engine. This needs a GPU."""
    runtime = trt.Runtime(log)
    if dla_core is not None:
        runtime.DLA_core = dla_core
    if (engine := runtime.deserialize_cuda_engine(plan)) is None:
        raise _failure("TensorRT cannot open the engine it built", log.errors)
    inspector = engine.create_engine_inspector()
    # The inspector may withhold the tensors' formats until it is given concrete shapes.
    dynamic = [tensor.name for tensor in inputs if -1 in tuple(tensor.shape)]
    if dynamic and (context := engine.create_execution_context()) is not None:
        for name in dynamic:
            context.set_input_shape(name, engine.get_tensor_profile_shape(name, 0)[1])
        inspector.execution_context = context
    # Not strict, since metadata may hold raw control characters.
    return json.loads(inspector.get_engine_information(trt.LayerInformationFormat.JSON), strict=False)["Layers"]
