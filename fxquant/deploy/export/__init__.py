"""The one export: `example` describes a call, `state` adds what the model remembers, and `tracing` makes the graph."""

from fxquant.deploy.export.tracing import export_float  # noqa: F401
