from fxquant.ptq.inspection.layers import intercepting_layers  # noqa: F401
