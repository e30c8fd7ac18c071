"""Respells single operators, by rules of onnxscript's rewriter.

    BatchNormalization(x)  =>  x * scale + shift        scale = gamma / sqrt(var + eps), shift = beta - mean * scale
    ReduceMean(x, [2, 3])  =>  GlobalAveragePool(x)     and a Flatten, unless the axes are kept

A BN that is still in the graph has no layer to fold into. Runtimes have integer kernels for GlobalAveragePool, and none
for the ReduceMean that torch exports.
"""

import numpy as np
import onnx_ir as ir
from onnxscript.rewriter import MatchContext, MatchResult, RewritePass, RewriterContext, RewriteRule
from onnxscript.rewriter.pattern import OpsetPatternBuilder, Var

from fxquant.runtime.operators import constant


def rewrite_patterns() -> RewritePass:
    """Return the pass that applies both rules."""
    batch_norm = RewriteRule(_batch_norm, _scale_and_shift, _is_frozen, name="BatchNormToScaleAndShift")
    return RewritePass([batch_norm, RewriteRule(_mean, _global_pool, _is_over_positions, name="MeanToGlobalPool")])


def _batch_norm(op: OpsetPatternBuilder, x: Var, gamma: Var, beta: Var, mean: Var, variance: Var) -> Var:
    return op.BatchNormalization(x, gamma, beta, mean, variance, _outputs=["y"])


def _is_frozen(context: MatchContext, x: ir.Value, **_: ir.Value) -> MatchResult:
    if context.root.attributes.get_int("training_mode") or any(constant(v) is None for v in context.root.inputs[1:]):
        return MatchResult().fail("Its statistics or parameters are not constant.")
    return MatchResult().fail("The rank of its input is unknown.") if x.shape is None else MatchResult()


def _scale_and_shift(op: RewriterContext, x: ir.Value, y: ir.Value, **_: ir.Value) -> ir.Value:
    node, name = y.producer(), _release_name(y)
    assert node is not None and x.shape is not None
    per_channel = (-1, *[1] * (len(x.shape) - 2))
    gamma, beta, mean, variance = (np.asarray(constant(each)).reshape(per_channel) for each in node.inputs[1:])
    scale = gamma / np.sqrt(variance + np.float32(node.attributes.get_float("epsilon", 1e-5)))
    scaled = _add(op, f"{name}_scaled", "Mul", x, op.initializer(ir.tensor(scale), f"{name}.scale"))
    scaled.type, scaled.shape = x.type, x.shape
    return _add(op, f"{name}_shifted", "Add", scaled, op.initializer(ir.tensor(beta - mean * scale), f"{name}.shift"))


def _mean(op: OpsetPatternBuilder, x: Var, axes: Var) -> Var:
    return op.ReduceMean(x, axes, _outputs=["y"])


def _is_over_positions(context: MatchContext, x: ir.Value, axes: ir.Value, **_: ir.Value) -> MatchResult:
    if len(x.shape or ()) != 4 or (numbers := constant(axes)) is None or sorted(numbers.reshape(-1) % 4) != [2, 3]:
        return MatchResult().fail("It is no mean over the height and width of images.")
    return MatchResult()


def _global_pool(op: RewriterContext, x: ir.Value, y: ir.Value, **_: ir.Value) -> ir.Value:
    node, name = y.producer(), _release_name(y)
    assert node is not None and x.shape is not None
    pooled = _add(op, f"{name}_pooled", "GlobalAveragePool", x)
    pooled.type, pooled.shape = x.type, ir.Shape([*x.shape[:2], 1, 1])
    return pooled if node.attributes.get_int("keepdims", 1) else _add(op, f"{name}_flat", "Flatten", pooled)


def _release_name(result: ir.Value) -> str | None:
    """Return the name of a result that is being replaced. The replacement inherits it only for a graph's output."""
    name = result.name
    if not result.is_graph_output():
        result.name = None
    return name


def _add(op: RewriterContext, name: str, op_type: str, *inputs: ir.Value) -> ir.Value:
    """Add a node that is named as `Editor.add` would name it, and return its result."""
    result = getattr(op, op_type)(*inputs, _outputs=[name])
    result.producer().name = f"{op_type}_{name}"
    return result
