"""One HTML file that says how good a quantized model is, and where it could be better."""

import os
from collections.abc import Iterable
from pathlib import Path

from torch import nn

from fxquant.analysis.comparison import Comparison
from fxquant.analysis.deployment import Deployment
from fxquant.analysis.errors import layer_errors
from fxquant.analysis.html_page import render_page
from fxquant.analysis.summary import Summary
from fxquant.analysis.tasks.recognition import Choice
from fxquant.analysis.tasks.task import Names
from fxquant.analysis.work import quantized_share, weight_sizes
from fxquant.convert_deploy import DeployResult
from fxquant.custom_quantizer.preparation import is_prepared, preparation_of
from fxquant.deploy import verify
from fxquant.errors import ConfigError, VerificationError
from fxquant.ptq.calibration import as_batches
from fxquant.ptq.core.inspection import require_quantizing
from fxquant.ptq.core.sample import Recorder, Sample, float_reference
from fxquant.utils.autocast import outside_autocast
from fxquant.utils.batches import run_batch
from fxquant.utils.files import staged
from fxquant.utils.modules import evaluating, unwrap
from fxquant.utils.progress import with_progress
from fxquant.utils.snapshots import snapshot

Exported = DeployResult | str | os.PathLike[str]
_CPU_RUNTIMES = {"ONNXRuntime": "onnxruntime", "ONNX_QNN": "onnxruntime", "OPENVINO": "openvino"}
_SAMPLE_BYTES = 40 << 20  # Of inputs for the analysis by layer: 64 photos.


@outside_autocast
def report(
    float_model: nn.Module,
    model: nn.Module,
    batches: Iterable[object],
    path: str | os.PathLike[str] = "report.html",
    *,
    exported: Exported | None = None,
    runtime: str | None = None,
    task: Choice = None,
    confidence: float | None = None,
    names: Names | None = None,
    title: str | None = None,
    progress: bool = True,
) -> Summary:
    """Compare the quantized ``model`` with ``float_model`` on ``batches``, which should not be the calibration data.

    (input, label) batches give top-1 accuracy. With ``exported``, the result of ``convert_deploy`` or its file, the
    outputs are that file's on ``runtime``, and it is timed and verified. No model is changed.

    A detector's boxes and a segmenter's masks are scored against the float model's, and against labels in the batches.
    ``task`` says how to read the outputs where that is not sure: "yolo", "end-to-end", "detr", "detr-sigmoid",
    "torchvision", "semantic", "none", or a function ``decode(outputs, size)``. Float's boxes count as true from the
    score ``confidence`` on. ``names`` are those of the classes.
    """
    backend, model, path = preparation_of(model).rules.backend.name, require_quantizing(unwrap(model)), Path(path)
    if is_prepared(unwrap(float_model)):
        raise ConfigError("report takes the float model first, and then the quantized one.")
    comparison = Comparison(float_model, task, confidence, names)
    on_target = runtime is not None or backend in _CPU_RUNTIMES
    runtime = runtime or _CPU_RUNTIMES.get(backend, "onnxruntime")
    file = exported.onnx if isinstance(exported, DeployResult) else exported
    deployed = Deployment(float_model, Path(file), runtime) if file else None

    sample, first_batch = _compare(comparison, float_reference(float_model), model, deployed, batches, progress)
    figures: dict[str, object] = {"backend": backend, **comparison.figures(), "verified": None}
    figures |= weight_sizes(model, sample.batches[0])
    figures["quantized_work"] = 100 * quantized_share(model, sample.batches[0])
    notes: list[str] = []
    if deployed and exported:
        figures |= deployed.timings(first_batch) | {"runtime": runtime, "on_target": on_target}
        notes = _verification_notes(model, exported, deployed, first_batch)
        figures["verified"] = not notes
        notes += deployed.notes
        if not on_target:
            notes.insert(
                0, f"The latency is ONNX Runtime's on this CPU, where a graph for {backend} is only simulated."
            )
    errors = layer_errors(model, sample, float_model=float_model, progress=progress)
    figures["worst_layers"] = [layer.name for layer in errors.worst(3)]

    summary = Summary(title or type(unwrap(float_model)).__name__, figures, (*comparison.notes(), *notes), path)
    page = render_page(model, sample, errors, summary, comparison.pictures)
    with staged(path.parent) as folder:
        (folder / path.name).write_text(page, "utf-8", "backslashreplace")
    return summary


def _compare(
    comparison: Comparison,
    reference: nn.Module,
    model: nn.Module,
    deployed: Deployment | None,
    batches: Iterable[object],
    progress: bool,
) -> tuple[Sample, object]:
    """Read ``batches`` once into ``comparison``, and return a sample and the first batch."""
    first = None
    with evaluating(reference), evaluating(model), Recorder(model, reference, None, _SAMPLE_BYTES) as recorder:
        for batch in with_progress(as_batches(batches), "Comparing with float", progress):
            first = snapshot(batch) if first is None else first
            exact = snapshot(run_batch(reference, snapshot(batch)))
            if deployed:
                recorder.keep(batch)
            comparison.add(batch, exact, deployed(batch, exact) if deployed else recorder(model, batch))
    return recorder.sample.required(), first


def _verification_notes(model: nn.Module, exported: Exported, deployed: Deployment, batch: object) -> list[str]:
    """Return what verifying the export has to say, which is nothing if it has passed in full."""
    try:
        known = getattr(exported, "verification", None)
        return list((known or verify(model, exported, deployed.example(batch))).notes)
    except VerificationError as error:
        return [str(error)]
