"""What calibration decides besides ranges, so that the parameters are final before an optimizer or DDP sees them."""

import contextlib
from collections.abc import Callable

import torch
from torch import nn

from fxquant.custom_quantizer import get_plan
from fxquant.custom_quantizer.call_sites import Site, Sites
from fxquant.custom_quantizer.preparation import is_prepared, preparation_of
from fxquant.custom_quantizer.uncalibrated import mark_uncalibrated
from fxquant.errors import suggest
from fxquant.graph.sync.mixins import TracedForward
from fxquant.graph.untraced.mixins import PythonForward
from fxquant.graph.user_code import names_used
from fxquant.nn import QuantizedLayer
from fxquant.nn.ranges import quantizers
from fxquant.nn.switches import Switch
from fxquant.utils.logger import logger
from fxquant.utils.modules import copy_model, user_class
from fxquant.utils.random_state import random_state_kept


def find_training_sites(model: nn.Module, run: Callable[[nn.Module], object]) -> None:
    """Make the quantizers of untraced calls that only training reaches, by running a copy once in train mode."""
    classes = {user_class(each) for each in model.modules() if isinstance(each, PythonForward)}
    if not any("training" in names_used(cls, "forward") for cls in classes):
        return
    copy = copy_model(model, share_parameters=True).train()
    Switch().apply(copy)
    for module in copy.modules():
        module._forward_hooks = type(module._forward_hooks)()
        if hasattr(module, "running_mean"):
            module.training = False  # It could fail on one sample, or wait for other ranks.
    # A model that needs targets to train fails here. Its remaining quantizers are made in the first step.
    with contextlib.suppress(Exception), torch.no_grad(), random_state_kept(model):
        run(copy)
    for path, sites in copy.named_modules():
        for name, place in sites.places().items() if isinstance(sites, Sites) else ():
            model.get_submodule(path).site(name, place)  # type: ignore[operator]


def check_call_selectors(model: nn.Module) -> None:
    """Warn of each selector for a call in untraced code that has matched none. Only calibration shows those calls."""
    for part in filter(is_prepared, model.modules()):
        rules = preparation_of(part).rules
        for selector in (each for each in rules.config.layers if "@" in each):
            names = [op.name for op in get_plan(part).ops]
            if not any(rules.selects(selector, name) for name in names):
                logger.warning(
                    "%r in the config matches no call that calibration has seen, and so has had no effect. %s",
                    selector,
                    suggest(selector, names),
                )


def finalize(model: nn.Module) -> None:
    """Decide what the quantizers without a range do, and which quantizers train."""
    mark_uncalibrated(model, loaded=False)
    _freeze_bypassed(model)
    _freeze_outside_adapters(model)


def _freeze_outside_adapters(model: nn.Module) -> None:
    """Freeze the quantizers outside PEFT's adapters. They belong to the base model, which PEFT has frozen."""
    if any(isinstance(vars(each).get("peft_config"), dict) for each in model.modules()):
        layers = (each for each in model.modules() if isinstance(each, QuantizedLayer) and each.weight.requires_grad)
        saved = {quantizer for layer in layers for quantizer in quantizers(layer).values()}
        for quantizer in set(quantizers(model).values()) - saved:
            quantizer.requires_grad_(False)


def _freeze_bypassed(model: nn.Module) -> None:
    """Freeze the quantizers that untraced code goes around, since DDP waits for every trainable parameter."""
    borrowed = {site.plan.weight_owner for site in model.modules() if isinstance(site, Site)}
    for module in model.modules():
        if isinstance(module, QuantizedLayer):
            bypassed = module.sites is not None and module.sites.path in borrowed
        else:
            layers = (each for each in module.modules() if isinstance(each, QuantizedLayer))
            bypassed = isinstance(module, TracedForward) and any(each.sites and each.sites._modules for each in layers)
        for name, quantizer in quantizers(module).items() if bypassed else ():
            if not quantizer.calibrated and "@" not in name:
                quantizer.requires_grad_(False)
