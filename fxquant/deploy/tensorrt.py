"""TensorRT's table route: a float model, with its ranges as a calibration cache and as MQBench's JSON."""

import json
import shlex
from collections.abc import Iterator, Sequence

import onnx_ir as ir

from fxquant.deploy.axes import Size
from fxquant.deploy.markers import Marker, Role
from fxquant.deploy.strip import Stripped, strip
from fxquant.deploy.table import tensor_grids
from fxquant.deploy.table_gaps import with_gaps
from fxquant.deploy.writers import Job, register_writer
from fxquant.runtime import format_calibration_cache, format_clip_ranges
from fxquant.runtime.profiles import DEFAULT_BATCHES

TABLE_NAMES = "fxquant.table"  # In the float model's metadata: the tensors that its table must list.


@register_writer("tensorrt")
def write_tensorrt(job: Job) -> None:
    sparsity = ["--sparsity=enable"] * any(map(_is_two_of_four, job.marked.markers))
    tail = [*sparsity, *_shape_flags(job.marked.model.graph, job.sizes), f"--saveEngine={job.name}.engine"]
    typing = ["--int8", *["--fp16"] * job.fp16] if job.tensorrt_version.startswith("8") else ["--stronglyTyped"]
    job.commands["qdq"] = shlex.join(["trtexec", f"--onnx={job.name}.onnx", *typing, *tail])
    grids = [marker.grid for marker in job.marked.markers if marker.grid]
    if any(not grid.format.is_integer or grid.block_size for grid in grids) or not any(
        marker.role is Role.ACTIVATION for marker in job.marked.markers
    ):
        return  # A table can only describe INT8 layers.
    marked, gaps = with_gaps(job.marked)
    stripped = strip(marked, highest_code=127)
    scales = {name: grid.scale.item() for name, grid in tensor_grids(stripped).items() if name not in gaps}
    stripped.editor.model.metadata_props[TABLE_NAMES] = json.dumps(list(scales))
    stripped.editor.save(job.path("_deploy_model.onnx"))
    job.write_text("_clip_ranges.json", format_clip_ranges(scales))
    job.write_text("_calibration.cache", format_calibration_cache(scales, job.tensorrt_version))
    if regridded := list(_regridded(stripped)):
        job.notes.append(
            f"Given the table, TensorRT derives other weight scales for {len(regridded)} layers, the first being "
            f"{regridded[0]!r}, as they are not on a per-channel grid that reaches 127. {job.name}.onnx is exact."
        )
    table = [f"--onnx={job.name}_deploy_model.onnx", "--int8", f"--calib={job.name}_calibration.cache"]
    job.commands["table"] = shlex.join(["trtexec", *table, *["--fp16"] * job.fp16, *tail])


def _regridded(stripped: Stripped) -> Iterator[str]:
    for marker in dict.fromkeys(marker for _, marker in stripped.having(Role.WEIGHT)):
        assert marker.grid is not None and marker.value is not None
        codes = marker.grid.codes(marker.value).movedim(marker.grid.axis or 0, 0).flatten(1).abs().amax(1)
        if ((codes != 127) & (codes != 0)).any():
            yield marker.name.removesuffix(".weight")


def _is_two_of_four(marker: Marker) -> bool:
    """Return whether a marker is a weight with at least two zeros in every four input channels."""
    if marker.role is not Role.WEIGHT or marker.value is None or marker.value.dim() < 2 or not marker.value.any():
        return False
    grid = marker.grid
    rows = marker.value.movedim(
        1 if grid is None or grid.axis is None else grid.axis if grid.block_size else 1 - grid.axis, -1
    )
    return rows.shape[-1] % 4 == 0 and bool(((rows.reshape(-1, 4) != 0).sum(1) <= 2).all())


def _shape_flags(graph: ir.Graph, sizes: Sequence[Size]) -> list[str]:
    """A batch gets 1, 8 and 32, and a declared range its ends. Other axes appear by name, for the user to fill in."""
    bounds: dict[tuple[str, int], Sequence[int]] = {}
    for size in sizes:
        if size.high is not None:
            lengths = [size.at_least(each) for each in (1, (size.low + size.high) // 2, size.high)]
            bounds |= dict.fromkeys(size.places, lengths)
        elif any(axis == 0 for _, axis in size.places):
            bounds |= dict.fromkeys(size.places, tuple(size.at_least(each) for each in DEFAULT_BATCHES))
    dynamic = [(str(value.name), value.shape) for value in graph.inputs if value.shape and value.shape.is_dynamic()]
    flags = []
    for index, flag in enumerate(("min", "opt", "max")) if dynamic else ():
        shapes = [
            f"{name}:"
            + "x".join(str(bounds[name, a][index] if (name, a) in bounds else n) for a, n in enumerate(shape))
            for name, shape in dynamic
        ]
        flags.append(f"--{flag}Shapes={','.join(shapes)}")
    return flags
