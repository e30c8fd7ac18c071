from fxquant.analysis.deployment import Deployment, median_times  # noqa: F401
