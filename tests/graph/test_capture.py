"""Tracing never bakes in a branch, and says what it could not trace."""

import builtins
import inspect
import sys
import threading

import pytest
import torch
import torch.nn.functional as F
from torch import fx, nn

import fxquant
from fxquant.errors import ConfigError
from fxquant.prepare_by_platform import CustomedTracer
from tests.graph import models
from tests.helpers import (
    Residual,
    activation_quantizers,
    assert_deploys,
    assert_equals_float,
    calibrated,
    cbr,
    export,
    images,
    lively,
    run,
    snr,
    train,
)


class Lambda(models.Base):
    def __init__(self, body):
        super().__init__()
        self.body = body

    def forward(self, x, extra):
        return self.body(self, self.a(x), extra)


def _or_default(value):
    return 2 if value is None else value


BRANCHES = {
    "required None": (lambda m, y, extra: y * _or_default(extra), [None, torch.tensor(3.0)]),
    "dict item": (lambda m, y, extra: y if extra.get("gain") is None else y * 2, [{}, {"gain": 1}]),
    "identity": (lambda m, y, extra: y * 2 if extra is True else y, [True, False]),
    "isinstance": (lambda m, y, extra: y * 2 if isinstance(extra, list) else y, [[1], 1]),
    "is_tensor": (lambda m, y, extra: y * 2 if torch.is_tensor(extra) else y, [torch.ones(1), 1]),
    "type": (lambda m, y, extra: y * 2 if type(extra) is int else y, [1, 1.0]),
    "hasattr": (lambda m, y, extra: y * 2 if hasattr(extra, "shape") else y, [torch.ones(1), 1]),
    "lookup": (lambda m, y, extra: y * {1: 5}.get(extra, 2), [1, 3]),
    "dtype": (lambda m, y, extra: y * 2 if extra.dtype is torch.int64 else y, [torch.ones(1), torch.tensor(1)]),
    "mode": (lambda m, y, extra: y * 2 if m.training is False else y, [0]),
}


@pytest.mark.parametrize(("body", "extras"), BRANCHES.values(), ids=list(BRANCHES))
def test_no_branch_is_baked_in(body, extras):
    model = lively(Lambda(body))
    prepared = fxquant.prepare_by_platform(model, "tensorrt", example_inputs=(images(), extras[0]))
    for extra in extras:
        assert_equals_float(model, prepared, images(), extra)


def test_a_branch_that_calibration_missed_gets_its_range_on_first_use():
    model, small, large = lively(models.ShapeBranch()), images(size=8), images(size=16)
    prepared = calibrated(model, batch=small)
    assert snr(model(large), prepared(large)) > 25
    assert not any(each.observing for each in activation_quantizers(prepared).values())


def test_the_plan_names_the_source_line():
    (untraced,) = fxquant.get_plan(fxquant.prepare_by_platform(models.ShapeBranch(), "tensorrt")).untraced
    line = inspect.getsourcelines(models.ShapeBranch.forward)[1] + 2
    assert (untraced.name, untraced.location) == ("", f"models.py:{line}")
    assert "shape" in untraced.reason


def test_only_the_untraceable_forward_stays_python():
    prepared = fxquant.prepare_by_platform(models.Detector(), "tensorrt")
    assert isinstance(prepared, fx.GraphModule)
    assert [each.name for each in fxquant.get_plan(prepared).untraced] == ["head"]
    assert prepared.names == ["cat", "dog"] and prepared.stride.tolist() == [8, 16]


def test_example_inputs_make_the_quantizers_of_untraced_code_but_set_no_range():
    prepared = fxquant.prepare_by_platform(models.Wrapped(), "tensorrt", example_inputs=images())
    shapes = {name: each.shape for name, each in prepared.named_parameters()}
    assert not any(each.calibrated for each in activation_quantizers(prepared).values())
    assert [op.kind.value for op in fxquant.get_plan(prepared).ops if "@" in op.name] == ["conv", "matmul"]
    fxquant.calibrate(prepared, [images()], progress=False)
    assert shapes == {name: each.shape for name, each in prepared.named_parameters()}


def test_asserts_are_kept():
    def body(model, y, extra):
        scope = {}
        exec("def check(y):\n    assert y.shape[0] == 4", scope)  # pytest would rewrite a plain assert.
        scope["check"](y)
        return y

    prepared = fxquant.prepare_by_platform(Lambda(body), "tensorrt")
    assert isinstance(prepared, fx.GraphModule) and len(prepared(images(4), 0)) == 4
    with pytest.raises(AssertionError):
        prepared(images(3), 0)


class Looped(models.Base):
    def forward(self, x):
        y = self.c(self.c(self.a(x)) * 10)
        for _ in range(len(x)):
            y = self.c(y)
        return y


def test_each_call_has_its_own_range_and_a_loop_shares_one():
    assert len(calibrated(Looped()).c.sites._modules) == 3
    scales = [each.scale.item() for each in activation_quantizers(calibrated(lively(models.SharedHead()))).values()]
    assert len(scales) == 3 and scales[2] > 3 * scales[1]


def test_tied_weights_stay_tied():
    prepared = train(calibrated(models.TiedWeights()), images())
    assert prepared.twin.weight is prepared.c.weight


def test_checkpointing_recomputes_with_the_quantizers():
    """One kind of checkpoint fails if recomputing differs from the first pass. The other must then agree with it."""
    config = {"extra_qconfig_dict": {"w_qscheme": {"bit": 3}}}
    prepared, x, gradients = calibrated(lively(models.Checkpointed()), config=config), images(), []
    for prepared.reentrant in (False, True):
        prepared.zero_grad()
        prepared(x).square().sum().backward()
        gradients.append([each.grad.clone() for each in prepared.parameters()])
    torch.testing.assert_close(*gradients)


def test_the_callers_model_and_the_interpreter_are_left_alone():
    model = lively(models.Noise())
    model.lock, model.cache = threading.Lock(), model.a(images())
    state, seed, tracer = {k: v.clone() for k, v in model.state_dict().items()}, torch.get_rng_state(), sys.gettrace()
    prepared = fxquant.prepare_by_platform(model, "tensorrt")
    assert torch.equal(seed, torch.get_rng_state()) and sys.gettrace() is tracer
    assert inspect.isbuiltin(builtins.isinstance) and "training" not in vars(nn.Module)
    train(prepared, images())
    torch.testing.assert_close(dict(model.state_dict()), state, rtol=0, atol=0)
    assert type(model.c) is nn.Conv2d


def test_hooks_still_fire():
    model, seen = Residual(), []
    for module in (model.first, model.conv):
        module.register_forward_hook(lambda module, args, output: seen.append(output.shape))
    prepared = fxquant.prepare_by_platform(model, "tensorrt")
    assert not seen
    prepared(images())
    assert seen == [(4, 16, 8, 8)] * 2


def test_leaf_module_and_custom_tracer():
    model = lively(nn.Sequential(Residual()))

    class Own(fx.Tracer):
        def call_module(self, m, forward, args, kwargs):
            calls.append(m)
            return super().call_module(m, forward, args, kwargs)

    calls = []
    for config, tracer in (
        ({"leaf_module": [Residual]}, None),
        (None, CustomedTracer(customed_leaf_module=[Residual])),
    ):
        prepared = fxquant.prepare_by_platform(model, "tensorrt", config, tracer)
        assert [node.target for node in prepared.graph.nodes if node.op == "call_module"] == ["0"]
        assert not fxquant.get_plan(prepared).float_ops
    assert_equals_float(model, fxquant.prepare_by_platform(model, "tensorrt", None, Own()), images())
    assert calls
    with pytest.raises(ConfigError, match=r"self\.training"):
        fxquant.prepare_by_platform(models.FunctionalDropout(), "tensorrt", None, Own())


def test_concrete_args_are_traced_and_guarded():
    model = lively(models.OptionalArgument())
    prepared = fxquant.prepare_by_platform(model, "tensorrt", {"concrete_args": {"mask": None}})
    assert isinstance(prepared, fx.GraphModule)
    assert_equals_float(model, prepared, images())
    with pytest.raises(ConfigError, match="concrete_args"):
        prepared(images(), 2.0)


class TwoEntryPoints(nn.Module):
    version = 3

    def __init__(self):
        super().__init__()
        self.body, self.head = cbr(3, 8), nn.Conv2d(8, 2, 1)

    def forward(self, x, target):
        return self.loss(self.inference(x), target)

    def inference(self, x):
        return self.head(self.body(x))

    def loss(self, y, target):
        return F.mse_loss(y.mean((1, 2, 3)), target) * self.version


def test_preserve_attr(tmp_path):
    model, x = lively(TwoEntryPoints()), images()
    prepared = fxquant.prepare_by_platform(model, "tensorrt", {"preserve_attr": {"": ["loss"]}})
    assert isinstance(prepared, fx.GraphModule) and prepared.loss(torch.ones(1, 1, 1, 1), torch.zeros(1)) == 3
    assert 20 < snr(model.inference(x), prepared.inference(x)) < 70

    prepared = calibrated(model, config={"preserve_attr": {"": ["inference"]}}, batch=(x, torch.zeros(4)))
    assert snr(prepared.inference(x), run(export(prepared, tmp_path, x, method="inference").onnx, x)) > 50
    assert len(prepared.head.sites._modules) == 1, "both entry points must use the quantizers that were trained"


class WithIntegers(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.linear = nn.Embedding(9, 8), nn.Linear(8, 8)

    def forward(self, batch):
        x = self.linear(self.embedding((batch["ids"] @ batch["shift"]) % 9))
        scores = x @ x.mT + (1 - batch["mask"][:, None]) * -1e9
        return scores.softmax(-1) @ x


@pytest.mark.parametrize("backend", ["tensorrt", "onnxruntime"])
def test_integers_and_masks_are_never_quantized(backend, tmp_path):
    model = WithIntegers().eval()
    batch = {"ids": torch.randint(300, (2, 6)), "shift": torch.eye(6).long(), "mask": torch.ones(2, 6).tril(3)}
    prepared = calibrated(model, backend, batch=batch)
    assert snr(model(batch), prepared(batch)) > 25
    assert (
        max(
            each.item()
            for name, each in prepared.state_dict().items()
            if name.endswith("max_val") and each.numel() == 1
        )
        < 100
    )
    assert min(each.min() for name, each in prepared.state_dict().items() if name.endswith("min_val")) > -100
    prepared(batch).sum().backward()
    assert all(each.grad is not None for each in prepared.parameters() if each.requires_grad)
    assert snr(prepared(batch), run(export(prepared, tmp_path, batch).onnx, *batch.values())) > 50


def test_lazy_layers_need_a_first_run(tmp_path):
    model = nn.Sequential(nn.LazyConv2d(4, 3))
    with pytest.raises(ConfigError, match="example_inputs"):
        fxquant.prepare_by_platform(model, "tensorrt")
    assert_deploys(calibrated(model, example_inputs=images()), tmp_path, images())
