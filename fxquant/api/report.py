"""One HTML file that says how good a quantized model is, and where it could be better."""

import io
import math
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import jinja2
import torch
from ruamel.yaml import YAML
from torch import nn

from fxquant.analysis.charts import error_chart, histograms
from fxquant.analysis.comparison import Comparison
from fxquant.analysis.errors import LayerErrors, layer_errors
from fxquant.analysis.work import quantized_share
from fxquant.api.deployment import Deployment
from fxquant.api.mixed_precision import with_layers
from fxquant.api.verdict import Verdict
from fxquant.custom_quantizer import get_config, get_plan
from fxquant.custom_quantizer.record import is_prepared, record_of
from fxquant.deploy import verify
from fxquant.errors import ConfigError, VerificationError
from fxquant.ptq.calibration import as_batches
from fxquant.ptq.probes import LayerCall, intercepting_layers, require_quantizing
from fxquant.ptq.sample import Recorder, Sample
from fxquant.utils.autocast import outside_autocast
from fxquant.utils.batches import labels_of, run_batch
from fxquant.utils.files import staged
from fxquant.utils.modules import copy_model, evaluating, unwrap
from fxquant.utils.progress import with_progress
from fxquant.utils.snapshots import snapshot
from fxquant.utils.trees import float_tensors

_CPU_RUNTIMES = {"ONNXRuntime": "onnxruntime", "ONNX_QNN": "onnxruntime", "OPENVINO": "openvino"}


@outside_autocast
def report(
    float_model: nn.Module,
    model: nn.Module,
    batches: Iterable[Any],
    path: str | os.PathLike[str] = "report.html",
    *,
    exported: Any = None,
    runtime: str | None = None,
    title: str | None = None,
    progress: bool = True,
) -> Verdict:
    """Compare the quantized ``model`` with ``float_model`` on ``batches``, which should not be the calibration data.

    (input, label) batches give top-1 accuracy. With ``exported``, the result of ``convert_deploy`` or its file, the
    outputs are that file's on ``runtime``, and it is timed and verified. No model is changed.
    """
    backend, model = record_of(model).rules.backend, require_quantizing(unwrap(model))
    if is_prepared(unwrap(float_model)):
        raise ConfigError("report takes the float model first, and then the quantized one.")
    on_target = runtime is not None or backend.name in _CPU_RUNTIMES
    runtime = runtime or _CPU_RUNTIMES.get(backend.name, "onnxruntime")
    deployed = exported and Deployment(float_model, Path(getattr(exported, "onnx", exported)), runtime)
    figures: dict[str, Any] = {"backend": backend.name, "examples": 0, "verified": None}
    comparison, notes = Comparison(), []
    first: list[Any] = []

    reference = copy_model(unwrap(float_model), share_parameters=True)  # Its calls may write to its buffers.
    with evaluating(reference), evaluating(model), Recorder(model, reference, None, Sample([], 40 << 20)) as recorder:
        for batch in with_progress(as_batches(batches), "Comparing with float", progress):
            first[:] = first or [snapshot(batch)]
            exact = snapshot(run_batch(reference, snapshot(batch)))
            if deployed:
                recorder.keep(batch)
            comparison.add(exact, deployed(batch) if deployed else recorder(model, batch), labels_of(batch))
            figures["examples"] += sum(len(torch.atleast_1d(each)) for each in float_tensors(exact)[:1])
    sample = recorder.sample.required()
    figures |= comparison.figures() | _sizes(model, sample)
    figures["quantized_work"] = 100 * quantized_share(model, sample.chunks[0])
    if deployed:
        figures |= deployed.timings(first[0]) | {"runtime": runtime, "on_target": on_target}
        if not on_target:
            notes.append(
                f"The latency is ONNX Runtime's on this CPU, where a graph for {backend.name} is only simulated."
            )
        try:
            outcome = getattr(exported, "verification", None) or verify(model, exported, deployed.example(first[0]))
            figures["verified"] = not outcome.notes
            notes += outcome.notes
        except VerificationError as error:
            figures["verified"] = False
            notes.append(str(error))
    errors = layer_errors(model, sample, float_model=float_model, progress=progress)
    figures["worst_layers"] = [layer.name for layer in errors.worst(3)]
    verdict = Verdict(title or type(unwrap(float_model)).__name__, figures, tuple(notes), Path(path))
    measured = f"on {figures['examples']} examples, " + (
        f"with the exported file on {runtime}" if deployed else "in simulation"
    )
    with staged(Path(path).parent) as folder:
        (folder / Path(path).name).write_text(
            _page(model, sample, errors, verdict, measured), "utf-8", "backslashreplace"
        )
    return verdict


def _sizes(model: nn.Module, sample: Sample) -> dict[str, float]:
    """What the parameters take in float32, and with each quantized weight at its width."""
    saved = {}

    def note(call: LayerCall) -> Any:
        saved[call.parameter.data_ptr()] = call.weight.numel() * (4 - call.holder.weight_fake_quant.bitwidth / 8)
        return call.float_operands()

    with evaluating(model), intercepting_layers(model, note):
        sample.chunks[0](model)
    total = 4 * sum(each.numel() for name, each in model.named_parameters() if "fake_quant" not in name)
    return {"float_weights_mib": total / 2**20, "quantized_weights_mib": max(total - sum(saved.values()), 0) / 2**20}


def _page(model: nn.Module, sample: Sample, errors: LayerErrors, verdict: Verdict, measured: str) -> str:
    plan, worst = get_plan(model), errors.worst(4)
    schemes = {op.name: op for op in plan.ops if op.weight}
    numbers = {layer.name: number for number, layer in enumerate(errors.layers, 1)}
    rows = []
    for name, alone, accumulated, share in errors.rows()[1:]:
        op = schemes.get(name)
        formats = [str(each.scheme) if each else "float" for each in ((op.weight, op.activation) if op else ())]
        rows.append([str(numbers[name]), name, *(formats or ["", ""]), alone, accumulated, share])
    rows += [["", op.name, "float", op.reason or "", "", "", ""] for op in plan.float_ops]
    charts = histograms(model, sample.chunks[:4], [layer.name for layer in worst])
    templates = jinja2.Environment(loader=jinja2.PackageLoader("fxquant", "analysis"), autoescape=True)
    return templates.get_template("report.html.jinja").render(
        title=verdict.title,
        backend=plan.backend,
        measured=measured,
        cards=verdict.cards(),
        notes=verdict.notes,
        chart=error_chart(errors),
        worst=[
            {"number": numbers[x.name], "name": x.name, "share": f"{x.effect:.0%}", "chart": charts[x.name]}
            for x in worst
        ],
        columns=["#", "layer", "weights", "input", *errors.rows()[0][1:]],
        numeric=(0, 4, 5, 6),
        rows=rows,
        **_advice(model, errors),
    )


def _advice(model: nn.Module, errors: LayerErrors) -> dict[str, str]:
    culprits = [layer for layer in errors.worst(3) if layer.effect >= max(0.05, 2 / len(errors.layers))]
    training = "fxquant.ptq_reconstruction, more calibration data, or a short run of QAT"
    if not culprits:
        return {"advice": f"The error is spread evenly, so no single layer is worth leaving in float. Try {training}."}
    share = min(sum(layer.effect for layer in culprits), 0.99)
    writer, text = YAML(typ="safe", pure=True), io.StringIO()
    writer.default_flow_style = False
    writer.dump(with_layers(get_config(model), {layer.name: {"exclude": True} for layer in culprits}), text)
    return {
        "advice": f"Leaving {len(culprits)} of the {len(errors.layers)} layers in float should take off {share:.0%} "
        f"of the error, or {-10 * math.log10(1 - share):.1f} dB. To keep them quantized, try {training}.",
        "config": text.getvalue(),
    }
