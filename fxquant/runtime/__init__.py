"""Building engines and running ONNX models. Files and arrays go in; nothing here imports torch."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from fxquant.runtime.aot.library import AotLibrary as AotLibrary
    from fxquant.runtime.aot.library import compile_aot as compile_aot
    from fxquant.runtime.engine import build_engine as build_engine
    from fxquant.runtime.loading import load_runtime as load_runtime
    from fxquant.runtime.replay import Replay as Replay
    from fxquant.runtime.replay import replay_table as replay_table
    from fxquant.runtime.report import EngineReport as EngineReport
    from fxquant.runtime.report import Layer as Layer
    from fxquant.runtime.runners.base import Runner as Runner
    from fxquant.runtime.runners.create import create_runner as create_runner
    from fxquant.runtime.tables import format_calibration_cache as format_calibration_cache
    from fxquant.runtime.tables import format_clip_ranges as format_clip_ranges
    from fxquant.runtime.tables import read_table as read_table
    from fxquant.runtime.upgrade import Upgrade as Upgrade
    from fxquant.runtime.upgrade import table_to_qdq as table_to_qdq

# Lazy, because every build starts a process, and importing onnx there would take longer than a small build.
_NAMES = {
    "aot.library": "AotLibrary compile_aot",
    "engine": "build_engine",
    "loading": "load_runtime",
    "replay": "Replay replay_table",
    "report": "EngineReport Layer",
    "runners.base": "Runner",
    "runners.create": "create_runner",
    "tables": "format_calibration_cache format_clip_ranges read_table",
    "upgrade": "Upgrade table_to_qdq",
}
_MODULES = {name: module for module, names in _NAMES.items() for name in names.split()}
__all__ = list(_MODULES)


def __getattr__(name: str) -> object:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
