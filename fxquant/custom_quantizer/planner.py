"""Old import path."""

from fxquant.custom_quantizer.planning.graphs import operation_name  # noqa: F401
