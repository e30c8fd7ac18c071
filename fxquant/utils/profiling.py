"""MQBench's path to ``profiling``. Nothing in the package imports it."""

from fxquant.analysis.profiling import profiling  # noqa: F401
