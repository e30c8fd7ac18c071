from fxquant.ptq.core.inspection import intercepting_layers  # noqa: F401
