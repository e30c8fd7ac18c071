from fxquant.ptq.finalizing import checking_optimizers  # noqa: F401
