from fxquant.deploy.passes.opset import choose_opset, lower_opset  # noqa: F401
