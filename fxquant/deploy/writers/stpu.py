"""STPU's float model, and its table in MQBench's layout."""

import math

from fxquant.deploy.markers import Role
from fxquant.deploy.writers.float_model import FloatModel
from fxquant.deploy.writers.job import Job, register_writer
from fxquant.kinds import PRODUCTS, Kind
from fxquant.runtime.operators import kind_of


def _exponent(value: float) -> int:
    """Return the exponent field of ``value`` as a float32."""
    return min(max(math.frexp(value)[1] + 126, 1), 254) if value else 0


@register_writer("stpu")
def write_stpu(job: Job) -> None:
    """Write each range, and each layer's ``emin``: the smallest exponent that its accumulator keeps."""
    model = FloatModel(job.marked, highest_code=127)
    model.save(job.path("_for_stpu.onnx"))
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
