"""Post-training quantization. Each method is a file here, and the subpackages hold what the methods build on.

- ``pipeline/``: the interface of a step of ``quantize``, and the validation that keeps or undoes it.
- ``data/``: a sample of the calibration data, as batches that can be replayed.
- ``inspection/``: the layers of a running model, with their weights and inputs.
- ``estimates/``: the output error that a range or a smoothing scale would cause.
- ``layerwise/``: fitting layer after layer in closed form, for weight rounding and bias correction.
- ``blockwise/``: fitting block after block by gradient descent, for reconstruction.
"""

from fxquant.ptq.bias_correction import correct_bias
from fxquant.ptq.calibration import calibrate
from fxquant.ptq.equalization import equalize
from fxquant.ptq.pipeline import ranks  # noqa: F401
from fxquant.ptq.range_search import search_ranges
from fxquant.ptq.weight_rounding import round_weights

__all__ = ["calibrate", "correct_bias", "equalize", "round_weights", "search_ranges"]
