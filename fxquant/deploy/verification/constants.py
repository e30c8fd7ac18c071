"""Checks the scales, zero points and weight codes of a Q/DQ graph. They must be the simulation's exactly."""

import re
from collections import defaultdict
from dataclasses import replace
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from fxquant.deploy.verification.simulation import Step
from fxquant.scheme import Grid


def _tensor(value: Any) -> Tensor:
    array = value.const_value.numpy()
    return torch.tensor(array if array.dtype == np.int32 else array.astype(np.float32))


class Constants:
    def __init__(self, graph: ir.Graph, gains: list[Tensor]) -> None:
        self.graph, self.gains = graph, gains
        # A layer whose calls differ in their input's scale has a numbered bias for each.
        self.variants = defaultdict(list)
        for name in graph.initializers:
            self.variants[re.sub(r"(?<=\.weight)_\d+$|(?<=\.bias)_\d+$", "", name)].append(name)

    def fault(self, step: Step) -> str | None:
        """What is wrong with the constants of ``step``. What no output depends on is not in the graph."""
        faults = [self._fault(step, name) for name in ([step.name] if step.round else self.variants[step.name])]
        return faults[0] if faults and all(faults) else None

    def _fault(self, step: Step, name: str) -> str | None:
        grid, constants = step.grid, self.graph.initializers
        assert grid is not None
        if grid.format.onnx_type(grid) is None:
            return None if step.round or torch.equal(_tensor(constants[name]), step.value) else "its values differ"
        if f"{name}.scale" not in constants:
            return None if step.round else "it is not quantized"
        axis = grid.axis if grid.axis is None else grid.axis % step.value.dim()
        nodes = constants[f"{name}.scale"].consumers()
        for node in nodes:
            if len(node.inputs) < 3 or any(each is None or each.const_value is None for each in node.inputs[1:]):
                return f"{node.name} lacks a constant scale or zero point"
            layout = (
                None if axis is None else node.attributes.get_int("axis", 1),
                node.attributes.get_int("block_size", 0),
            )
            if layout != (axis, grid.block_size):
                return f"its axis and block size are {layout}, not {(axis, grid.block_size)}"
            if not torch.equal(_tensor(node.inputs[2]).float().reshape(-1), grid.zero_point.reshape(-1)):
                return "its zero point differs"
            scale = _tensor(node.inputs[1]).reshape(-1)
            # The gain of the next quantizer may have been folded in.
            factors: list[Any] = [1.0, *(gain for gain in self.gains if not step.round and len(gain) == len(scale))]
            if not any(torch.equal(scale, grid.scale.reshape(-1) * factor) for factor in factors):
                return "its scale differs"
        if step.round or not nodes:
            return None
        stored: Any = _tensor(constants[name])
        if constants[name].dtype == ir.DataType.FLOAT:
            stored = _with_scale(grid, scale).codes(stored)
        expected = grid.codes(step.value)
        if stored.shape != expected.shape:
            return f"its shape is {list(stored.shape)}, not {list(expected.shape)}"
        wrong = int((stored != expected).sum())
        return f"{wrong} of its {expected.numel()} codes differ" if wrong else None


def _with_scale(grid: Grid, scale: Tensor) -> Grid:
    return replace(grid, scale=scale.reshape(grid.scale.shape))
