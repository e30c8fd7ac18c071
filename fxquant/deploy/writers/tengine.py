"""Tengine's float model, and a line ``name scale zero_point`` for each tensor. One that is not listed gets scale 0."""

from fxquant.deploy.writers.float_model import FloatModel
from fxquant.deploy.writers.job import Job, register_writer
from fxquant.errors import ExportError


@register_writer("tengine")
def write_tengine(job: Job) -> None:
    model = FloatModel(job.marked, highest_code=255)
    model.save(job.path("_for_tengine.onnx"))
    entries = {name: (grid.scale.item(), int(grid.zero_point)) for name, grid in model.tensor_grids().items()}
    for name in entries:
        if len(name.split()) > 1:
            raise ExportError(
                f"Tengine cannot read the tensor name {name!r}. Give inputs and outputs names without spaces."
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
