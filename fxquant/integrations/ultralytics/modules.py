"""Ultralytics' modules with forwards that can be traced.

Ultralytics' own forwards ask for the device or the mode, so they would stay Python: no BN would be folded, and no
addition or concatenation quantized. With these subclasses the backbone and the neck are one graph. The checkpoints of
QAT name them, so they keep their names and this file its path.
"""

from typing import Any

import torch
from torch import Tensor, nn
from ultralytics.nn import tasks
from ultralytics.nn.modules import block, conv

from fxquant.custom_quantizer.preparation import is_prepared
from fxquant.errors import ConfigError
from fxquant.utils.logger import logger
from fxquant.utils.modules import copy_model, evaluating
from fxquant.utils.trees import float_tensors


class Conv(conv.Conv):
    def forward(self, x: Tensor) -> Tensor:
        y = self.conv(x)
        return self.act(self.bn(y) if hasattr(self, "bn") else y)  # Ultralytics' ``fuse`` removes the BN.


class DWConv(Conv, conv.DWConv):
    pass


class C2f(block.C2f):
    def forward(self, x: Tensor) -> Tensor:
        bypass, y = self.cv1(x).chunk(2, dim=1)
        parts = [bypass, y]
        for step in self.m:
            parts.append(y := step(y))
        return self.cv2(torch.cat(parts, dim=1))

    def __setattr__(self, name: str, value: Any) -> None:
        # Ultralytics' exporter puts in this other spelling of the forward, which would bypass the graph's quantizers.
        if name != "forward" or value != self.forward_split:
            super().__setattr__(name, value)


class C3k2(C2f, block.C3k2):
    pass


class C2fCIB(C2f, block.C2fCIB):
    pass


class SPPF(block.SPPF):
    def forward(self, x: Tensor) -> Tensor:
        pyramid = [y := self.cv1(x)]
        for _ in range(getattr(self, "n", 3)):  # Older checkpoints lack ``n`` and ``add``.
            pyramid.append(y := self.m(y))
        y = self.cv2(torch.cat(pyramid, dim=1))
        return x + y if getattr(self, "add", False) else y


class Branch(nn.Sequential):
    """A branch of the head. With a forward of its own it is one graph, and not one for each of its blocks."""

    def forward(self, input: Tensor) -> Tensor:
        for step in self:
            input = step(input)
        return input


class Layers(nn.Sequential):
    """The layers of a model. Each reads the earlier results that its ``f`` names, where -1 is the latest."""

    def forward(self, input: Tensor) -> Any:
        results: list[Any] = []
        layer: Any
        for layer in self:
            earlier = results or [input]
            results.append(layer(earlier[layer.f] if isinstance(layer.f, int) else [earlier[i] for i in layer.f]))
        return results[-1]


class DetectionModel(tasks.DetectionModel):
    model: nn.Sequential

    def _predict_once(self, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        if not any(args) and not any(kwargs.values()):
            return self.model(x)
        if is_prepared(self):
            raise ConfigError("embed= and profile= bypass the quantized graph. Use them on fxquant.to_float(model).")
        return super()._predict_once(x, *args, **kwargs)


class SegmentationModel(DetectionModel, tasks.SegmentationModel):
    pass


class PoseModel(DetectionModel, tasks.PoseModel):
    pass


class OBBModel(DetectionModel, tasks.OBBModel):
    pass


_SUBCLASSES = (Conv, DWConv, C2f, C3k2, C2fCIB, SPPF, DetectionModel, SegmentationModel, PoseModel, OBBModel)
CLASSES = (*_SUBCLASSES, Branch, Layers)


def traceable[M: nn.Module](model: M) -> M:
    """Return a copy of the float ``model`` with the classes of this file, or a plain copy if it computes otherwise."""
    result, subclasses = copy_model(model), {each.__bases__[-1]: each for each in _SUBCLASSES}
    for module in result.modules():
        if type(module) in subclasses:
            module.__class__ = subclasses[type(module)]
            if getattr(vars(module).get("forward"), "__name__", None) in ("forward_fuse", "forward_split"):
                del vars(module)["forward"]
    layers = result.get_submodule("model")
    for module in list(layers.children())[-1].modules():
        if type(module) is nn.Sequential:
            module.__class__ = Branch
    if isinstance(result, DetectionModel) and type(layers) is nn.Sequential:
        layers.__class__ = Layers
    try:
        torch.testing.assert_close(_probe(result), _probe(model), rtol=1e-3, atol=1e-3)
    except Exception as error:  # Another release of Ultralytics may have changed anything.
        logger.warning(
            "This model does not compute what fxquant expects of Ultralytics' modules, so it is quantized with their "
            "own code. BN is then not folded, and the export is slower. The cause: %s",
            " ".join(str(error).split())[:200],
        )
        return copy_model(model)
    return result


def _probe(model: Any) -> list[Tensor]:
    """Return all that the head reads for a small image of noise, each tensor divided by its largest value."""
    model, found = copy_model(model), []
    side = 2 * int(model.stride.max())
    image = torch.rand(1, model.yaml.get("channels", 3), side, side, generator=torch.Generator().manual_seed(0))
    model.model[-1].register_forward_pre_hook(lambda _, inputs: found.extend(float_tensors(inputs)))
    with evaluating(model):
        model(image.to(next(model.parameters())))
    return [each / each.abs().max().clamp(min=1e-30) for each in found]
