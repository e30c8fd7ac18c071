"""A loss that pulls the quantized model towards the float one (Hinton et al., 2015)."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fxquant.errors import ConfigError, unknown
from fxquant.utils.modules import copy_model, device_of, unwrap
from fxquant.utils.trees import float_tensors

_KINDS = ("logits", "mse")


class Distillation:
    """A loss that is called with the outputs of the quantized model, and then with the inputs that gave them.

        distill = Distillation(float_model)
        loss = distill(model(x), x)

    "logits" is T^2 KL(teacher || student) over the class ``axis``, at the ``temperature`` T. "mse", for anything
    else, is the squared error over the teacher's power. Several outputs are averaged. The teacher is copied.

    It runs in eval mode. To keep a pretrained model close to it, call ``freeze_bn`` before the first step, or the loss
    mostly measures how the batch's statistics differ from the running ones. Without BN's feedback the rate must be low.
    """

    def __init__(self, teacher: nn.Module, kind: str = "logits", *, temperature: float = 1.0, axis: int = 1) -> None:
        if kind not in _KINDS:
            raise unknown("kind of distillation", kind, _KINDS)
        if not temperature > 0:
            raise ConfigError(f"The temperature must be positive, not {temperature!r}.")
        self.teacher = copy_model(unwrap(teacher)).eval().requires_grad_(False)
        self.kind, self.temperature, self.axis = kind, temperature, axis

    def __call__(self, outputs: object, *args: object, **kwargs: object) -> Tensor:
        ours = float_tensors(outputs)
        if ours and device_of(self.teacher) != ours[0].device:
            self.teacher.to(ours[0].device)
        with torch.no_grad():
            theirs = float_tensors(self.teacher(*args, **kwargs))
        if not ours or [each.shape for each in ours] != [each.shape for each in theirs]:
            shapes = [[list(each.shape) for each in side] for side in (ours, theirs)]
            raise ConfigError(
                f"The outputs have the shapes {shapes[0]}, and the teacher's {shapes[1]}. "
                "Pass only those that the model also gives in eval mode."
            )
        return torch.stack(
            [self._loss(y.float(), target.float()) for y, target in zip(ours, theirs, strict=True)]
        ).mean()

    def _loss(self, y: Tensor, target: Tensor) -> Tensor:
        if self.kind == "mse":
            return F.mse_loss(y, target) / target.square().mean().clamp(min=1e-20)
        student, teacher = (F.log_softmax(each / self.temperature, self.axis) for each in (y, target))
        return F.kl_div(student, teacher, reduction="none", log_target=True).sum(self.axis).mean() * self.temperature**2
