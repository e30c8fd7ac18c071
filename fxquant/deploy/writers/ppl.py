"""PPL's float model and its table, for W8A16 devices and for CUDA."""

from fxquant.deploy.markers import Role
from fxquant.deploy.writers.float_model import FloatModel, bits, ends
from fxquant.deploy.writers.job import Job, register_writer


@register_writer("ppl")
def write_ppl(job: Job) -> None:
    model, table = FloatModel(job.marked), {}
    model.save(job.path("_deploy_model.onnx"))
    for name, grid in (model.tensor_grids() | model.constant_grids(Role.WEIGHT)).items():
        low, high = ends(grid)
        tensors = {"step": grid.scale, "zero_point": grid.zero_point.int(), "min": low, "max": high}
        numbers = {key: each.item() if grid.axis is None else each.tolist() for key, each in tensors.items()}
        table[name] = numbers | {"bit": bits(grid), "type": "biased"}
    job.write_json("_clip_ranges.json", {"ppl": table})


@register_writer("ppl-cuda")
def write_ppl_cuda(job: Job) -> None:
    """Write a line ``name: range`` for each tensor. The file is not JSON, despite its name."""
    model = FloatModel(job.marked, highest_code=127)
    model.save(job.path("_deploy_model.onnx"))
    lines = [f"{name}: {127 * grid.scale.item()!r}\n" for name, grid in model.tensor_grids().items()]
    job.write_text("_clip_ranges.json", "".join(lines))
