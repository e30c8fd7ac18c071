"""The model with QLinear operators, which ONNX Runtime itself makes from the Q/DQ graph."""

from fxquant.deploy.writers.job import Job, register_writer
from fxquant.runtime.runners.on_onnxruntime import save_fused


@register_writer("qlinear")
def write_qlinear(job: Job) -> None:
    save_fused(job.path("_qdq.onnx"), job.path(".onnx"))
