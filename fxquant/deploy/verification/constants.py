"""Checks the scales, zero points and weight codes of a Q/DQ graph. They must be the simulation's exactly."""

import re
from collections import defaultdict
from dataclasses import replace

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from fxquant.deploy.verification.simulation import Step


def _tensor(value: ir.Value | None) -> Tensor:
    assert value is not None and value.const_value is not None
    array = value.const_value.numpy()
    return torch.tensor(array if array.dtype == np.int32 else array.astype(np.float32))


class Constants:
    """The constants of a graph. Any of the ``smoothing_scales`` may have been folded into a weight's scale."""

    def __init__(self, graph: ir.Graph, smoothing_scales: list[Tensor]) -> None:
        self.graph, self.smoothing_scales = graph, smoothing_scales
        # A layer whose calls differ in their input's scale has a numbered bias for each.
        self.numbered = defaultdict(list)
        for name in graph.initializers:
            self.numbered[re.sub(r"(?<=\.weight)_\d+$|(?<=\.bias)_\d+$", "", name)].append(name)

    def fault(self, step: Step) -> str | None:
        """Return what is wrong with the constants of ``step``, if the graph has them: it lacks those of dead code."""
        faults = [self._fault(step, name) for name in ([step.name] if step.round else self.numbered[step.name])]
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
            folded = [each for each in self.smoothing_scales if not step.round and len(each) == len(scale)]
            if not any(torch.equal(scale, grid.scale.reshape(-1) * factor) for factor in (torch.ones(1), *folded)):
                return "its scale differs"
        if step.round or not nodes:
            return None
        stored = _tensor(constants[name])
        if constants[name].dtype == ir.DataType.FLOAT:
            stored = replace(grid, scale=scale.reshape(grid.scale.shape)).codes(stored)
        expected = grid.codes(step.value)
        if stored.shape != expected.shape:
            return f"its shape is {list(stored.shape)}, not {list(expected.shape)}"
        wrong = int((stored != expected).sum())
        return f"{wrong} of its {expected.numel()} codes differ" if wrong else None
