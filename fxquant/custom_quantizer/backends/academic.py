"""The setting of most papers: nothing is folded, and outside NLP the first and last layers keep 8 bits."""

from fxquant.config import QuantizerSettings
from fxquant.custom_quantizer.backends.base import ACTIVATION, Backend
from fxquant.scheme import QuantizeScheme

_WEIGHT = QuantizerSettings(QuantizeScheme(), "MSEObserver", "LearnableFakeQuantize")
ACADEMIC = Backend("Academic", _WEIGHT, ACTIVATION, folds=False, edge_bit=8)
ACADEMIC_NLP = Backend("Academic_NLP", _WEIGHT, ACTIVATION, folds=False)
