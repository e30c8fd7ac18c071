from fxquant.analysis.comparison import Summary  # noqa: F401
