"""Old import path."""

# ruff: noqa: F401
from fxquant.custom_quantizer.preparation import backend_of, backends_in, get_plan, is_prepared, preparation_of

record_of = preparation_of
