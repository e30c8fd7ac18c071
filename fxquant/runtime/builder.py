"""The calls into TensorRT. They run in a process of their own, which `build_engine` starts."""

from __future__ import annotations

import faulthandler
import json
import pickle
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fxquant.errors import ConfigError, EngineError, FxquantError
from fxquant.runtime.build_mode import BuildJob, typed_model, uses_flags, without_nms_operator
from fxquant.runtime.engine_layers import Record, layers_from_records, onnx_nodes, records_from_log
from fxquant.runtime.loading import load_plugins, load_tensorrt
from fxquant.runtime.profiles import DEFAULT_BATCHES, Profile, complete_profile
from fxquant.runtime.releases import RTX, release_of
from fxquant.runtime.report import EngineReport
from fxquant.runtime.tables import INT8_MAX, unmatched_names, usable_scales

if TYPE_CHECKING:  # `main` binds the name to the library that the job asks for. mypy reads TensorRT 10's stubs.
    import tensorrt as trt


@dataclass
class _Messages:
    """What the builder has logged: its ``errors``, and its list of the engine's ``layers``."""

    errors: list[str] = field(default_factory=list)
    layers: str = ""


def main(reply: str) -> None:
    """Build the job on standard input, and leave the report or the error in the file ``reply``."""
    faulthandler.enable()
    outcome: EngineReport | FxquantError
    try:
        job: BuildJob = pickle.load(sys.stdin.buffer)
        globals()["trt"] = load_tensorrt(job.library)
        outcome = _build(job, Path(reply).parent)
    except FxquantError as error:
        outcome = error
    Path(reply).write_bytes(pickle.dumps(outcome))


def _build(job: BuildJob, scratch: Path) -> EngineReport:
    library = f"{trt.__name__} {trt.__version__}"
    release = RTX if trt.__name__ == "tensorrt_rtx" else release_of(trt.__version__)
    on_dla = job.dla_core is not None
    weakly_typed = uses_flags(release, library, has_table=bool(job.scales), on_dla=on_dla)
    source, unmatched = (job.onnx, ()) if weakly_typed else typed_model(job, scratch)
    source = source if release.has_nms else without_nms_operator(source, scratch)
    log = _recording_logger(logged := _Messages())
    load_plugins(trt, log)
    builder = trt.Builder(log)
    network = builder.create_network(0 if weakly_typed else 1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    config = builder.create_builder_config()
    _configure(config, job, weakly_typed)
    if job.dla_core is not None:
        _use_dla(builder, config, job.dla_core, job.gpu_fallback)
    parser = trt.OnnxParser(network, log)
    if on_dla and not weakly_typed:
        parser.set_flag(trt.OnnxParserFlag.__members__["ADJUST_FOR_DLA"])  # It is newer than the stubs.
    if not parser.parse_from_file(str(source)):
        errors = [parser.get_error(index) for index in range(parser.num_errors)]
        reasons = [f"{error.node_name()}: {error.desc()}".removeprefix(": ") for error in errors] or logged.errors
        raise _failure(f"{library} cannot parse '{job.onnx}'", reasons)
    layers = [network.get_layer(index) for index in range(network.num_layers)]
    inputs = [network.get_input(index) for index in range(network.num_inputs)]

    batches = (1, 1, 1) if on_dla else DEFAULT_BATCHES
    profiles = [complete_profile(each, {x.name: _sizes(x) for x in inputs}, batches) for each in job.profiles]
    if on_dla:
        _require_fixed_shapes(profiles)
    for bounds in filter(None, profiles):  # A static network gets no profile.
        profile = builder.create_optimization_profile()
        for name, shapes in bounds.items():
            profile.set_shape(name, *(trt.Dims(list(shape)) for shape in shapes))
        config.add_optimization_profile(profile)
    if job.scales and weakly_typed:
        unmatched = _set_ranges(layers, inputs, job.scales)
    timings = _attach_timings(config, job.old_timings) if job.new_timings else None
    plan = builder.build_serialized_network(network, config)
    if plan is None:
        raise _failure(f"{library} cannot build '{job.onnx}'", logged.errors)
    job.engine.write_bytes(plan)
    if job.new_timings and timings is not None:
        job.new_timings.write_bytes(timings.serialize())

    records = records_from_log(logged.layers) if release is RTX else _inspect(log, logged, plan, inputs, job.dla_core)
    if not records:
        # An empty report would read as "nothing runs in float".
        raise EngineError(f"{library} did not list the engine's layers. Install TensorRT 10, 11 or RTX 1.7.")
    products = (trt.LayerType.CONVOLUTION, trt.LayerType.DECONVOLUTION, trt.LayerType.MATRIX_MULTIPLY)
    weighted = [node for layer in layers if layer.type in products for node in onnx_nodes(layer.metadata)]
    return EngineReport(job.engine, layers_from_records(records, weighted), library, unmatched)


def _sizes(tensor: trt.ITensor) -> tuple[int, ...]:
    return tuple(tensor.shape[axis] for axis in range(len(tensor.shape)))


def _configure(config: trt.IBuilderConfig, job: BuildJob, weakly_typed: bool) -> None:
    """Set the precision flags, the workspace and the target GPUs."""
    config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED
    if job.workspace is not None:
        config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, job.workspace)
    if weakly_typed:
        config.set_flag(trt.BuilderFlag.INT8)
    if weakly_typed and job.fp16:
        config.set_flag(trt.BuilderFlag.FP16)
    if job.targets:
        _set_targets(trt, config, job.targets)


def _set_targets(rtx: Any, config: Any, targets: tuple[str, ...]) -> None:
    """Choose the GPUs to build for. Only TensorRT-RTX can, and it has no stubs."""
    if not hasattr(config, "set_compute_capability"):
        raise ConfigError("TensorRT builds for the GPU it runs on. Drop compute_capability, or use 'tensorrt_rtx'.")
    known = {name: value for name, value in rtx.ComputeCapability.__members__.items() if name != "NONE"}
    config.num_compute_capabilities = len(targets)
    for index, target in enumerate(targets):
        if target not in known:
            raise ConfigError(f"TensorRT-RTX cannot build for {target!r}. Choose from: {', '.join(known)}.")
        config.set_compute_capability(known[target], index)


def _set_ranges(layers: list[trt.ILayer], inputs: list[trt.ITensor], scales: dict[str, float]) -> tuple[str, ...]:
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


def _attach_timings(config: trt.IBuilderConfig, old: bytes) -> trt.ITimingCache | None:
    """Attach and return the timing cache that the build will fill, or None if the library takes none."""
    # Timings that are damaged, or come from another GPU or release, only cost time: start afresh.
    for content in (old, b""):
        cache = config.create_timing_cache(content)
        if cache is not None and config.set_timing_cache(cache, False):
            return cache
    return None


def _use_dla(builder: trt.Builder, config: trt.IBuilderConfig, core: int, gpu_fallback: bool) -> None:
    """Put on a DLA core every layer that can run there."""
    if core not in range(builder.num_DLA_cores):
        raise EngineError(f"This machine has {builder.num_DLA_cores} DLA cores. Give a lower dla_core, or drop it.")
    config.default_device_type, config.DLA_core = trt.DeviceType.DLA, core
    if gpu_fallback:
        config.set_flag(trt.BuilderFlag.GPU_FALLBACK)


def _require_fixed_shapes(profiles: list[Profile]) -> None:
    if dynamic := [name for profile in profiles for name, bounds in profile.items() if len(set(bounds)) > 1]:
        raise ConfigError(f"The DLA takes no dynamic shape. Give {dynamic[0]!r} an equal min, opt and max in shapes.")


def _recording_logger(logged: _Messages) -> trt.ILogger:
    """Return a logger that fills ``logged``."""

    class Recorder(trt.ILogger):
        def log(self, severity: trt.ILogger.Severity, message: str) -> None:
            if int(severity) <= int(trt.ILogger.Severity.ERROR):
                logged.errors.append(message)
            elif message.startswith("Layers:"):
                logged.layers += message + "\n"

    return Recorder()


def _failure(what: str, reasons: list[str]) -> EngineError:
    # Without a GPU, TensorRT-RTX appends a complaint about the driver to errors that have another cause.
    lines = [line.strip() for reason in reasons for line in reason.splitlines() if line.strip()]
    causes = [line for line in lines if "CUDA error 35" not in line and "CUDA driver" not in line] or lines
    remedy = "Export the model for the Tensorrt backend, and check the operator or setting named above."
    return EngineError("\n".join([f"{what}:", *(f"  {line}" for line in causes[:8]), remedy]))


def _inspect(
    log: trt.ILogger, logged: _Messages, plan: trt.IHostMemory, inputs: list[trt.ITensor], dla_core: int | None
) -> list[Record]:
    """Return what TensorRT's inspector says of each layer of the engine. This needs a GPU."""
    runtime = trt.Runtime(log)
    if dla_core is not None:
        runtime.DLA_core = dla_core
    if (engine := runtime.deserialize_cuda_engine(plan)) is None:
        raise _failure("TensorRT cannot open the engine it built", logged.errors)
    inspector = engine.create_engine_inspector()
    # The inspector may withhold the tensors' formats until it is given concrete shapes.
    dynamic = [tensor.name for tensor in inputs if -1 in _sizes(tensor)]
    if dynamic and (context := engine.create_execution_context()) is not None:
        for name in dynamic:
            context.set_input_shape(name, engine.get_tensor_profile_shape(name, 0)[1])
        inspector.execution_context = context
    # Not strict, since metadata may hold raw control characters.
    return json.loads(inspector.get_engine_information(trt.LayerInformationFormat.JSON), strict=False)["Layers"]
