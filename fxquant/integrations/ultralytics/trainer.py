"""Quantization-aware training inside Ultralytics' own trainers."""

from collections.abc import Mapping
from typing import Any, ClassVar

from torch import distributed, nn
from ultralytics.engine.trainer import BaseTrainer
from ultralytics.models import yolo
from ultralytics.nn.autobackend import check_class_names
from ultralytics.utils import DEFAULT_CFG, LOCAL_RANK, LOGGER, RANK
from ultralytics.utils.checks import check_imgsz
from ultralytics.utils.torch_utils import torch_distributed_zero_first

from fxquant.custom_quantizer import Backend, BackendType
from fxquant.custom_quantizer.preparation import is_prepared
from fxquant.errors import ConfigError
from fxquant.integrations.ultralytics.checkpoints import check_supported
from fxquant.integrations.ultralytics.datasets import Images, class_difference, images_of
from fxquant.integrations.ultralytics.modules import traceable
from fxquant.integrations.ultralytics.ptq import quantize_network
from fxquant.integrations.ultralytics.workflow import backend_for
from fxquant.utils.modules import copy_model, evaluating

_TRAINERS = {
    "detect": yolo.detect.DetectionTrainer,
    "segment": yolo.segment.SegmentationTrainer,
    "pose": yolo.pose.PoseTrainer,
    "obb": yolo.obb.OBBTrainer,
}
_RATE = 1e-6
_HIGHEST_RATE_FOR_FIXED_BN = 1e-5  # Above it, training needs BN to undo the drift of its inputs.
_FLOAT_FIRST = "QAT fine-tunes a trained model. Train in float on this dataset first, and start from that best.pt."


class QatTrainer(BaseTrainer):
    """Quantizes the model after training, and trains it further: ``YOLO("best.pt").train(..., trainer=QatTrainer)``.

    A subclass may set ``backend``, ``config`` and ``calibration``, the most images to calibrate on. It may also name a
    trainer of its own as a second base; without one, Ultralytics' trainer for the model's task is taken.
    """

    backend: ClassVar[BackendType | Backend | str | None] = None
    config: ClassVar[Mapping[str, object] | None] = None
    calibration: ClassVar[int] = 256

    # Ultralytics sets these.
    model: Any
    ema: Any
    metrics: Any
    fitness: Any

    def __new__(cls, cfg: Any = DEFAULT_CFG, overrides: dict[str, Any] | None = None, **_: Any) -> "QatTrainer":
        if not issubclass(cls, yolo.detect.DetectionTrainer):
            if (task := (overrides or {}).get("task", "detect")) not in _TRAINERS:
                raise ConfigError(f"QatTrainer trains models for {', '.join(_TRAINERS)}, and not for {task!r}.")
            cls = _for_task(cls, task)
        return object.__new__(cls)

    def __init__(self, cfg: Any = DEFAULT_CFG, overrides: dict[str, Any] | None = None, **options: Any) -> None:
        overrides = dict(overrides or {})
        if overrides.get("quantize") is not None:
            raise ConfigError("quantize= turns on Ultralytics' own QAT. Leave it out when you pass QatTrainer.")
        if overrides.get("distill_model"):
            raise ConfigError("QatTrainer cannot distill. Pass distill_model= to the training in float instead.")
        super().__init__(cfg, overrides if overrides.get("resume") else _with_recipe(overrides), **options)

    def get_model(self, cfg: Any = None, weights: Any = None, verbose: bool = True) -> nn.Module:
        """Return the model to train. One from an earlier run of QAT keeps its quantizers."""
        if weights is None:
            raise ConfigError(f"The model has no trained weights. {_FLOAT_FIRST}")
        check_supported(weights)
        if difference := class_difference(check_class_names(weights.names), self.data["names"]):
            raise ConfigError(f"{difference} {_FLOAT_FIRST}")
        if is_prepared(weights):
            if not self.resume:
                backend_for(weights, self.backend, self.config)
            return copy_model(weights).float().requires_grad_(True)
        if self.resume:
            raise ConfigError("This run trained in float. Resume it without QatTrainer, and start QAT from its result.")
        if weights.is_fused():
            raise ConfigError("The model is fused, so it cannot train. Open its checkpoint again with YOLO().")
        self.args.cls_remap = False  # It would give a renamed class untrained weights.
        model = super().get_model(cfg, weights, verbose)
        given = weights.state_dict()
        if lost := [key for key, x in model.state_dict().items() if key not in given or given[key].shape != x.shape]:
            raise ConfigError(f"The checkpoint has no weights that fit {lost[0]!r} on this dataset. {_FLOAT_FIRST}")
        return model

    def set_model_attributes(self) -> None:
        """Quantize the model. Ultralytics calls this on each rank, before it makes the optimizer, DDP and the EMA."""
        if not is_prepared(self.model):
            self.model.end2end = self.args.nms is False  # The head that the run validates.
            backend, model = backend_for(self.model, self.backend, self.config), traceable(self.model.eval())
            options = {"progress": RANK in (-1, 0), "sync": self.world_size > 1}
            self.model = quantize_network(model, self._calibration_images(), backend, self.config, **options).train()
        super().set_model_attributes()

    def _calibration_images(self) -> Images:
        """Return this rank's share of the training images, without augmentation."""
        wanted = self.args.imgsz if str(self.args.imgsz) != "-1" else self.model.ckpt_imgsz or DEFAULT_CFG.imgsz
        side = check_imgsz(wanted, stride=int(self.model.stride.max()), max_dim=1)
        with torch_distributed_zero_first(LOCAL_RANK):
            images = images_of(self.data, "train", (side, side), self.args.task, self.args.single_cls)
        chosen = images.some(self.calibration).indices
        share = chosen[distributed.get_rank() :: self.world_size] if self.world_size > 1 else chosen
        return Images(images.dataset, share or chosen)

    def _setup_train(self) -> None:
        super()._setup_train()
        if not self.resume:
            self._keep_start_as_best()

    def _keep_start_as_best(self) -> None:
        """Validate the model before it trains and save it as best.pt, so that only a better epoch replaces it."""
        if RANK in (-1, 0):
            LOGGER.info("Validating the quantized model before training...")
        batch = self.test_loader.collate_fn([self.test_loader.dataset[0]])
        with evaluating(self.ema.ema):  # The validator sums the parts of the loss that the trainer has seen.
            loss, self.loss_items = self.ema.ema(self.preprocess_batch(batch))
        self.loss = loss.sum()
        metrics, self.fitness = self.validate()
        if RANK in (-1, 0):
            self.metrics |= {key: value for key, value in metrics.items() if key in self.metrics}
            kept, self.save_period, self.epoch = self.save_period, 0, -1
            self.save_model()
            self.last.unlink()  # There is nothing to resume yet.
            self.save_period, self.epoch = kept, 0
        self.fitness = None  # Else an epoch that is not validated would count as the best.

    def _model_train(self) -> None:
        super()._model_train()
        for module in self.model.modules() if self.args.lr0 <= _HIGHEST_RATE_FOR_FIXED_BN else ():
            if isinstance(module, nn.modules.batchnorm._BatchNorm):
                module.eval()


def _for_task(cls: type[QatTrainer], task: str) -> type[QatTrainer]:
    return type(cls.__name__, (cls, _TRAINERS[task]), {"__module__": cls.__module__})


def _with_recipe(overrides: dict[str, Any]) -> dict[str, Any]:
    """Return the arguments with AdamW at a low rate, where the user has not chosen otherwise."""
    recipe = {"optimizer": "AdamW", "lr0": _RATE, "warmup_bias_lr": 0.0}
    if str(overrides.get("optimizer", "auto")).lower() != "auto":
        return recipe | overrides
    # A file of arguments lists Ultralytics' defaults, which its automatic choice ignores too.
    chosen = {key: x for key, x in overrides.items() if key not in recipe or x != getattr(DEFAULT_CFG, key)}
    return recipe | chosen | {"optimizer": "AdamW"}
