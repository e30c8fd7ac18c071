"""Outputs read as boxes or masks, and scored against the float model's and against labels."""

from fxquant.analysis.tasks.task import Decode, Task

__all__ = ["Decode", "Task"]
