"""What a build is asked to do, and how that becomes TensorRT's settings."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

from fxquant.errors import ConfigError, EngineError
from fxquant.runtime.profiles import Profile, complete_profile
from fxquant.runtime.tables import INT8_MAX, unmatched_names, usable_scales

if TYPE_CHECKING:
    from tensorrt import Builder, IBuilderConfig, ILayer, ITensor, ITimingCache


@dataclass(frozen=True)
class Job:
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
    libraries: tuple[str, ...]
    dla_core: int | None
    gpu_fallback: bool


def needs_weak_types(trt: ModuleType, job: Job, library: str) -> bool:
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


def configure(trt: ModuleType, config: IBuilderConfig, job: Job, weakly_typed: bool) -> None:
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


def use_dla(trt: ModuleType, builder: Builder, config: IBuilderConfig, job: Job, inputs: list[ITensor]) -> None:
    """Put on the job's DLA core every layer that can run there."""
    if job.dla_core not in range(builder.num_DLA_cores):
        raise EngineError(f"This machine has {builder.num_DLA_cores} DLA cores. Give a lower dla_core, or drop it.")
    declared = {tensor.name: tuple(tensor.shape) for tensor in inputs}
    for profile in job.profiles:
        for name, bounds in complete_profile(profile, declared).items():
            if len(set(bounds)) > 1:
                raise ConfigError(f"The DLA takes no dynamic shape. Give {name!r} an equal min, opt and max in shapes.")
    config.default_device_type = trt.DeviceType.DLA
    config.DLA_core = job.dla_core
    if job.gpu_fallback:
        config.set_flag(trt.BuilderFlag.GPU_FALLBACK)


def add_profiles(builder: Builder, config: IBuilderConfig, profiles: list[Profile], inputs: list[ITensor]) -> None:
    """Bound the dynamic inputs. A static network gets no profile."""
    declared = {tensor.name: tuple(tensor.shape) for tensor in inputs}
    for given in profiles:
        if bounds := complete_profile(given, declared):
            profile = builder.create_optimization_profile()
            for name, shapes in bounds.items():
                profile.set_shape(name, *shapes)
            config.add_optimization_profile(profile)


def set_ranges(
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


def attach_timings(config: IBuilderConfig, old: bytes) -> ITimingCache | None:
    """Attach and return the timing cache that the build will fill, or None if the library takes none."""
    # Timings that are damaged, or come from another GPU or release, only cost time: start afresh.
    for content in (old, b""):
        cache = config.create_timing_cache(content)
        if cache is not None and config.set_timing_cache(cache, False):
            return cache
    return None
