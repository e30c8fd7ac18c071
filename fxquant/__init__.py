"""Quantization for PyTorch that deploys what it simulates.

Names load on first use, so that importing fxquant does not import torch.
"""

import importlib
import sys
import types
from typing import Any

__version__ = "0.1.0"

_NAMES = {
    "prepare_by_platform": "prepare_by_platform",
    "convert_deploy": "convert_deploy",
    "ptq.core.steps": "get_accuracy",
    "api.checkpoint": "load save",
    "advanced_ptq": "ptq_reconstruction",
    "analysis": "layer_errors sensitivity",
    "api.int8": "Int8Module convert_to_int8",
    "api.pickles": "to_float unpickle_model",
    "api.presets": "int4_config",
    "api.report": "report",
    "api.runners": "create_runner",
    "api.mixed_precision": "choose_bits",
    "api.quantize": "quantize",
    "custom_quantizer": "Backend BackendType get_backend get_config get_plan register_backend register_fake_quantizer "
    "register_observer",
    "deploy": "register_writer verify",
    "errors": "FxquantError",
    "graph": "Kind register_op",
    "utils.lowering": "set_acceleration set_kernel_mode",
    "ptq": "calibrate correct_bias equalize round_weights search_ranges",
    "runtime": "build_engine compile_aot prove replay_table table_to_qdq",
    "runtime.nms": "NMS",
    "scheme": "QuantizeScheme",
    "training": "Distillation convert_merge_bn freeze_at freeze_bn parameter_groups reestimate_bn",
    "nn.switches": "disable_all enable_all enable_calibration enable_calibration_quantization "
    "enable_calibration_woquantization enable_quantization",
}
_HOMES = {name: module for module, names in _NAMES.items() for name in names.split()}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'fxquant' has no attribute {name!r}")
    return getattr(importlib.import_module(f"fxquant.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*globals(), *__all__]


class _Package(types.ModuleType):
    def __setattr__(self, name: str, value: Any) -> None:
        # Importing a submodule binds it here, where it would hide the function of the same name. The function
        # takes the module's public names, so that "import fxquant.convert_deploy as module" works as well.
        if isinstance(value, types.ModuleType) and _HOMES.get(name) == name:
            module, value = value, getattr(value, name)
            vars(value).update({public: getattr(module, public) for public in module.__all__})
        super().__setattr__(name, value)


sys.modules[__name__].__class__ = _Package
