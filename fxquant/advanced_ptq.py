"""MQBench's path to reconstruction."""

from fxquant.ptq.reconstruction import ptq_reconstruction

__all__ = ["ptq_reconstruction"]
