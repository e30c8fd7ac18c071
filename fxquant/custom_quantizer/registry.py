"""Old import path."""

from fxquant.custom_quantizer.backends import BACKENDS, get_backend, register_backend  # noqa: F401
