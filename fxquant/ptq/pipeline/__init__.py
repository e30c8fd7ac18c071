"""The steps of ``quantize``: their interface, their validation, and the figures that they reach."""
