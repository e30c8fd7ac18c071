"""Post-training quantization: a file for each method. ``core/`` has what they share."""

from fxquant.ptq.bias_correction import correct_bias
from fxquant.ptq.calibration import calibrate
from fxquant.ptq.equalization import equalize
from fxquant.ptq.range_search import search_ranges
from fxquant.ptq.weight_rounding import round_weights

__all__ = ["calibrate", "correct_bias", "equalize", "round_weights", "search_ranges"]
