"""Prepares a prepared model once more, in place, so that it is laid out as a freshly prepared one would be."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from torch import fx, nn

from fxquant.config import Config
from fxquant.custom_quantizer.backends import Backend
from fxquant.custom_quantizer.preparation import Preparation, preparation_of
from fxquant.custom_quantizer.uncalibrated import after_loading
from fxquant.errors import ConfigError
from fxquant.graph.sync.mixins import TracedModule
from fxquant.graph.tracing.graph_modules import GRAPH_STATE
from fxquant.graph.tracing.tracer import CONSTANT
from fxquant.nn import QuantizedLayer
from fxquant.utils.modules import is_inserted, retract

_CAPTURE_STATE = ("_live", "_link", "_sites_path", "_graph_root")
_LAYER_CHILDREN = ("weight_fake_quant", "sites")
_LAYER_STATE = ("bn", "fused_activation", "sites", "output_axis", "bias_bit", "owner", "folds_batch_statistics")


@dataclass(frozen=True)
class Preparer:
    """The function that prepares a model in place, and those of its arguments that are code, which are not saved."""

    function: Callable[[nn.Module, Backend, Config, fx.Tracer | None, bool], None]
    passes: tuple[Callable[..., object], ...] = ()
    tracer: fx.Tracer | None = None

    def prepare_again(self, model: nn.Module, earlier: Preparation | None = None, config: Config | None = None) -> None:
        """Replace all quantizers of ``model`` by new ones without ranges. Its own modules and tensors stay."""
        earlier = earlier or preparation_of(model)
        config = config or earlier.rules.config
        if earlier.custom_code and not (self.passes or self.tracer):
            raise ConfigError(
                f"The model has to be prepared anew, and its {' and '.join(earlier.custom_code)} did not survive "
                "pickling. Pass it between processes with fxquant.save and fxquant.load."
            )
        _unprepare(model)
        config = replace(config, passes=self.passes, batch_norm="merged" if earlier.merged_bn else config.batch_norm)
        self.function(model, earlier.rules.backend, config, self.tracer, earlier.freeze_bn)

    def __deepcopy__(self, memo: object) -> "Preparer":
        return self

    def __reduce__(self) -> tuple[object, ...]:
        return Preparer, (self.function,)  # Passes and tracers are often local functions, which do not pickle.


def inserted_children(module: nn.Module) -> list[str]:
    """Return the names of the children that preparing has given to ``module``."""
    own = _LAYER_CHILDREN if isinstance(module, QuantizedLayer) else ()
    return [name for name, child in module._modules.items() if is_inserted(child) or name in own]


def _unprepare(model: nn.Module) -> None:
    """Take out of ``model`` all that preparing put in."""
    for module in list(model.modules()):
        for name in inserted_children(module):
            del module._modules[name]
    for module in model.modules():
        state, names = vars(module), [*_CAPTURE_STATE]
        names += _LAYER_STATE if isinstance(module, QuantizedLayer) else ()
        names += GRAPH_STATE if isinstance(module, TracedModule) else ()
        for name in names:
            state.pop(name, None)
        if "_own_forward" in state:
            state["forward"] = state.pop("_own_forward")
        for name in [name for name in module._non_persistent_buffers_set if name.startswith(CONSTANT)]:
            delattr(module, name)
        if hasattr(type(module), "float_class"):
            retract(module)
    hooks = model._load_state_dict_post_hooks
    for key in [key for key, hook in hooks.items() if hook is after_loading]:
        del hooks[key]
