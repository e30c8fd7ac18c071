"""Fits one block by gradient descent: the rounding of its weights, its biases and its activation scales.

The loss is the squared error against the float block's output, weighted by each channel's importance, summed over
axis 1 and averaged over the others, plus AdaRound's penalty. The learning rates follow the number of steps, so that a
short run gets as far as a long one.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from fxquant.fake_quantize import FakeQuantize
from fxquant.fake_quantize.adaround import SoftRounding
from fxquant.fake_quantize.rounding import fake_quantize
from fxquant.nn.weights import Operands
from fxquant.ptq.blockwise.config import ReconstructionConfig
from fxquant.ptq.core.inspection import LayerCall, intercepting_activations, intercepting_layers
from fxquant.utils.cuda import deterministic_gradients
from fxquant.utils.logger import logger
from fxquant.utils.trees import float_tensors


@dataclass(frozen=True)
class Example:
    """One batch at a block: its inputs in the quantized and in the float model, and the float outputs."""

    run: Callable[..., object]
    inputs: tuple[object, ...]
    exact_inputs: tuple[object, ...]
    targets: list[Tensor]


class _LearnedLayer:
    """The parameters that descent learns for one layer: the rounding of each weight, and a shift of the bias."""

    def __init__(self, call: LayerCall) -> None:
        self.call, self.plain = call, call.detached_operands()
        weight, bias = self.plain.weight, self.plain.bias
        self.scale, low, high = call.code_bounds(weight)
        self.rounding = SoftRounding(weight / self.scale, low, high)
        # A bias moves in units of the noise that rounding the input leaves in its channel.
        norms = weight.movedim(call.layer.output_axis, 0).flatten(1).norm(dim=1)
        movable = bias is not None and call.has_bias and call.source is not None and len(norms) == len(bias)
        self.unit = norms * (1 if call.source is None else call.source.grid().scale.mean())
        self.shift = torch.zeros_like(norms).requires_grad_() if movable else None

    def operands(self) -> Operands:
        made = self.call.with_weight(self.plain, (self.rounding.codes() * self.scale).to(self.plain.weight.dtype))
        if self.shift is None or made.bias is None:
            return made
        return Operands(made.weight, made.bias + self.shift * self.unit)


class _RandomDrop:
    """QDrop: mixes a float and a rounded tensor by a random mask, which keeps each rounded value with ``chance``.

    The masks are cut from one stock of random numbers at random places, which is far cheaper than drawing each.
    """

    def __init__(self, chance: float, generator: torch.Generator) -> None:
        self.chance, self.generator, self.stock = chance, generator, torch.empty(0)

    def mix(self, exact: object, rounded: Any) -> Any:
        if self.chance >= 1 or not (isinstance(exact, Tensor) and exact.is_floating_point()):
            return rounded
        if exact.shape != rounded.shape or not exact.numel():
            return rounded
        if len(self.stock) < 2 * exact.numel():
            kept = torch.rand(2 * exact.numel(), generator=self.generator, device="cpu") < self.chance
            self.stock = kept.to(exact.device).float()
        start = int(torch.randint(len(self.stock) - exact.numel(), (), generator=self.generator, device="cpu"))
        mask = self.stock.as_strided(exact.shape, torch.empty_like(exact).stride(), start)
        return torch.lerp(exact, rounded, mask.to(exact.dtype))


class _SquaredError(torch.autograd.Function):
    """The weighted squared error, which keeps one tensor for the backward pass and no more."""

    @staticmethod
    def forward(ctx: Any, y: Tensor, target: Tensor, weight: Tensor) -> Tensor:
        error = (y - target).float()
        slope = error * (weight * (2 * (y.shape[1] if y.dim() > 1 else 1) / y.numel()))
        ctx.save_for_backward(slope)
        return error.mul_(slope).sum() / 2

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return ctx.saved_tensors[0] * gradient, None, None


def _broadcasts_to(weight: Tensor, y: Tensor) -> bool:
    return weight.dim() == y.dim() and all(n in (1, m) for n, m in zip(weight.shape, y.shape, strict=True))


def descend(
    model: nn.Module,
    examples: list[Example],
    free: set[str],
    importance: dict[int, Tensor],
    config: ReconstructionConfig,
) -> None:
    """Fit the layers named in ``free`` that the examples run. Nothing changes unless held-out examples improve."""
    generator = torch.Generator().manual_seed(0)
    drop, layers, steps = _RandomDrop(config.prob, generator), {}, int(config.max_count)
    log_scales: dict[FakeQuantize, Tensor] = {}  # How far each scale has moved, as a logarithm.
    held = examples[-max(1, len(examples) // 16) :]
    fitted, dropping = examples[: -len(held)] or held, False

    def operands(call: LayerCall) -> Operands:
        if call.name in free and call.name not in layers and call.quantizer.scheme.format.is_integer:
            with torch.no_grad():
                layers[call.name] = _LearnedLayer(call)
        if call.name in layers:
            return layers[call.name].operands()
        with torch.no_grad():
            return call.operands()

    def activation(quantizer: FakeQuantize, x: Tensor) -> Tensor:
        if quantizer.has_free_scale and config.scale_lr != 0:
            grid = quantizer.grid()
            log = log_scales.setdefault(quantizer, torch.zeros_like(grid.scale, requires_grad=True))
            scale = grid.scale * log.exp()
            rounded = fake_quantize(x, replace(grid, scale=scale.detach()), scale)
        else:
            rounded = type(quantizer).quantize(quantizer, x)
        return drop.mix(x, rounded) if dropping else rounded

    def loss(example: Example, weighted: bool = True) -> Tensor:
        inputs = map(drop.mix, example.exact_inputs, example.inputs) if dropping else example.inputs
        total = torch.zeros((), device=example.targets[0].device)
        for index, (y, target) in enumerate(zip(float_tensors(example.run(*inputs)), example.targets, strict=False)):
            if y.shape == target.shape:
                applies = weighted and index in importance and _broadcasts_to(importance[index], y)
                total = total + _SquaredError.apply(y, target, importance[index] if applies else y.new_ones(()))
        return total

    with intercepting_layers(model, operands), intercepting_activations(model, activation):
        before = sum(loss(example).item() for example in held)
        # Importance must not change the size of the loss, or the penalty's weight would differ from the papers'.
        balance = sum(loss(example, weighted=False) for example in held) / max(before, 1e-30)
        if not layers or not steps:
            return
        rate = 1 / max(steps, 100)
        groups = [
            {"params": [each.rounding.alpha for each in layers.values()], "lr": 4 * rate},
            {"params": [each.shift for each in layers.values() if each.shift is not None], "lr": 2 * rate},
            *({"params": [log], "lr": _scale_rate(quantizer, config, rate)} for quantizer, log in log_scales.items()),
        ]
        optimizer = torch.optim.Adam([group for group in groups if group["params"]], fused=True)
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / steps)
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        for step in range(steps):
            progress, dropping = step / steps, True
            with torch.enable_grad():
                value = balance * loss(fitted[int(torch.randint(len(fitted), (), generator=generator, device="cpu"))])
                if config.weight and progress > config.warm_up:
                    first, last = config.b_range
                    beta = first + (last - first) * (progress - config.warm_up) / (1 - config.warm_up)
                    value = value + config.weight * sum(each.rounding.penalty(beta) for each in layers.values())
            optimizer.zero_grad()
            if value.requires_grad:
                with deterministic_gradients():
                    value.backward(inputs=parameters)
            optimizer.step()
            schedule.step()
        dropping = False
        after = sum(loss(example).item() for example in held)
        logger.debug("Descent took the error at %s from %.4g to %.4g.", sorted(layers), before, after)
        if not after < before:
            return
    for quantizer, log in log_scales.items():
        quantizer.scale.copy_(quantizer.grid().scale * log.exp())
    for layer in layers.values():
        layer.call.store_weight(layer.operands().weight)
        if layer.shift is not None:
            layer.call.shift_bias(layer.shift * layer.unit)


def _scale_rate(quantizer: FakeQuantize, config: ReconstructionConfig, rate: float) -> float:
    """Return the learning rate of a scale's logarithm. ``scale_lr`` is a step in the scale itself, as in MQBench."""
    return 2 * rate if config.scale_lr is None else min(0.02, config.scale_lr / quantizer.grid().scale.mean().item())
