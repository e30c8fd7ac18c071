"""Decides where a model is quantized, and puts the quantizers there. Start reading at ``pipeline.py``."""

from fxquant.custom_quantizer.backends import Backend, BackendType, get_backend, register_backend
from fxquant.custom_quantizer.factory import register_fake_quantizer, register_observer
from fxquant.custom_quantizer.preparation import get_config, get_plan

__all__ = [
    "Backend",
    "BackendType",
    "get_backend",
    "get_config",
    "get_plan",
    "register_backend",
    "register_fake_quantizer",
    "register_observer",
]
