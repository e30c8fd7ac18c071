"""Convolutions run channels-last, but every result that code can see has the strides of the float model's."""

import itertools
import operator

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxquant
from tests.accel.comparing import backward_nodes, reference_path
from tests.helpers import calibrated, cbr, lively, snr

pytestmark = pytest.mark.usefixtures("no_size_limits")
SHAPE = (2, 8, 4, 6)


class Meeting(nn.Module):
    """Lets the result of two convolutions meet a tensor from elsewhere."""

    def __init__(self, meet):
        super().__init__()
        self.meet, self.main = meet, nn.Sequential(cbr(8, 8), cbr(8, 8, nn.Identity))
        self.side, self.whole, self.single = nn.Conv2d(8, 8, 1), nn.Conv2d(8, 8, SHAPE[2:]), nn.Conv2d(8, 1, 1)

    def forward(self, x, other):
        return self.meet(self, self.main(x), other)


MEETINGS = {
    "added": lambda m, y, z: y + z,
    "added to": lambda m, y, z: F.relu(z + y),
    "added in place": lambda m, y, z: operator.iadd(y, z),
    "added to in place": lambda m, y, z: operator.iadd(z.sin(), y),
    "added to a number": lambda m, y, z: operator.iadd(z.size(0), y),
    "a gate": lambda m, y, z: m.side(y.mean((2, 3), keepdim=True)).sigmoid() * z,
    "a broadcast term": lambda m, y, z: m.whole(y) + z,
    "a broadcast term in a chain": lambda m, y, z: m.side(m.whole(y) + z) * m.whole(z),
    "gated": lambda m, y, z: z[:, :, :1] * y,
    "of a higher rank": lambda m, y, z: y * z.expand(3, -1, -1, -1, -1),
    "concatenated": lambda m, y, z: torch.cat([y, z], 1),
    "two branches added": lambda m, y, z: m.side(z) + y,
    "two branches concatenated": lambda m, y, z: torch.cat([m.side(z), y], 1),
    "then pooled": lambda m, y, z: F.max_pool2d(z + y, 2),
    "then convolved": lambda m, y, z: m.side(F.relu(z + y)),
    "then averaged": lambda m, y, z: (z + y).mean(0, keepdim=True),
    "one channel": lambda m, y, z: m.single(y),
}


def in_order(order):
    return torch.empty_permuted(SHAPE, order).normal_()


def prepare(model, backend, other):
    prepared = fxquant.prepare_by_platform(model, backend)
    return fxquant.calibrate(prepared, [torch.randn(SHAPE)], forward=lambda model, x: model(x, other), progress=False)


@pytest.mark.parametrize("meeting", MEETINGS)
@pytest.mark.parametrize("backend", ["tensorrt", "onnxruntime"])
def test_a_result_has_the_float_strides_whatever_it_has_met(meeting, backend):
    model = lively(Meeting(MEETINGS[meeting]))
    prepared = prepare(model, backend, torch.randn(SHAPE))
    orders = (0, 1, 2, 3), (0, 2, 3, 1), (0, 1, 3, 2), (3, 2, 1, 0), (2, 0, 3, 1)
    for first, second, training in itertools.product(orders[:2], orders, (False, True)):
        if meeting == "one channel" and first != orders[0]:
            continue  # The strides of its one channel then depend on the kernel that torch picks.
        x, other = in_order(first), in_order(second)
        with torch.set_grad_enabled(training):
            y = prepared.train(training)(x, other)
            assert y.stride() == model.train(training)(x, other).stride(), (first, second, training)
            with reference_path():
                assert snr(prepared(x, other), y) > 35


def add_and_view(model, y, tokens):
    z = tokens.permute(0, 3, 1, 2)
    # Only an addition of a rounded tensor is fused, and ``z`` is rounded since a layer reads it.
    return model.side(z + y).permute(0, 2, 3, 1).view(-1, 8), model.single(z)


def test_a_view_works_after_a_permuted_tensor_is_added_and_the_addition_is_still_fused():
    model, x, tokens = lively(Meeting(add_and_view)), torch.randn(SHAPE), torch.randn(2, 4, 6, 8)
    prepared = prepare(model, "tensorrt", tokens)
    for each in (prepared, torch.compile(prepared, backend="eager", fullgraph=True, dynamic=True)):
        assert snr(model(x, tokens), each(x, tokens)) > 25
    assert "AddBackward" not in backward_nodes(prepared.train()(x, tokens)[0])


def test_a_later_weight_that_is_channels_last_makes_the_result_so():
    model, x = lively(Meeting(lambda m, y, z: y)), torch.randn(SHAPE)
    prepared = prepare(model, "tensorrt", x)
    for each in (model, prepared):
        each.main[1].to(memory_format=torch.channels_last)
    assert prepared(x, x).stride() == model(x, x).stride() != x.stride()


@torch.no_grad()
def test_an_integer_product_of_one_position_does_not_pass_for_channels_last():
    model, x = nn.Sequential(nn.ReLU(), nn.Conv2d(8, 128, 1), nn.Upsample(2)), torch.randn(256, 8, 1, 1)
    assert calibrated(model, "academic", batch=x)(x).stride() == model(x).stride()
