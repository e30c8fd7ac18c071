from fxquant.deploy.writers.tensorrt import TABLE_NAMES  # noqa: F401
