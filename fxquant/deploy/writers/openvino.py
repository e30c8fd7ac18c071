"""OpenVINO's model, with its own FakeQuantize nodes."""

from fxquant.deploy.passes.fake_quantize import FakeQuantizePass
from fxquant.deploy.writers.job import Job, register_writer
from fxquant.runtime.onnx_files import save_model


@register_writer("openvino")
def write_openvino(job: Job) -> None:
    save_model(FakeQuantizePass(job.marked.markers)(job.marked.model.clone()).model, job.path("_deploy_model.onnx"))
