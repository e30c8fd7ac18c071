from fxquant.ptq.core.steps import get_accuracy  # noqa: F401
