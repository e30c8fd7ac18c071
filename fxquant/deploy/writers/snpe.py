"""SNPE's float model, and the encodings for its ``--quantization_overrides``."""

from fxquant.deploy.markers import Role
from fxquant.deploy.writers.float_model import FloatModel, bits, ends
from fxquant.deploy.writers.job import Job, register_writer
from fxquant.scheme import Grid


@register_writer("snpe")
def write_snpe(job: Job) -> None:
    model = FloatModel(job.marked)
    model.save(job.path("_deploy_model.onnx"))
    parts = {"activation_encodings": model.tensor_grids(), "param_encodings": model.constant_grids(Role.WEIGHT)}
    table = {key: {name: _encodings(grid) for name, grid in grids.items()} for key, grids in parts.items()}
    job.write_json("_clip_ranges.json", table)


def _encodings(grid: Grid) -> list[dict[str, float]]:
    """Return an encoding for each channel."""
    columns = zip(*(each.tolist() for each in (*ends(grid), grid.scale, grid.zero_point)), strict=True)
    return [
        {"bitwidth": bits(grid), "min": low, "max": high, "scale": scale, "offset": grid.quant_min - int(zero)}
        for low, high, scale, zero in columns
    ]
