"""The backends by name. A built-in one is a ``Backend`` in any file of this package, and a line in ``BackendType``."""

import enum
import importlib
import pkgutil

from fxquant.custom_quantizer.backends.base import Backend, Limits
from fxquant.errors import ConfigError, unknown

__all__ = ["BACKENDS", "Backend", "BackendType", "Limits", "get_backend", "register_backend"]


class BackendType(str, enum.Enum):  # noqa: UP042 (A StrEnum would print differently from MQBench's.)
    """The built-in backends. Wherever one is taken, its name in any case works too."""

    Tensorrt = "Tensorrt"
    Tensorrt_DLA = "Tensorrt_DLA"
    ONNXRuntime = "ONNXRuntime"
    OPENVINO = "OPENVINO"
    QDQ = "QDQ"
    Academic = "Academic"
    Academic_NLP = "Academic_NLP"
    Tensorrt_NLP = "Tensorrt_NLP"
    SNPE = "SNPE"
    PPLW8A16 = "PPLW8A16"
    PPLCUDA = "PPLCUDA"
    Vitis = "Vitis"
    Tengine_u8 = "Tengine_u8"
    NNIE = "NNIE"
    STPU = "STPU"
    ONNX_QNN = "ONNX_QNN"


_MODULES = [importlib.import_module(f"{__name__}.{each.name}") for each in pkgutil.iter_modules(__path__)]
_FOUND = {each.name: each for module in _MODULES for each in vars(module).values() if isinstance(each, Backend)}
BACKENDS: dict[str, Backend] = {each.value: _FOUND[each.value] for each in BackendType}


def register_backend(backend: Backend) -> None:
    """Make ``backend`` available under its name. ``dataclasses.replace`` derives one from a built-in backend."""
    BACKENDS[backend.name] = backend


def get_backend(backend: BackendType | Backend | str) -> Backend:
    """Return the table of a backend that is given by its type or its name. A table is returned as it is."""
    if isinstance(backend, Backend):
        return backend
    if not isinstance(backend, str):
        raise ConfigError(f"A backend is a BackendType or its name, not {backend!r}.")
    name = getattr(backend, "value", backend)
    for known, table in BACKENDS.items():
        if known.lower() == name.lower():
            return table
    raise unknown("backend", name, BACKENDS)
