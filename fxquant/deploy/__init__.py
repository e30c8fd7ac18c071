"""Exporting a prepared model: one export, the passes that rewrite it, a writer for each format, and verification."""

from fxquant.deploy.verification.verify import Verification, verify
from fxquant.deploy.writers import Job, register_writer

__all__ = ["Job", "Verification", "register_writer", "verify"]
