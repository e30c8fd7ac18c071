"""`build_engine`: from an ONNX file to a TensorRT engine and a report of its precisions."""

import os
import pickle
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from fxquant.errors import ConfigError, EngineError
from fxquant.runtime.build_mode import BuildJob
from fxquant.runtime.engine_header import header_for
from fxquant.runtime.onnx_files import check_outputs, existing_model, load_model
from fxquant.runtime.profiles import Shapes, parse_profiles
from fxquant.runtime.report import EngineReport
from fxquant.runtime.tables import FP16_KEY, read_table, warn_unmatched
from fxquant.utils.files import staged
from fxquant.utils.logger import logger

# Not multiprocessing, which would run the caller's script again. The child imports from the caller's sys.path.
_CHILD = "import sys; sys.path[:] = sys.argv[2:]; from fxquant.runtime.builder import main; main(sys.argv[1])"


def build_engine(
    onnx_path: str | os.PathLike[str],
    engine_path: str | os.PathLike[str],
    *,
    table: str | os.PathLike[str] | None = None,
    shapes: Shapes | Sequence[Shapes] | None = None,
    timing_cache: str | os.PathLike[str] | None = None,
    fp16: bool | None = None,
    workspace: int | None = None,
    compute_capability: str | int | Sequence[str | int] | None = None,
    library: str | None = None,
    dla_core: int | None = None,
    gpu_fallback: bool = True,
    header: bool = True,
) -> EngineReport:
    """Build an engine in a separate process, so that a crash is an `EngineError`. A failure changes no file.

    Args:
        onnx_path: A Q/DQ model or, with ``table``, a float one.
        engine_path: Where the engine goes.
        table: A calibration cache or a clip-range file. A library that takes none gets `table_to_qdq`'s model.
        shapes: ``{input: (min, opt, max)}``, or a list of them for several profiles. An input that is dynamic only
            on its first axis defaults to batches of 1, 8 and 32.
        timing_cache: A file of kernel timings, read if it exists and updated, which speeds up later builds.
        fp16: Whether to run in FP16 what an FP32 file does not quantize. By default, as its export chose. A file that
            holds FP16 is built as it is, whatever this says.
        workspace: The most scratch memory that a layer may use, in bytes. By default, TensorRT's own limit.
        compute_capability: The GPUs to build for, like "SM89", "8.9" or a list. TensorRT-RTX only.
        library: "tensorrt" or "tensorrt_rtx". By default the first that can be imported.
        dla_core: Build for this DLA core of a Jetson. On TensorRT 10 it needs ``table``.
        gpu_fallback: Whether the layers that the DLA cannot run may run on the GPU.
        header: Whether the engine of a model with Ultralytics' metadata starts with that, as Ultralytics expects.
            TensorRT itself reads only an engine without it.
    """
    model, engine = existing_model(onnx_path), Path(engine_path)
    timings = None if timing_cache is None else Path(timing_cache)
    check_outputs([engine, timings] if timings else [engine], [model, Path(table)] if table else [model])
    if workspace is not None and (type(workspace) is not int or workspace <= 0):
        raise ConfigError(f"workspace is {workspace!r}. Give a number of bytes, like 1 << 30 for 1 GiB.")
    if dla_core is None and not gpu_fallback:
        raise ConfigError("gpu_fallback=False is for a DLA build. Give dla_core too, or drop it.")
    if dla_core is not None and (type(dla_core) is not int or dla_core < 0):
        raise ConfigError(f"dla_core is {dla_core!r}. Give the number of a core, like 0.")
    if fp16 not in (None, True, False):
        raise ConfigError(f"fp16 must be True, False or None, not {fp16!r}.")
    scales = None if table is None else read_table(table)
    profiles = parse_profiles(shapes)
    with ExitStack() as stack:
        job = BuildJob(
            onnx=model,
            engine=stack.enter_context(staged(engine.parent)) / engine.name,
            scales=scales,
            profiles=profiles,
            old_timings=timings.read_bytes() if timings and timings.is_file() else b"",
            new_timings=stack.enter_context(staged(timings.parent)) / timings.name if timings else None,
            fp16=(table is not None and _metadata(model).get(FP16_KEY) == "true") if fp16 is None else fp16,
            workspace=workspace,
            targets=_targets(compute_capability),
            library=library,
            dla_core=dla_core,
            gpu_fallback=gpu_fallback,
        )
        report = replace(_run(job), path=engine)
        if header and (start := header_for(_metadata(model), dla_core)):
            job.engine.write_bytes(start + job.engine.read_bytes())
    warn_unmatched(report.unmatched)
    if report.weighted_layers and report.float_weighted_layers == report.weighted_layers:
        logger.warning(
            "No convolution or gemm of '%s' runs quantized. Either '%s' is a float model, or %s has no kernels for its "
            "number format on this GPU.",
            engine,
            model,
            report.library,
        )
    return report


def _metadata(path: Path) -> dict[str, str]:
    return {entry.key: entry.value for entry in load_model(path, external_weights=False).metadata_props}


def _targets(given: str | int | Sequence[str | int] | None) -> tuple[str, ...]:
    """Return TensorRT-RTX's names for GPUs that are given as "sm_89", "8.9", 89 and the like."""
    if given is None:
        return ()
    values = given if isinstance(given, Sequence) and not isinstance(given, str) else [given]
    names = (str(value).upper().replace("_", "").replace(".", "") for value in values)
    return tuple(dict.fromkeys(f"SM{name}" if name.isdigit() else name for name in names))


def _run(job: BuildJob) -> EngineReport:
    """Build the job in a child process, and return its report or raise its error."""
    # The last entry finds this package even if it was imported from a folder that the caller has since left.
    paths = [*map(str, sys.path), str(Path(__file__).parents[2])]
    with tempfile.TemporaryDirectory(prefix="fxquant-") as folder:
        reply = Path(folder) / "reply"
        command = [sys.executable, "-c", _CHILD, str(reply), *paths]
        child = subprocess.run(command, input=pickle.dumps(job), stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
        outcome = pickle.loads(reply.read_bytes()) if reply.is_file() and reply.stat().st_size else None
    output = child.stdout.decode(errors="replace").strip()
    logger.debug("The engine builder printed: %s", output)
    if isinstance(outcome, EngineReport):
        return outcome
    if outcome is not None:
        raise outcome
    code = child.returncode
    cause = signal.strsignal(-code) if code < 0 else f"exit status {code}"
    raise EngineError(
        f"The engine builder crashed on '{job.onnx}' ({cause}), and nothing was written. Check that every Q/DQ "
        f"scale is a constant and that there is enough memory. Its last output:\n{output[-1500:]}"
    )
