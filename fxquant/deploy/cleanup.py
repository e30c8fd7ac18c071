from fxquant.deploy.passes.cleanup import clean_up as tidy  # noqa: F401
