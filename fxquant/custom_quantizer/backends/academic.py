"""The setting of most papers: nothing is folded, and the first and last layers keep 8 bits."""

from fxquant.config import QuantizerSettings
from fxquant.custom_quantizer.backends.base import ACTIVATION, Backend
from fxquant.scheme import QuantizeScheme

_WEIGHT = QuantizerSettings(QuantizeScheme(), "MSEObserver", "LearnableFakeQuantize")
BACKEND = Backend("Academic", _WEIGHT, ACTIVATION, folds=False, edge_bit=8)
