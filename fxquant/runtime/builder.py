"""The calls into TensorRT. They run in a process of their own, which `build_engine` starts."""

from __future__ import annotations

import faulthandler
import json
import pickle
import sys
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

from fxquant.errors import ConfigError, EngineError, FxquantError
from fxquant.runtime.engine_layers import Record, layers_from_records, onnx_nodes, records_from_log
from fxquant.runtime.loading import load_tensorrt
from fxquant.runtime.profiles import Profile, complete_profile
from fxquant.runtime.report import EngineReport
from fxquant.runtime.tables import INT8_MAX, unmatched_names, usable_scales

if TYPE_CHECKING:
    from tensorrt import Builder, IBuilderConfig, IHostMemory, ILayer, ILogger, ITensor, ITimingCache


@dataclass(frozen=True)
class BuildJob:
    """The checked arguments of `build_engine`. The paths to write are scratch files."""

    onnx: Path
    engine: Path
    scales: dict[str, float] | None
    profiles: list[Profile]
    old_timings: bytes
    new_timings: Path | None
    fp16: bool
    workspace: int | None
    targets: tuple[str, ...]
    library: str | None
    dla_core: int | None
    gpu_fallback: bool


def main(reply: str) -> None:
    """Build the job on standard input, and leave the report or the error in the file ``reply``."""
    faulthandler.enable()
    outcome: EngineReport | FxquantError
    try:
        outcome = _build(pickle.load(sys.stdin.buffer), Path(reply).parent)
    except FxquantError as error:
        outcome = error
    Path(reply).write_bytes(pickle.dumps(outcome))


def _build(job: BuildJob, scratch: Path) -> EngineReport:
    trt = load_tensorrt(job.library)
    library = f"{trt.__name__} {trt.__version__}"
    weakly_typed = _needs_weak_types(trt, job, library)
    source = job.onnx
    unmatched: tuple[str, ...] = ()
    if job.scales and not weakly_typed:
        from fxquant.runtime.table_to_graph import write_upgraded  # Only here, since importing onnx is slow.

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
    _configure(trt, config, job, weakly_typed)
    profiles = [complete_profile(each, {x.name: tuple(x.shape) for x in inputs}) for each in job.profiles]
    for bounds in filter(None, profiles):  # A static network gets no profile.
        profile = builder.create_optimization_profile()
        for name, shapes in bounds.items():
            profile.set_shape(name, *shapes)
        config.add_optimization_profile(profile)
    if job.dla_core is not None:
        _use_dla(trt, builder, config, job, profiles)
    if job.scales and weakly_typed:
        unmatched = _set_ranges(trt, layers, inputs, job.scales)
    timings = _attach_timings(config, job.old_timings) if job.new_timings else None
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


def _needs_weak_types(trt: ModuleType, job: BuildJob, library: str) -> bool:
    """Return whether the job leaves precisions to the builder, which only TensorRT 10 still allows."""
    if not hasattr(trt.NetworkDefinitionCreationFlag, "STRONGLY_TYPED"):
        raise EngineError(f"{library} is too old for build_engine. Use TensorRT 10 or later, or build with trtexec.")
    takes_tables = hasattr(trt.ITensor, "set_dynamic_range")
    if job.dla_core is not None and not takes_tables:
        raise EngineError(
            f"{library} cannot build for the DLA, which needs implicit INT8. "
            "Build on the Jetson with JetPack's TensorRT 10, or drop dla_core."
        )
    if job.fp16 and not hasattr(trt.BuilderFlag, "FP16"):
        raise EngineError(
            f"{library} takes every type from the graph and has no FP16 switch. "
            "Leave out fp16=True, and write FP16 into the ONNX model if you need it."
        )
    return (bool(job.scales) and takes_tables) or job.fp16


def _configure(trt: ModuleType, config: IBuilderConfig, job: BuildJob, weakly_typed: bool) -> None:
    """Set the precision flags, the workspace and the target GPUs."""
    config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED
    if job.workspace is not None:
        config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, job.workspace)
    if weakly_typed:
        config.set_flag(trt.BuilderFlag.INT8)
    if job.fp16:
        config.set_flag(trt.BuilderFlag.FP16)
    if not job.targets:
        return
    if not hasattr(config, "set_compute_capability"):
        raise ConfigError("TensorRT builds for the GPU it runs on. Drop compute_capability, or use 'tensorrt_rtx'.")
    known = {name: value for name, value in trt.ComputeCapability.__members__.items() if name != "NONE"}
    config.num_compute_capabilities = len(job.targets)
    for index, target in enumerate(job.targets):
        if target not in known:
            raise ConfigError(f"TensorRT-RTX cannot build for {target!r}. Choose from: {', '.join(known)}.")
        config.set_compute_capability(known[target], index)


def _set_ranges(
    trt: ModuleType, layers: list[ILayer], inputs: list[ITensor], scales: dict[str, float]
) -> tuple[str, ...]:
    """Give each tensor its range, and return the unused names. Unlike a cache, ranges suit every release."""
    if any(layer.type == trt.LayerType.DEQUANTIZE for layer in layers):
        raise ConfigError("The model has Q/DQ nodes. Drop table=, or give the float <model_name>_deploy_model.onnx.")
    tensors = inputs + [layer.get_output(index) for layer in layers for index in range(layer.num_outputs)]
    unmatched = unmatched_names(scales, {tensor.name for tensor in tensors})
    usable = usable_scales(scales)
    for tensor in tensors:
        if scale := usable.get(tensor.name):
            tensor.set_dynamic_range(-INT8_MAX * scale, INT8_MAX * scale)
    return unmatched


def _attach_timings(config: IBuilderConfig, old: bytes) -> ITimingCache | None:
    """Attach and return the timing cache that the build will fill, or None if the library takes none."""
    # Timings that are damaged, or come from another GPU or release, only cost time: start afresh.
    for content in (old, b""):
        cache = config.create_timing_cache(content)
        if cache is not None and config.set_timing_cache(cache, False):
            return cache
    return None


def _use_dla(trt: ModuleType, builder: Builder, config: IBuilderConfig, job: BuildJob, profiles: list[Profile]) -> None:
    """Put on the job's DLA core every layer that can run there."""
    if job.dla_core not in range(builder.num_DLA_cores):
        raise EngineError(f"This machine has {builder.num_DLA_cores} DLA cores. Give a lower dla_core, or drop it.")
    if dynamic := [name for profile in profiles for name, bounds in profile.items() if len(set(bounds)) > 1]:
        raise ConfigError(f"The DLA takes no dynamic shape. Give {dynamic[0]!r} an equal min, opt and max in shapes.")
    config.default_device_type, config.DLA_core = trt.DeviceType.DLA, job.dla_core
    if job.gpu_fallback:
        config.set_flag(trt.BuilderFlag.GPU_FALLBACK)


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
