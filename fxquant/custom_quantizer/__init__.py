"""Decides where a model is quantized, and puts the quantizers there. Imports point down this list.

replanning/       follows the changes that the user makes to a prepared model
preparation.py    what a prepared model remembers of its backend and config
pipeline.py       fuses, plans and inserts over a whole captured model
call_sites/       the quantizers of untraced code, made as its calls are first seen
inserter.py       applies a plan to a graph; quantizer_cache.py keeps its quantizers for the next plan
migration/        loads state that was saved under other names
uncalibrated.py   what a quantizer does that calibration did not reach
planning/         all decisions, for graphs and for untraced code alike
rules.py          the settings that the backend and the config give each layer
factory.py        builds the quantizers that a plan asks for
plan.py           the plan, as plain data
backends/         a frozen table for each runtime
"""

from fxquant.custom_quantizer.backends import Backend, BackendType, Limits, get_backend, register_backend
from fxquant.custom_quantizer.factory import register_fake_quantizer, register_observer
from fxquant.custom_quantizer.plan import Plan
from fxquant.custom_quantizer.preparation import get_config
from fxquant.custom_quantizer.replanning.current_plan import get_plan

__all__ = [
    "Backend",
    "BackendType",
    "Limits",
    "Plan",
    "get_backend",
    "get_config",
    "get_plan",
    "register_backend",
    "register_fake_quantizer",
    "register_observer",
]
