"""TensorRT's two routes: the Q/DQ graph, and a float model with its ranges as a cache and as MQBench's JSON."""

import json
from collections.abc import Iterator

from fxquant.deploy.markers import MarkedModel, Role
from fxquant.deploy.passes.table_gaps import TableGapsPass
from fxquant.deploy.writers import trtexec
from fxquant.deploy.writers.float_model import FloatModel
from fxquant.deploy.writers.job import Job, register_writer
from fxquant.deploy.writers.table_edges import edge_scales
from fxquant.errors import ExportError
from fxquant.runtime.onnx_files import save_model
from fxquant.runtime.operators import suppresses_boxes
from fxquant.runtime.releases import RELEASES
from fxquant.runtime.tables import FP16_KEY, format_calibration_cache, format_clip_ranges
from fxquant.scheme import Grid

TABLE_NAMES = "fxquant.table"  # In the float model's metadata: the tensors that its table must list.


@register_writer("tensorrt")
def write_tensorrt(job: Job) -> None:
    """Add the Q/DQ route's command, and the table route's files and command if the model and the release take it."""
    write_qdq_route(job)
    write_table_route(job)


def write_qdq_route(job: Job, on_dla: bool = False) -> None:
    """Check that the release reads the Q/DQ graph, and add the command that builds it."""
    _check_numbers(job)
    job.commands["qdq"] = trtexec.qdq_command(job, on_dla)
    if (opset := job.marked.model.opset_imports[""]) > job.release.highest_opset:
        job.notes.append(
            f"The files have opset {opset}, and TensorRT {job.tensorrt_version} knows none after "
            f"{job.release.highest_opset}. It refuses the operators that are newer."
        )
    if suppresses_boxes(job.marked.model.graph):
        job.notes.append(
            "The model's post-processing has sizes that depend on the data. TensorRT-RTX cannot build that, and "
            "TensorRT may not. For an engine, export the network up to its boxes and scores, with nms=fxquant.NMS(...)."
        )
    if not on_dla and (labels := [repr(size.label) for size in trtexec.unbounded_sizes(job)]):
        job.notes.append(
            f"An engine needs bounds for {' and '.join(labels)}, so the commands keep the example's size. To build for "
            "a range, edit their shapes, or give dynamic_axes a torch.export.Dim that has a min and a max."
        )


register_writer("tensorrt_qdq")(write_qdq_route)


def _check_numbers(job: Job) -> None:
    """Raise if a tensor is quantized to a type that the release cannot read."""
    for marker in job.marked.markers:
        if marker.grid and marker.role is not Role.RANGE and (number := _type(marker.grid)) not in job.release.numbers:
            first = next((".".join(map(str, row.since[:2])) for row in RELEASES if number in row.numbers), None)
            later = f"Export with a tensorrt_version of '{first}' or later, or 'rtx', or else q" if first else "Q"
            raise ExportError(
                f"{marker.name!r} is {number.upper()}, which TensorRT {job.tensorrt_version} cannot read. "
                f"{later}uantize the model to {' or '.join(job.release.numbers).upper()}."
            )


def _type(grid: Grid) -> str:
    """Return the name that a grid's number type has in the table of releases."""
    return str(grid.format.onnx_type(grid)).lower() if grid.format.is_integer else grid.number


def write_table_route(job: Job, on_dla: bool = False) -> None:
    """Write the float model and its two tables, and add their command, unless the model or the release takes none."""
    markers = job.marked.markers
    is_integer = all(each.grid.format.is_integer and not each.grid.block_size for each in markers if each.grid)
    if not job.release.takes_tables or not is_integer or not any(each.role is Role.ACTIVATION for each in markers):
        return  # A table can only describe INT8 layers.
    marked, make_gaps = MarkedModel(job.marked.model.clone(), markers), TableGapsPass(markers)
    make_gaps(marked.model)
    gaps = {value.name for value in make_gaps.gaps}
    model = FloatModel(marked, highest_code=127)
    scales = {name: grid.scale.item() for name, grid in model.tensor_grids().items() if name not in gaps}
    observed = {name: grid.scale.item() for name, grid in model.followed.items()}
    scales |= {name: scale for name, scale in edge_scales(model.graph, scales, observed).items() if name not in gaps}
    model.model.metadata_props[TABLE_NAMES] = json.dumps(list(scales))
    model.model.metadata_props[FP16_KEY] = json.dumps(job.fp16)
    save_model(model.model, job.path("_deploy_model.onnx"))
    job.write_text("_clip_ranges.json", format_clip_ranges(scales))
    job.write_text("_calibration.cache", format_calibration_cache(scales, job.tensorrt_version))
    if rescaled := list(_rescaled_layers(model)):
        job.notes.append(
            f"Given the table, TensorRT derives other weight scales for {len(rescaled)} layers, the first being "
            f"{rescaled[0]!r}, as they are not on a per-channel grid that reaches 127. {job.name}.onnx is exact."
        )
    job.commands["table"] = trtexec.table_command(job, on_dla)


def _rescaled_layers(model: FloatModel) -> Iterator[str]:
    """Yield the layers for which TensorRT's per-channel min-max gives other weight scales than the trained ones."""
    for marker, grid in {marker: grid for _, marker, grid in model.marked(Role.WEIGHT)}.items():
        assert marker.value is not None
        codes = grid.codes(marker.value).movedim(grid.axis or 0, 0).flatten(1).abs().amax(1)
        if ((codes != 127) & (codes != 0)).any():
            yield marker.name.removesuffix(".weight")
