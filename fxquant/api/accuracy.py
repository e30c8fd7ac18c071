from fxquant.ptq.pipeline.accuracy import get_accuracy  # noqa: F401
