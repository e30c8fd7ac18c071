"""The quantizers of untraced code, made as its calls are first seen, by the same table and rules as a graph's.

A site's name holds all that is needed to make it again, so loading a state dict restores it:
``<kind>@<location>`` or ``<kind>@<location>@<weight's name>@<channels>``, with dashes for dots. For a scheme with
blocks the weight's other sizes follow.
"""

import functools
import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from fxquant.custom_quantizer.factory import build_quantizer
from fxquant.custom_quantizer.plan import OpPlan
from fxquant.custom_quantizer.planner import operand_axis
from fxquant.custom_quantizer.rules import Rules
from fxquant.errors import ExportError
from fxquant.graph.ops import LAYERS, Kind, Op
from fxquant.graph.untraced import call_location, paused
from fxquant.nn import QuantizedAttention, QuantizedLayer, QuantizedWeights
from fxquant.nn.reuse import reused
from fxquant.observer import RangeObserver
from fxquant.utils.modules import join
from fxquant.utils.replicas import original_of, replicate
from fxquant.utils.state import Switch, SwitchKeeper

_INPUT = "input{}_post_act_fake_quantizer"


class Site(nn.Module):
    """The quantizers around one call."""

    def __init__(self, plan: OpPlan, rules: Rules, operands: int, input_channels: tuple[int | None, int]) -> None:
        super().__init__()
        self.plan = plan
        if plan.weight is not None:
            quantizer = build_quantizer(plan.weight, plan.axis, plan.channels, for_weight=True)
            self.weights = QuantizedWeights(quantizer, rules.backend.bias_bit, plan.axis or 0, plan.weight_owner or "")
        if plan.activation is None:
            return
        for index in range(operands):
            self.add_module(_INPUT.format(index), build_quantizer(plan.activation, *input_channels))
        if operands == 1 and self.input(0).axis is None:
            self.input(0).rescaling = "weights"
        if plan.kind is Kind.ATTENTION:
            self.attention = QuantizedAttention(build_quantizer(plan.activation))
        if plan.kind in rules.backend.outputs:
            self.output_post_act_fake_quantizer = build_quantizer(plan.activation)
            self.output_post_act_fake_quantizer.rescaling = "output"
        elif rules.backend.table:
            self.output_post_act_range = RangeObserver()

    def input(self, index: int) -> Any:
        return self._modules.get(_INPUT.format(index))

    def finish(self, result: Tensor) -> Tensor:
        last = self._modules.get("output_post_act_fake_quantizer") or self._modules.get("output_post_act_range")
        return result if last is None else last(result)


class Sites(SwitchKeeper):
    """The sites of one Python forward, one opaque function, or one layer that untraced code calls."""

    anchor: Tensor
    closed = False  # Whether a call that has not been seen is an error, as it is in an export.

    def __init__(
        self, path: str, rules: Rules, edge: bool = False, input_channels: tuple[int | None, int] = (None, 1)
    ) -> None:
        super().__init__()
        self.path, self.rules, self.edge, self.input_channels = path, rules, edge, input_channels
        self.register_buffer("anchor", torch.zeros(1, dtype=torch.uint8), persistent=False)  # It follows .to().

    def call_layer(self, layer: QuantizedLayer, x: Tensor, output_size: list[int] | None) -> Tensor:
        kind = Kind.LINEAR if isinstance(layer, nn.Linear) else Kind.DECONV if layer.transposed else Kind.CONV
        name = f"{kind.value}@{call_location()}@"
        with paused():
            site = self.site(name)
            x = x if site.input(0) is None else site.input(0)(x)
            unfolded = functools.partial(layer.operands, layer.weight, layer.bias, site.input(0))
            operands = reused(layer, site.input(0), (), unfolded)
            return site.finish(layer.product(x, operands, site.input(0), output_size))

    def call_function(
        self,
        function: Any,
        op: Op,
        args: list[Any],
        kwargs: dict[str, Any],
        location: str,
        source_of: Callable[[Any], str | None],
    ) -> Any:
        operands = [args[index] for index in op.operands if index < len(args)]
        if len(operands) < len(op.operands) or not all(torch.is_tensor(x) and x.is_floating_point() for x in operands):
            return function(*args, **kwargs)
        name, channels = f"{op.kind.value}@{location}", 1
        weight_name = source_of(operands[1])
        axis = operand_axis(op.kind, operands[1].dim()) if weight_name and function is not torch.einsum else None
        if weight_name and axis is not None:
            channels = operands[1].shape[axis]
            # One call can meet differently sized slices of a parameter.
            name += f"@{weight_name.replace('.', '-')}@{channels}"
            if self.rules.settings(weight_name.rpartition(".")[0]).weight.scheme.block_size:
                name += "".join(f"@{size}" for size in operands[1].movedim(axis, 0).shape[1:])
        site = self.site(name)
        if site.plan.reason:
            return function(*args, **kwargs)
        for position, index in enumerate(op.operands):
            if (quantizer := site.input(position)) is not None:
                args[index] = quantizer(args[index])
        if site.plan.weight is not None:
            index = op.operands[1]
            if op.kind in LAYERS and len(args) > 2 and source_of(args[2]):
                args[index], args[2] = site.weights(args[index], args[2], site.input(0))
            else:
                args[index], _ = site.weights(args[index], None, site.input(0))
        if op.parameters[1:2] in (("batch1",), ("mat1",)) and args[0].dim() > 1:
            # What baddbmm or addmm adds may be a mask, which must not reach the range of the result.
            product = site.finish(args[1] @ args[2] * kwargs.get("alpha", 1))
            return product + args[0] * beta if (beta := kwargs.get("beta", 1)) else product
        return site.finish((site.attention if op.kind is Kind.ATTENTION else function)(*args, **kwargs))

    def site(self, name: str) -> Any:
        """The site called ``name``, made now if it is new."""
        if name not in self._modules and self.is_replica:
            with original_of(self) as original, torch.inference_mode(False):
                self._modules[name] = replicate(original.site(name), self.anchor.device)
        elif name not in self._modules:
            with torch.inference_mode(False):
                site = self._build(name).to(self.anchor.device).train(self.training)
                self.switch.apply(site)
            # A call that stays in float has no state, so a checkpoint does not bring its site back.
            if self.closed and site.state_dict():
                raise ExportError(
                    f"The call {join(self.path, name)!r} is not calibrated. Call fxquant.calibrate(model, batches) "
                    "before exporting, with data that takes the same path through the model as the example input."
                )
            # Sorted, so that all ranks and all copies list their parameters in one order.
            self._modules = dict(sorted({**self._modules, name: site}.items()))
        return self._modules[name]

    def _build(self, name: str) -> Site:
        kind_name, location, *weight = name.split("@")
        kind, own_layer = Kind(kind_name), weight == [""]
        functional_weight = bool(weight) and not own_layer
        owner = weight[0].replace("-", ".").rpartition(".")[0] if functional_weight else self.path
        label = join(self.path, f"{kind_name}@{location}")
        shape = [int(size) for size in weight[1:]] if functional_weight else None
        reason = (
            None
            if own_layer
            else self.rules.unsupported(kind, owner, shape, 0) or self.rules.exclusion(owner, kind_name)
        )
        settings = self.rules.settings(owner, self.edge)
        if reason:
            plan = OpPlan(label, kind, reason=reason)
        elif shape:
            channels = settings.weight_scales(shape, 0)
            plan = OpPlan(label, kind, None, settings.weight, settings.input, operand_axis(kind, 2), channels)
        else:
            plan = OpPlan(label, kind, activation=settings.input)
        plan = replace(plan, weight_owner=owner if functional_weight else None)
        operands = 1 if weight else 3 if kind is Kind.ATTENTION else 2
        return Site(plan, self.rules, operands, self.input_channels)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        for key, value in state_dict.items():
            if found := re.match(rf"{re.escape(prefix)}(\w+@[^.]+)\.", key):
                self.site(found[1])
                if key.endswith("observer_enabled") and not value:
                    self.switch = Switch(quantize="")
        super()._load_from_state_dict(state_dict, prefix, *args)
