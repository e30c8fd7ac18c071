"""MQBench's path to the switches. Nothing in the package imports it."""

from fxquant.nn.switches import (  # noqa: F401
    disable_all,
    enable_all,
    enable_calibration,
    enable_calibration_quantization,
    enable_calibration_woquantization,
    enable_quantization,
)
