"""Decides from the table of releases how a build gets its precisions, and prepares the graph for that."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from fxquant.errors import ConfigError, EngineError
from fxquant.runtime.profiles import Profile
from fxquant.runtime.releases import Release
from fxquant.runtime.tables import INT8_MAX, usable_scales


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


def uses_flags(release: Release, library: str, *, has_table: bool, on_dla: bool) -> bool:
    """Return whether the builder chooses precisions by flags and ranges, and not by the types in the graph."""
    if not release.strongly_typed:
        raise EngineError(f"{library} is too old for build_engine. Use TensorRT 10 or later, or build with trtexec.")
    if on_dla and not release.has_dla:
        raise EngineError(
            f"{library} cannot build for the DLA. Build on the Jetson with JetPack's TensorRT, which must be 10.7 or "
            "earlier, or 11.4.1 or later, or drop dla_core."
        )
    if on_dla and release.takes_tables and not has_table:
        raise ConfigError(
            f"With {library}, the DLA takes no Q/DQ model. Give the float <model_name>_deploy_model.onnx and table=."
        )
    return has_table and release.takes_tables


def typed_model(job: BuildJob, scratch: Path) -> tuple[Path, tuple[str, ...]]:
    """Return a model that holds the job's table and its FP16 in its types, and the table's unused names."""
    source, unmatched = job.onnx, tuple[str, ...]()
    # The imports are made only here, since importing onnx takes longer than a small build.
    if job.scales:
        from fxquant.runtime.table_to_graph import write_upgraded

        upgrade = write_upgraded(source, job.scales, scratch / "qdq.onnx")
        source, unmatched = upgrade.path, upgrade.unmatched
    if job.fp16:
        from fxquant.runtime.half_file import in_half

        ranges = {name: INT8_MAX * scale for name, scale in usable_scales(job.scales or {}).items()}
        source = in_half(source, scratch / "fp16.onnx", ranges)
    return source, unmatched


def without_nms_operator(source: Path, scratch: Path) -> Path:
    """Return the model with any NMS that an export has appended as a loop."""
    if b"NonMaxSuppression" not in source.read_bytes():  # This too spares the import.
        return source
    from fxquant.runtime.nms import with_nms_as_loop

    return with_nms_as_loop(source, scratch / "nms.onnx")
