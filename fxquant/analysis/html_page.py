"""The page of a report: its summary, charts, table of layers and advice, filled into ``report.html.jinja``."""

import io
import math

import jinja2
from ruamel.yaml import YAML
from torch import nn

from fxquant.analysis.charts import error_chart, histograms
from fxquant.analysis.errors import LayerErrors
from fxquant.analysis.layer_settings import with_layers
from fxquant.analysis.summary import Summary
from fxquant.custom_quantizer import get_config, get_plan
from fxquant.ptq.data.sample import Sample


def render_page(model: nn.Module, sample: Sample, errors: LayerErrors, summary: Summary) -> str:
    """Return the HTML of a report."""
    runtime = summary.figures.get("runtime")
    how = f"with the exported file on {runtime}" if runtime else "in simulation"
    plan, worst = get_plan(model), errors.worst(4)
    schemes = {op.name: op for op in plan.ops if op.weight}
    numbers = {layer.name: number for number, layer in enumerate(errors.layers, 1)}
    rows = []
    for name, alone, accumulated, share in errors.rows()[1:]:
        op = schemes.get(name)
        formats = [str(each.scheme) if each else "float" for each in ((op.weight, op.activation) if op else ())]
        rows.append([str(numbers[name]), name, *(formats or ["", ""]), alone, accumulated, share])
    rows += [["", op.name, "float", op.reason or "", "", "", ""] for op in plan.float_ops]
    charts = histograms(model, sample.batches[:4], [layer.name for layer in worst])
    templates = jinja2.Environment(loader=jinja2.PackageLoader("fxquant", "analysis"), autoescape=True)
    return templates.get_template("report.html.jinja").render(
        title=summary.title,
        backend=plan.backend,
        measured=f"on {summary.figures['examples']} examples, {how}",
        cards=summary.cards(),
        notes=summary.notes,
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
    """Return what to try next, with a config that leaves the worst layers in float if a few stand out."""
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
