"""The fast paths. Each gives the results of the reference code up to float rounding, in less time or memory.

A path is one file in ``paths/`` and one line below. No path imports another, and the other files here hold what several
of them share. One of those, the kernel compiler, can be left out like a path. ``utils/lowering.py`` loads this package.
"""

import importlib

from fxquant.accel import compiler, graphs  # noqa: F401 (Importing them registers them.)

# Where two paths lower one function, the first whose condition holds is taken. Graph passes run in this order too.
for _name in (
    "channels_last",
    "max_pool",
    "fused_training",
    "integer_evaluation",
    "fused_steps",
    "integer_product",
    "float_product",
    "widened_products",
    "pointwise_matrices",
    "patch_matrices",
    "padded_gradient",
    "onednn_linear",
    "operand_cache",
    "compiled_quantizers",
    "fused_operands",
    "recomputed_rounding",
    "recomputed_steps",
    "recomputed_attention",
    "recomputed_matmul",
    "bincount",
    "early_exits",
    "memory_order",
):
    importlib.import_module(f"fxquant.accel.paths.{_name}")
