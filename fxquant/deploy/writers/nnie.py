"""NNIE's float model, and its clip values by node, in MQBench's layout."""

from fxquant.deploy.markers import Role
from fxquant.deploy.passes.upsample import ResizeToUpsamplePass
from fxquant.deploy.writers.float_model import FloatModel
from fxquant.deploy.writers.job import Job, register_writer
from fxquant.errors import ExportError

# NNIE's mapper takes no parameters for these, and for a grouped convolution it wants one for each group.
_UNLISTED = ("Flatten", "Relu", "PRelu", "Sigmoid", "Reshape", "Softmax", "Clip", "GlobalAveragePool", "Mul", "Shape")


@register_writer("nnie")
def write_nnie(job: Job) -> None:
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
    model.save(job.path("_deploy_model.onnx"))
    job.write_json("_gfpq_param_dict.json", {"nnie": {"gfpq_param_dict": table}})
