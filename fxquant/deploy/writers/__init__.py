"""A writer for each format. A new one is a function with ``@register_writer``, in a file that is imported below."""

from fxquant.deploy.writers import tables, tensorrt  # noqa: F401
from fxquant.deploy.writers.graphs import write_qdq
from fxquant.deploy.writers.job import WRITERS, Job, register_writer

__all__ = ["WRITERS", "Job", "register_writer", "write_qdq"]
