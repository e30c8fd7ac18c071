"""Each pass leaves the result unchanged, fires where it should, and declines where it must."""

import itertools
from contextlib import nullcontext

import pytest
import timm.layers
import torch
import torchvision
from torch import fx, nn
from torch.utils._python_dispatch import TorchDispatchMode

import fxquant
from fxquant.graph.tracing.foreign_norms import canonicalize_norms
from fxquant.nn import FrozenBatchNorm
from tests.accel.comparing import reference_path
from tests.graph import models
from tests.graph.test_capture import Lambda
from tests.helpers import Residual, UNet, assert_equals_float, calibrated, cbr, images, lively, snr


def prepared_and_equal(model, *extra):
    prepared = fxquant.prepare_by_platform(lively(model), "tensorrt")
    assert_equals_float(model, prepared, images(), *extra)
    return prepared


def test_fusion_keeps_the_users_names_and_takes_mqbenchs():
    prepared = prepared_and_equal(model := Residual())
    state = prepared.state_dict()
    assert {*model.state_dict(), "conv.weight_fake_quant.scale", "x_post_act_fake_quantizer.scale"} <= state.keys()
    moved = {f"conv.{name}" if name.startswith("bn.") else name: value for name, value in state.items()}
    prepared.load_state_dict(moved | {"conv.bn.weight": torch.full((16,), 3.0)})
    assert prepared.conv.bn is prepared.bn and (prepared.bn.weight == 3).all()


@pytest.mark.parametrize(
    ("build", "reason"), [(models.SecondReader, "second reader"), (models.SharedConvOneNorm, "different operations")]
)
def test_an_inexact_fold_is_declined_with_its_reason(build, reason):
    prepared = prepared_and_equal(build())
    assert prepared.b[0].bn is None and reason in str(fxquant.get_plan(prepared))


def test_constant_scales_and_shifts_fold_and_go_on_training():
    model = models.LayerScale()
    prepared = prepared_and_equal(model)
    assert prepared.b[0].fused_activation == "relu"
    fxquant.calibrate(prepared, [x := images()], progress=False)
    assert snr(model(x), y := prepared(x)) > 25
    assert snr(*(torch.autograd.grad(out.sum(), each.gamma) for out, each in ((model(x), model), (y, prepared)))) > 20


@pytest.mark.parametrize(
    "constant", [torch.randn(16), torch.randn(8, 16, 1), torch.randn(1, 1, 8, 1, 1), torch.full((8, 1, 1), -1e9)]
)
def test_other_constants_do_not_fold(constant):
    model = Lambda(lambda m, y, _: m.c(y) + m.constant)
    model.constant = constant
    assert "shift" not in prepared_and_equal(model, 0).code


def test_identities_go_and_arguments_become_positional():
    model = nn.Sequential(nn.Identity(), models.Spellings())
    nodes = prepared_and_equal(model).graph.nodes
    assert not any(node.target == "0" or {"input", "weight", "mat2"} & node.kwargs.keys() for node in nodes)


def test_a_parameters_shape_is_a_constant():
    model = Lambda(lambda m, y, _: m.c(y) if m.weight.shape[0] == 8 and m.weight.dim() == 4 else y)
    assert isinstance(prepared_and_equal(model, 0), fx.GraphModule)


class Ghost(nn.BatchNorm2d):
    def forward(self, x):
        return torch.cat([nn.BatchNorm2d.forward(self, half) for half in x.chunk(2)])


class Doubling(torchvision.ops.FrozenBatchNorm2d):
    def forward(self, x):
        return 2 * super().forward(x)


def test_other_libraries_norms_are_known_by_what_they_compute():
    model = nn.Sequential(timm.layers.BatchNormAct2d(8), torchvision.ops.FrozenBatchNorm2d(8), Ghost(8), Doubling(8))
    canonicalize_norms(model)
    assert [type(each) for each in (model[0].norm, *model[2:])] == [nn.BatchNorm2d, Ghost, Doubling]
    assert type(model[1]).__bases__ == (FrozenBatchNorm, torchvision.ops.FrozenBatchNorm2d)


class ConvolutionInputs(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is torch.ops.aten.convolution.default:
            self.last = args[0]
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("training", [False, True])
def test_channels_last_does_not_show(layout, training):
    model, x = lively(UNet()), images().contiguous(memory_format=layout)
    prepared = calibrated(model).train(training)
    with ConvolutionInputs() as inputs:
        y = prepared(x)
    assert y.stride() == model(x).stride() and inputs.last.is_contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize("shape", [(2, 3, 4, 5), (2, 1, 4, 5), (1, 3, 4, 1), (2, 3, 1, 1), (2, 1, 1, 1)])
def test_the_output_has_the_float_layout_for_any_order_of_the_input(shape):
    model = nn.Sequential(nn.Conv2d(shape[1], 4, 3, padding=2), nn.Conv2d(4, 4, 1))
    prepared = calibrated(model, batch=torch.randn(shape))
    permuted = [torch.empty_permuted(shape, order).normal_() for order in itertools.permutations(range(4))]
    for x in (*permuted, torch.randn(shape)[:, :1].expand(shape)):
        assert prepared(x).stride() == model(x).stride(), x.stride()


class Negates(nn.Module):
    def forward(self, x):
        return x.neg_() if len(x) else x


class WritesThroughView(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.early, self.late = (nn.Conv2d(channels, 8, 1) for channels in (3, 8, 8))
        self.negates = Negates()

    def forward(self, x):
        y = self.stem(x)
        before = self.early(y)
        self.negates(y[:, :4].flatten(2))
        return before, self.late(y)


@pytest.mark.parametrize("accelerated", [True, False])
@torch.no_grad()
def test_untraced_code_may_write_into_a_view(accelerated):
    model, x = WritesThroughView(), images()
    with nullcontext() if accelerated else reference_path():
        assert snr(model(x), calibrated(model, batch=x)(x)) > 30


def test_a_narrow_strided_pointwise_convolution_stays_contiguous():
    prepared = calibrated(nn.Sequential(cbr(3, 4), cbr(4, 4), nn.Conv2d(4, 8, 1, 2)))
    with ConvolutionInputs() as inputs:
        y = prepared(images())
    y.sum().backward()
    assert inputs.last.shape[1] == 4 and inputs.last.is_contiguous()


def test_a_view_after_convolutions_works():
    model = lively(Lambda(lambda m, y, _: m.b(y).view(4, -1)))
    assert calibrated(model, batch=(images(), 0))(images(), 0).shape == (4, 8 * 16 * 16)


def test_a_long_chain_needs_no_recursion():
    model = nn.Sequential(*(cbr(3, 3) for _ in range(400))).eval()
    prepared = fxquant.prepare_by_platform(model, "onnxruntime")
    assert len(fxquant.get_plan(prepared).tensors) == 401
