"""The curvature of a loss in each layer's weights, from Hessian-vector products."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from fxquant.nn.weights import Operands
from fxquant.ptq.core.error_estimates import Projection
from fxquant.ptq.core.inspection import LayerCall, intercepting_layers
from fxquant.ptq.core.recorded_batch import RecordedBatch
from fxquant.utils.cuda import deterministic_gradients
from fxquant.utils.metrics import error_weights
from fxquant.utils.progress import with_progress
from fxquant.utils.trees import float_tensors

Loss = Callable[[Any], Tensor]
_VECTORS, _ITERATIONS = 16, 8


def _distance_from_float(outputs: object) -> Tensor:
    distances = [((y - y.detach()).nan_to_num(0) * error_weights(y)).square().sum() for y in float_tensors(outputs)]
    return torch.stack(distances).mean() / 2


def curvature(
    model: nn.Module, batches: list[RecordedBatch], loss: Loss | None, top_eigenvalue: bool, progress: bool
) -> dict[str, float]:
    """Return for each layer the mean eigenvalue of its block of the Hessian (Hutchinson's estimate), or the largest.

    The weights are the runtime's, with BN folded. For the trace, one random vector serves all layers, since the terms
    between layers average out. Power iteration has to go layer by layer, and uses one batch.
    """
    weights: dict[str, Tensor] = {}
    projection = Projection()

    def trainable(call: LayerCall) -> Operands:
        plain = call.detached_operands()
        weight = weights.setdefault(call.name, plain.weight.clone().requires_grad_())
        return Operands(weight, plain.bias)

    def gradients(outputs: object) -> dict[str, Tensor]:
        value = (loss or _distance_from_float)(outputs)
        found = torch.autograd.grad(value, list(weights.values()), create_graph=True, allow_unused=True)
        return {name: g for name, g in zip(weights, found, strict=True) if g is not None and g.requires_grad}

    def signs(like: Tensor) -> Tensor:
        return torch.randint(2, like.shape, generator=projection.generator, device="cpu").to(like) * 2 - 1

    def hessian_times(slopes: dict[str, Tensor], vectors: dict[str, Tensor]) -> dict[str, Tensor]:
        outputs, inputs = ([each[name] for name in vectors] for each in (slopes, weights))
        found = torch.autograd.grad(outputs, inputs, list(vectors.values()), retain_graph=True, materialize_grads=True)
        return dict(zip(vectors, found, strict=True))

    result: dict[str, float] = defaultdict(float)
    # Only the plain form of attention can be differentiated twice.
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        sdpa_kernel(SDPBackend.MATH),
        deterministic_gradients(),
        intercepting_layers(model, trainable),
    ):
        if top_eigenvalue:
            slopes = gradients(batches[0].run(model))
            for name in with_progress(slopes, "Finding eigenvalues", progress):
                vector = signs(slopes[name])
                for _ in range(_ITERATIONS):
                    vector = hessian_times(slopes, {name: vector / vector.norm().clamp(min=1e-30)})[name]
                result[name] = vector.norm().item()
            return result
        repeats = -(-_VECTORS // len(batches))
        for batch in with_progress(batches, "Estimating traces", progress):
            outputs = batch.run(model)
            slopes = {} if loss is None else gradients(outputs)
            for _ in range(repeats):
                if loss is None:  # H is J^T J, whose trace is the mean of |J^T r|^2: a sum with no negative terms.
                    leaves, projected = list(weights.values()), projection.of(outputs)
                    found = torch.autograd.grad(projected, leaves, retain_graph=True, materialize_grads=True)
                    vectors = products = dict(zip(weights, found, strict=True))
                else:
                    vectors = {name: signs(slope) for name, slope in slopes.items()}
                    products = hessian_times(slopes, vectors)
                for name, product in products.items():
                    result[name] += (product * vectors[name]).mean().item() / (repeats * len(batches))
    return defaultdict(float, {name: abs(value) for name, value in result.items()})
