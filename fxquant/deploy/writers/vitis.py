"""Vitis's float model, and the scale of each tensor."""

from fxquant.deploy.markers import Role
from fxquant.deploy.writers.float_model import FloatModel
from fxquant.deploy.writers.job import Job, register_writer


@register_writer("vitis")
def write_vitis(job: Job) -> None:
    model = FloatModel(job.marked, highest_code=127)
    model.save(job.path("_deploy_model.onnx"))
    grids = model.tensor_grids() | model.constant_grids(Role.WEIGHT, Role.BIAS)
    job.write_json("_clip_ranges.json", {"vitis": {name: {"scale": grid.scale.item()} for name, grid in grids.items()}})
