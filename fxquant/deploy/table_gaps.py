from fxquant.deploy.passes.table_gaps import APART  # noqa: F401
