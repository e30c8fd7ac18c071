"""Comparing exported files with the simulation, layer by layer and whole, and with float."""

from fxquant.deploy.verification.result import Verification
from fxquant.deploy.verification.verify import verify, verify_call

__all__ = ["Verification", "verify", "verify_call"]
