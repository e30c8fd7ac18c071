from fxquant.analysis.summary import Summary as Verdict  # noqa: F401
