"""Exporting a prepared model: one export, the passes that rewrite it, a writer for each format, and verification."""

from fxquant.deploy.verification.verify import Verification, verify  # noqa: F401
from fxquant.deploy.writers.job import Job, register_writer  # noqa: F401
