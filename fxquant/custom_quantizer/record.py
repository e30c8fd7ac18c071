"""Old import path."""

from fxquant.custom_quantizer.preparation import backend_of, backends_in, get_config, is_prepared, preparation_of  # noqa: F401
from fxquant.custom_quantizer.replanning.current_plan import get_plan  # noqa: F401

record_of = preparation_of
