"""The page of a report: its summary, charts, table of layers and advice, filled into ``report.html.jinja``."""

import base64
import io
import math
import warnings
from collections.abc import Sequence
from typing import Any

import jinja2
import torch
from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter
from ruamel.yaml import YAML
from ruamel.yaml.representer import RepresenterError
from torch import Tensor, nn

from fxquant.analysis.errors import LayerErrors
from fxquant.analysis.precision import with_layers
from fxquant.analysis.summary import Summary
from fxquant.analysis.tasks.pictures import Picture
from fxquant.custom_quantizer import get_config, get_plan
from fxquant.ptq.core.inspection import RunningProduct, intercepting_products, unrounded_activations
from fxquant.ptq.core.recorded_batch import RecordedBatch
from fxquant.ptq.core.sample import Sample
from fxquant.scheme import Grid
from fxquant.utils.modules import evaluating

_BLUE, _RED, _GREY = "#2563eb", "#dc2626", "#94a3b8"
_STYLE: Any = {
    "svg.fonttype": "none",
    "text.parse_math": False,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
}


def render_page(
    model: nn.Module, sample: Sample, errors: LayerErrors, summary: Summary, pictures: Sequence[Picture]
) -> str:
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
        cards=summary.rows(),
        notes=summary.notes,
        pictures=pictures,
        chart=error_chart(errors),
        worst=[(numbers[x.name], x.name, f"{x.effect:.0%}", charts[x.name]) for x in worst],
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
    try:
        writer.dump(with_layers(get_config(model), {layer.name: {"exclude": True} for layer in culprits}), text)
    except RepresenterError:  # No file can hold this config, so the page offers none.
        text = io.StringIO()
    return {
        "advice": f"Leaving {len(culprits)} of the {len(errors.layers)} layers in float should take off {share:.0%} "
        f"of the error, or {-10 * math.log10(1 - share):.1f} dB. To keep them quantized, try {training}.",
        "config": text.getvalue(),
    }


def _url(figure: Figure) -> str:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # The browser draws the text.
        figure.savefig(svg := io.BytesIO(), format="svg", metadata={"Date": None, "Creator": None})
    return "data:image/svg+xml;base64," + base64.b64encode(svg.getvalue()).decode()


@rc_context(_STYLE)
def error_chart(errors: LayerErrors) -> str:
    """Return a chart of each layer's share of the output error, and of its signal to noise."""
    figure, numbers = Figure((10, 4.4), layout="constrained"), range(1, len(errors.layers) + 1)
    top, bottom = figure.subplots(2, sharex=True)
    top.vlines(
        numbers, 0, [each.effect for each in errors.layers], _RED, linewidth=min(8, max(1, 400 / (len(numbers) or 1)))
    )
    for layer in errors.worst(3):
        number = errors.layers.index(layer) + 1
        top.annotate(str(number), (number, layer.effect), (0, 2), textcoords="offset points", ha="center")
    top.set(ylabel="share of output error", ylim=(0, 1.15 * max((x.effect for x in errors.layers), default=0) or 1))
    top.yaxis.set_major_formatter(PercentFormatter(1, 0))
    for kind, colour in (("alone", _GREY), ("accumulated", _BLUE)):
        values = [getattr(each, kind).snr for each in errors.layers]
        bottom.plot(
            numbers, [v if math.isfinite(v) else math.nan for v in values], ".-", c=colour, label=kind, ms=3, lw=1
        )
    bottom.set(xlabel="layer number, as in the table below", ylabel="signal to noise, dB")
    bottom.xaxis.set_major_locator(MaxNLocator(integer=True))
    bottom.legend(frameon=False, ncols=2, loc="lower right", bbox_to_anchor=(1, 0.95))
    return _url(figure)


@rc_context(_STYLE)
def histograms(model: nn.Module, batches: Sequence[RecordedBatch], names: Sequence[str]) -> dict[str, str]:
    """Return a chart for each named layer: its input and weights in steps of their grids, and where these clip."""
    found: dict[str, dict[str, tuple[list[Tensor], Grid]]] = {name: {} for name in names}

    def note(product: RunningProduct) -> Tensor:
        call = product.call
        if (parts := found.get(call.layer.owner)) is not None:
            tensors = {"input": (product.input, None if call.source is None else call.source.grid())}
            if "weights" not in parts:
                tensors["weights"] = call.float_operands().weight, call.operands().weight_grid
            for title, (x, grid) in tensors.items():
                if grid is not None:
                    grid = grid.in_blocks(x)
                    steps = (x / grid.broadcast(x.dim())[0]).float().reshape(-1).cpu()
                    kept = torch.cat([steps[:: len(steps) // 250_000 * 2 + 1], torch.stack(steps.aminmax())])
                    parts.setdefault(title, ([], grid))[0].append(kept)
        return product.run()

    with evaluating(model), unrounded_activations(model), intercepting_products(model, note):
        for batch in batches:
            batch.run(model)
    charts = {}
    for name, parts in found.items():
        figure = Figure((10, 1.9), layout="constrained")
        for axes, (title, (values, grid)) in zip(figure.subplots(1, 2), parts.items(), strict=False):
            low, high = grid.quant_min - grid.zero_point, grid.quant_max - grid.zero_point
            ends, steps = (low.min().item(), high.max().item()), torch.cat(values).nan_to_num(0, 0, 0)
            counts, edges = steps.histogram(
                128, range=(min(ends[0], steps.min().item()), max(ends[1], steps.max().item()))
            )
            axes.stairs(counts, edges, fill=True, color=_BLUE)
            for end in ends:
                axes.axvline(end, color=_RED, linestyle="--", linewidth=1)
            axes.set(yscale="log", xlabel=f"{title}, in steps", yticks=[])
            axes.minorticks_off()
        charts[name] = _url(figure)
    return charts
