"""A writer for each format. A new one is a file here and its name in the import below, which registers it."""

from fxquant.deploy.writers import nnie, openvino, ppl, qlinear, snpe, stpu, tengine, tensorrt, vitis  # noqa: F401
from fxquant.deploy.writers.job import WRITERS, Job, register_writer
from fxquant.deploy.writers.qdq import write_qdq

__all__ = ["WRITERS", "Job", "register_writer", "write_qdq"]
