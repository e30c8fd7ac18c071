"""The backends for no runtime in particular, which take any scheme. The academic ones have the setting of papers."""

from fxquant.config import QuantizerSettings
from fxquant.custom_quantizer.backends.base import ACTIVATION, WEIGHT, Backend
from fxquant.custom_quantizer.backends.tensorrt import TENSORRT
from fxquant.fusion_rules import REARRANGING
from fxquant.scheme import QuantizeScheme

QDQ = Backend("QDQ", WEIGHT, ACTIVATION, shares_scale=REARRANGING, residual=TENSORRT.residual, float_weights=True)

_WEIGHT = QuantizerSettings(QuantizeScheme(), "MSEObserver", "LearnableFakeQuantize")
ACADEMIC = Backend("Academic", _WEIGHT, ACTIVATION, folds=False, edge_bit=8, stores_weights=True)
ACADEMIC_NLP = Backend("Academic_NLP", _WEIGHT, ACTIVATION, folds=False, stores_weights=True)
