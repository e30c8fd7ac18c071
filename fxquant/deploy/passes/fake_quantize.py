"""Writes the markers as OpenVINO's FakeQuantize nodes.

    activation or weight  =>  FakeQuantize(x, low, high, low, high)          bias or range  =>  x

OpenVINO has integer kernels only for 255 or 256 levels, so each grid is widened to the limits of its storage type. An
activation with fewer codes is clipped first. A weight lies on its own grid already.
"""

from dataclasses import replace

import onnx_ir as ir

from fxquant.deploy.markers import Role
from fxquant.deploy.passes.base import MarkerPass, is_narrow, storage_type

_DOMAIN = "org.openvinotoolkit"


class FakeQuantizePass(MarkerPass):
    """Requires a graph that has been cleaned up, with integer grids. Ensures that no marker is left."""

    def rewrite(self, node: ir.Node) -> None:
        marker, grid, x = self.marker(node), self.grid(node), self.unrounded(node)
        if marker.role is Role.ACTIVATION and is_narrow(grid):
            x = self.clip(node, x)
        if marker.role in (Role.ACTIVATION, Role.WEIGHT):
            storage = storage_type(grid)
            is_symmetric_weight = marker.role is Role.WEIGHT and grid.quant_min > storage.min
            low, high = int(storage.min + is_symmetric_weight), int(storage.max)
            bounds = self.bounds(marker.name, x, replace(grid, quant_min=low, quant_max=high))
            name, levels = f"{marker.name}_rounded", high - low + 1
            x = self.editor.add(node, name, f"{_DOMAIN}::FakeQuantize", x, *bounds, *bounds, levels=levels)
            self.editor.model.opset_imports[_DOMAIN] = 1
        self.editor.replace(node, x)
