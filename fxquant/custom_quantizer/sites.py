"""Old import path."""

from fxquant.custom_quantizer.call_sites import Site, Sites  # noqa: F401
