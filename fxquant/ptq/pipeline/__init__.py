from fxquant.ptq.core import ranks  # noqa: F401
