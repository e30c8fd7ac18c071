"""What a quantized model's layers are compared with: the same model, with float weights and no rounding.

Fitting replaces weights by ones that lie on their grids. Switching rounding off would count those as exact, so the
weights of the float model are put back, in a copy.
"""

import weakref
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
from torch import nn

from fxquant.nn.weights import Operands
from fxquant.ptq.column_scales import repeat_column_scales
from fxquant.ptq.core.inspection import LayerCall, Survey, base_of, in_float
from fxquant.ptq.core.recorded_batch import RecordedBatch, is_same_result
from fxquant.utils.modules import copy_model, evaluating, unwrap
from fxquant.utils.snapshots import snapshot
from fxquant.utils.trees import float_tensors

_FITTED_NOTE = (
    "The weights have been fitted to their grids, and the error of that is not counted here. "
    "Pass float_model=, the model that they came from."
)
_ON_GRID = 0.05  # Rounding moves other weights by more than 2^-bits of their size, and these by less than this of that.
_float_models: "weakref.WeakKeyDictionary[nn.Module, weakref.ref[nn.Module]]" = weakref.WeakKeyDictionary()


def remember_float_model(model: nn.Module, float_model: nn.Module) -> None:
    """Let the analysis of ``model`` use ``float_model`` for as long as the caller keeps that."""
    _float_models[model] = weakref.ref(float_model)


@dataclass(frozen=True)
class Baseline:
    """``model`` gives the float result when it rounds nothing. ``fitted`` has the operands that replaced its own."""

    model: nn.Module
    fitted: Mapping[str, Operands] = field(default_factory=dict)
    notes: tuple[str, ...] = ()  # For the user, if the weights are fitted and the float ones could not be put back.

    @classmethod
    def of(cls, model: nn.Module, batch: RecordedBatch, float_model: nn.Module | None = None) -> "Baseline":
        """Return ``model`` itself, unless its weights are fitted and the float model is given or remembered."""
        with evaluating(model):
            calls = Survey(model, batch).calls
            if not any(map(_is_fitted, calls)):
                return cls(model)
            if float_model is None and model in _float_models:
                float_model = _float_models[model]()
            if float_model is None or (restored := _with_weights_of(unwrap(float_model), model, batch)) is None:
                return cls(model, notes=(_FITTED_NOTE,))
            uses = Counter(call.name for call in calls)
            return cls(restored, {call.name: call.operands() for call in calls if uses[call.name] == 1})

    def operands(self, call: LayerCall) -> Operands:
        """Return what the quantized model computes with, for a call that the baseline makes."""
        return self.fitted.get(call.name) or call.operands()


def _is_fitted(call: LayerCall) -> bool:
    """Return whether a layer's learned weights lie on their grid already."""
    operands = call.operands()
    if operands.weight_grid is None or not isinstance(base_of(call.parameter), nn.Parameter):
        return False
    weight, bits = call.float_operands().weight, call.quantizer.bitwidth
    return bool((operands.weight - weight).norm() < _ON_GRID * 2.0**-bits * weight.norm())


def _with_weights_of(float_model: nn.Module, model: nn.Module, batch: RecordedBatch) -> nn.Module | None:
    """Return a copy of ``model`` with the tensors of ``float_model``, if it then computes what that does."""
    with torch.inference_mode(False):
        restored, reference = copy_model(model), copy_model(float_model, share_parameters=True)
    own = restored.state_dict(keep_vars=True)
    with evaluating(restored), evaluating(reference):
        for name, tensor in reference.state_dict().items():
            if torch.is_tensor(tensor) and name in own and own[name].shape == tensor.shape:
                own[name].copy_(tensor)
        repeat_column_scales(restored, batch)
        exact = snapshot(float_tensors(batch.run(reference)))
        with in_float(restored):
            return restored if is_same_result([(exact, batch.run(restored))]) else None
