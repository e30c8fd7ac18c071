"""Turns a float model into one that simulates a backend."""

import functools
from collections.abc import Collection, Mapping

import torch
from torch import fx, nn

from fxquant.config import Config
from fxquant.custom_quantizer.backends import BACKENDS as ParamsTable
from fxquant.custom_quantizer.backends import Backend, BackendType, get_backend
from fxquant.custom_quantizer.factory import FakeQuantizeDict, ObserverDict
from fxquant.custom_quantizer.migration.format1 import accept_format1_states
from fxquant.custom_quantizer.migration.narrow_convs import accept_narrow_convolutions
from fxquant.custom_quantizer.pipeline import Placement, quantize_capture
from fxquant.custom_quantizer.preparation import PlainRoot, Preparation, is_prepared
from fxquant.custom_quantizer.replanning.region import Replanner
from fxquant.custom_quantizer.replanning.whole_model import Preparer, follow_peft_unloading
from fxquant.custom_quantizer.rules import LayerSettings, Rules, function_name
from fxquant.custom_quantizer.stored_weights import adopt_stored
from fxquant.errors import ConfigError
from fxquant.graph.configured_capture import CustomedTracer, capture_as_configured
from fxquant.graph.ops import module_op
from fxquant.graph.sync.install import install_regions
from fxquant.nn.batch_norm import freeze
from fxquant.nn.switches import Switch
from fxquant.training.batch_norm import batch_norms, convert_merge_bn
from fxquant.utils.batches import run_batch
from fxquant.utils.modules import copy_model, evaluating, extend, has_hooks, hooks_set_aside, unwrap, user_class

__all__ = [
    "BackendType",
    "CustomedTracer",
    "FakeQuantizeDict",
    "ObserverDict",
    "ParamsTable",
    "get_qconfig_by_platform",
    "prepare_by_platform",
]


@torch.inference_mode(False)  # This also turns gradients on, and restores both modes even after an interrupt.
def prepare_by_platform(
    model: nn.Module,
    deploy_backend: BackendType | Backend | str,
    prepare_custom_config_dict: Mapping[str, object] | None = None,
    custom_tracer: fx.Tracer | None = None,
    is_qat: bool = True,
    freeze_bn: bool = False,
    *,
    example_inputs: object = None,
) -> nn.Module:
    """Return a copy of ``model`` with fused layers, and fake quantizers where the backend computes in integers.

    The result is of the model's class, and a ``GraphModule`` too if the model's own forward can be traced.
    Observers and fake quantization are both on. ``is_qat`` changes nothing, as one model serves both PTQ and QAT.
    ``freeze_bn`` makes every BN use its running statistics in training too.

    ``example_inputs`` (a tensor, a tuple of arguments or a dict of keyword arguments) are run once, so that the
    quantizers of untraced code exist before calibration. They fix no branch and set no range.
    """
    backend, config = get_backend(deploy_backend), Config.parse(prepare_custom_config_dict, function_name)
    model = working_copy(model, example_inputs)
    _prepare_in_place(model, backend, config, custom_tracer, freeze_bn)
    if example_inputs is not None:
        Switch().apply(model)
        _run(model, example_inputs)
        Switch(observe="", quantize="").apply(model)
    return model


@torch.inference_mode(False)
def prepare_for_checkpoint(
    model: nn.Module,
    backend: Backend,
    config: Mapping[str, object],
    custom_tracer: fx.Tracer | None,
    freeze_bn: bool,
    unhooked: Collection[str],
) -> None:
    """Prepare ``model`` in place, as if the ``unhooked`` modules had no hooks. The hooks still run."""
    parsed = Config.parse(config, function_name)
    with hooks_set_aside(each for name, each in model.named_modules() if has_hooks(each) and name in unhooked):
        _prepare_in_place(model, backend, parsed, custom_tracer, freeze_bn)


@torch.inference_mode(False)
def _prepare_in_place(
    model: nn.Module, backend: Backend, config: Config, custom_tracer: fx.Tracer | None, freeze_bn: bool
) -> None:
    """Trace, fuse, plan and insert. Then install the graphs, and the hooks that plan again after a change."""
    rules = Rules(model, backend, config)
    adopt_stored({module: path for path, module in model.named_modules()}, rules)
    found = capture_as_configured(model, config, custom_tracer)
    freeze_bn = freeze_bn or config.batch_norm == "frozen"
    for norm in batch_norms(model) if freeze_bn else ():
        freeze(norm)
    plan = quantize_capture(found, rules, placement := Placement())
    install_regions(found.regions, found.exposed, functools.partial(Replanner.of, found, rules, placement))
    if user_class(model) is type(model):
        extend(model, PlainRoot)
    custom_code = ("extra_passes",) * bool(config.passes) + ("custom_tracer",) * (custom_tracer is not None)
    Preparation(rules, plan, freeze_bn, custom_code).attach_to(model)
    if config.batch_norm == "merged":
        convert_merge_bn(model)
    preparer = Preparer(_prepare_in_place, config.passes, custom_tracer)
    accept_format1_states(model, plan, preparer.prepare_again)
    accept_narrow_convolutions(model, plan, preparer)
    follow_peft_unloading(model, preparer)


def get_qconfig_by_platform(
    deploy_backend: BackendType | Backend | str, extra_qparams: Mapping[str, object] | None
) -> LayerSettings:
    """Return the weight and activation settings that a backend and an ``extra_qconfig_dict`` give."""
    config = Config.parse({"extra_qconfig_dict": extra_qparams}, function_name)
    return Rules(nn.Module(), get_backend(deploy_backend), config).settings("")


@torch.inference_mode(False)
def working_copy(model: nn.Module, example_inputs: object = None) -> nn.Module:
    """Return the copy of a float model that is prepared in its place."""
    if not isinstance(model, nn.Module):
        raise ConfigError(f"Expected a torch.nn.Module, not {type(model).__name__}.")
    if any(is_prepared(module) for module in model.modules()):
        raise ConfigError("The model, or a part of it, is prepared already. Pass the float model.")
    model = copy_model(unwrap(model))
    if any(isinstance(each, nn.UninitializedParameter) for each in model.parameters()):
        if example_inputs is None:
            raise ConfigError("The model has lazy layers with no weights yet. Run it once, or pass example_inputs.")
        _run(model, example_inputs)
    return nn.Sequential(model).train(model.training) if module_op(model) and not model._modules else model


def _run(model: nn.Module, inputs: object) -> None:
    with evaluating(model):
        run_batch(model, inputs, labelled=False)
