"""The formats that are a float model and a table of its grids: SNPE, PPL, Vitis, Tengine, STPU and NNIE."""

import math
from collections.abc import Iterable

import numpy as np
import onnx_ir as ir
from torch import Tensor

from fxquant.deploy.markers import Role
from fxquant.deploy.writers.float_model import FloatModel
from fxquant.deploy.writers.job import Job, register_writer
from fxquant.errors import ExportError
from fxquant.kinds import PRODUCTS, Kind
from fxquant.runtime.editor import Declined, NodePass
from fxquant.runtime.onnx_files import save_model
from fxquant.runtime.operators import kind_of, operand
from fxquant.scheme import Grid

# NNIE's mapper takes no parameters for these, and for a grouped convolution it wants one for each group.
_UNLISTED = ("Flatten", "Relu", "PRelu", "Sigmoid", "Reshape", "Softmax", "Clip", "GlobalAveragePool", "Mul", "Shape")


@register_writer("snpe")
def write_snpe(job: Job) -> None:
    """Write the encodings for ``--quantization_overrides``."""
    model = _write_model(job)
    parts = {"activation_encodings": model.tensor_grids(), "param_encodings": model.constant_grids(Role.WEIGHT)}
    table = {key: {name: _encodings(grid) for name, grid in grids.items()} for key, grids in parts.items()}
    job.write_json("_clip_ranges.json", table)


@register_writer("ppl")
def write_ppl(job: Job) -> None:
    model, table = _write_model(job), {}
    for name, grid in (model.tensor_grids() | model.constant_grids(Role.WEIGHT)).items():
        low, high = _ends(grid)
        tensors = {"step": grid.scale, "zero_point": grid.zero_point.int(), "min": low, "max": high}
        numbers = {key: each.item() if grid.axis is None else each.tolist() for key, each in tensors.items()}
        table[name] = numbers | {"bit": _bits(grid), "type": "biased"}
    job.write_json("_clip_ranges.json", {"ppl": table})


@register_writer("ppl-cuda")
def write_ppl_cuda(job: Job) -> None:
    """Write a line ``name: range`` for each tensor. The file is not JSON, despite its name."""
    model = _write_model(job, highest_code=127)
    lines = [f"{name}: {127 * grid.scale.item()!r}\n" for name, grid in model.tensor_grids().items()]
    job.write_text("_clip_ranges.json", "".join(lines))


@register_writer("vitis")
def write_vitis(job: Job) -> None:
    model = _write_model(job, highest_code=127)
    grids = model.tensor_grids() | model.constant_grids(Role.WEIGHT, Role.BIAS)
    job.write_json("_clip_ranges.json", {"vitis": {name: {"scale": grid.scale.item()} for name, grid in grids.items()}})


@register_writer("tengine")
def write_tengine(job: Job) -> None:
    """Write a line ``name scale zero_point`` for each tensor. Tengine gives scale 0 to one that is not listed."""
    model = _write_model(job, "_for_tengine.onnx", highest_code=255)
    entries = {name: (grid.scale.item(), int(grid.zero_point)) for name, grid in model.tensor_grids().items()}
    if spaced := next((name for name in entries if len(name.split()) > 1), None):
        raise ExportError(
            f"Tengine cannot read the tensor name {spaced!r}. Give inputs and outputs names without spaces."
        )
    for node in model.graph:
        if node.op_type in ("Sigmoid", "HardSigmoid"):  # The gate inside SiLU, say.
            entries.setdefault(str(node.outputs[0].name), (1 / 255, 0))
    job.write_text("_for_tengine.scale", "".join(f"{name} {s!r} {z}\n" for name, (s, z) in entries.items()))
    if missing := [value.name for value in model.float_tensors() if value.name not in entries]:
        job.notes.append(
            f"Tengine needs a range for every tensor, and {len(missing)} have none, the first being {missing[0]!r}. "
            "Quantize their readers with additional_node_name, or export the part of the model before them."
        )


@register_writer("stpu")
def write_stpu(job: Job) -> None:
    """Write, in MQBench's layout, each range and each layer's ``emin``: the least exponent that its sums keep."""
    model = _write_model(job, "_for_stpu.onnx", highest_code=127)
    constants = model.constant_grids(Role.WEIGHT, Role.BIAS)
    largest = {name: 127 * grid.scale.item() for name, grid in (model.tensor_grids() | constants).items()}
    table: dict[str, dict[str, float]] = {n: {"min": -v, "max": v} for n, v in largest.items() if n not in constants}
    for node in model.graph:
        source, weight, bias, *_ = [str(each and each.name) for each in (*node.inputs, None, None, None)]
        result = table.get(str(node.outputs[0].name), {})
        if node.op_type == "Resize" and result:
            result["emin"] = _exponent(result["max"]) - 20
        if weight not in constants or kind_of(node) not in PRODUCTS:
            continue
        table[f"{node.name}_weights"] = {"min": -largest[weight], "max": largest[weight]}
        if bias in constants:
            table[f"{node.name}_bias"] = {"alpha": constants[bias].scale.item(), "zero_point": 0}
        if result and kind_of(node) is Kind.LINEAR:
            result["emin"] = 128
        elif result and kind_of(node) is not Kind.MATMUL and source in largest:
            fan_in = math.prod(node.inputs[1].shape.numpy()[1:])  # type: ignore[union-attr]
            result["emin"] = _exponent(max(fan_in**0.5 * largest[source] * largest[weight], result["max"])) - 10
    job.write_json("_stpu_minmax.json", table)


@register_writer("nnie")
def write_nnie(job: Job) -> None:
    """Write the clip values by node, in MQBench's layout."""
    model = FloatModel(job.marked)
    clips = {value: grid.scale.item() * 2 ** (127 / 16) for value, _, grid in model.marked(Role.ACTIVATION)}
    table, upsamples = {}, 0
    for node in model.graph:
        values = [clips[each] for each in node.inputs if each in clips]
        if values and node.op_type not in _UNLISTED and node.attributes.get_int("group", 1) == 1:
            table[node.name] = values
        if node.op_type == "Resize":
            if values:  # The mapper runs it as an upsampling and a permutation.
                table[f"{node.name}_permute_{upsamples}"] = values
            upsamples += 1
    to_upsample = ResizeToUpsamplePass()
    to_upsample(model.model)
    for node in to_upsample.declined:
        raise ExportError(f"NNIE needs fixed sizes at {node.name!r}. Leave the image axes out of dynamic_axes.")
    save_model(model.model, job.path("_deploy_model.onnx"))
    job.write_json("_gfpq_param_dict.json", {"nnie": {"gfpq_param_dict": table}})


def _write_model(job: Job, suffix: str = "_deploy_model.onnx", highest_code: int | None = None) -> FloatModel:
    model = FloatModel(job.marked, highest_code)
    save_model(model.model, job.path(suffix))
    return model


def _encodings(grid: Grid) -> list[dict[str, float]]:
    """Return an encoding for each channel."""
    columns = zip(*(each.tolist() for each in (*_ends(grid), grid.scale, grid.zero_point)), strict=True)
    return [
        {"bitwidth": _bits(grid), "min": low, "max": high, "scale": scale, "offset": grid.quant_min - int(zero)}
        for low, high, scale, zero in columns
    ]


def _exponent(value: float) -> int:
    """Return the exponent field of ``value`` as a float32."""
    return min(max(math.frexp(value)[1] + 126, 1), 254) if value else 0


def _ends(grid: Grid) -> tuple[Tensor, Tensor]:
    """Return the lowest and the highest value of a grid, in float64."""
    scale, zero_point = grid.scale.double(), grid.zero_point.double()
    return scale * (grid.quant_min - zero_point), scale * (grid.quant_max - zero_point)


def _bits(grid: Grid) -> int:
    """Return the number of bits that the grid's codes need."""
    return (grid.quant_max - grid.quant_min).bit_length()


class ResizeToUpsamplePass(NodePass):
    """Spells Resize as the Upsample of opset 9, the only one that the converters from ONNX to Caffe know.

    Requires fixed sizes on all axes but the batch, whose ratios become the scales. The node keeps its name.
    """

    def select(self, graph: ir.Graph) -> Iterable[ir.Node]:
        return (node for node in graph if node.op_type == "Resize")

    def rewrite(self, node: ir.Node) -> None:
        before, after = operand(node).shape, node.outputs[0].shape
        if not before or not after or not all(isinstance(size, int) for size in (*before[1:], *after[1:])):
            raise Declined("its sizes are not fixed")
        scales = np.array([1, *np.array(after[1:]) / np.array(before[1:])], np.float32)
        mode = node.attributes.get_string("mode", "nearest")
        node.op_type = "Upsample"
        node.attributes.clear()
        node.attributes["mode"] = ir.AttrString("mode", mode)
        node.resize_inputs(2)
        node.replace_input_with(1, self.editor.constant(f"{node.name}.scales", scales))
