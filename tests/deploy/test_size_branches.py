"""A branch on a dynamic size: the file is right on both sides, or fails on the other one, or is refused."""

import pytest
import torch
from torch import nn
from torch.export import Dim

import fxquant
from fxquant.convert_deploy import convert_onnx, deploy_any_batch
from fxquant.errors import ConfigError, ExportError
from tests.deploy.sessions import Session, assert_same, calibrated_on, deploy

LENGTH = {"x": {1: "length"}}


class Branching(nn.Module):
    def __init__(self, after):
        super().__init__()
        self.fc, self.after = nn.Linear(4, 8), after

    def forward(self, x):
        return self.after(self.fc(x))


def tokens(length=6, batch=2):
    return torch.randn(batch, length, 4)


def branching(after):
    return calibrated_on(Branching(after), {"x": tokens(batch=16)})


def damped_beyond(limit):
    return lambda y: y * 0.5 if y.shape[1] > limit else y


def flipped_if_odd(y):
    return y.flip(1) if y.shape[1] % 2 else y


def assert_fails(session, x):
    with pytest.raises(Exception, match="size_check"):
        session(x=x)


@pytest.mark.parametrize(
    ("after", "valid"),
    [
        (damped_beyond(40), "length <= 40"),
        (flipped_if_odd, r"Mod\(length, 2\) == 0"),
        (lambda y: y if y.shape[1] == 1 else y - y.mean(1, keepdim=True), "length >= 2"),
    ],
)
def test_a_branch_within_reach_is_refused_with_the_valid_sizes(after, valid, tmp_path):
    with pytest.raises(ExportError, match=f"valid for {valid}"):
        deploy(branching(after), tmp_path, tokens(), dynamic_axes=LENGTH)
    assert not list(tmp_path.iterdir())


def test_a_branch_between_two_sizes_is_refused(tmp_path):
    prepared = branching(lambda y: -y if y.shape[0] > y.shape[1] else y)
    with pytest.raises(ExportError, match="valid for batch <= length"):
        deploy(prepared, tmp_path, tokens(), dynamic_axes={"x": {0: "batch", 1: "length"}})


@pytest.mark.parametrize(
    ("after", "size", "right", "failing"),
    [
        (damped_beyond(40), Dim("length", min=2, max=40), (2, 40), (1, 41)),
        (flipped_if_odd, 2 * Dim("half"), (2, 50), (7,)),
        (damped_beyond(3000), "length", (1, 3000), (3001,)),
    ],
)
def test_the_file_fails_beyond_a_declared_or_distant_limit(after, size, right, failing, tmp_path):
    prepared = branching(after)
    result = deploy(prepared, tmp_path, tokens(), dynamic_axes={"x": {1: size}})
    session = Session(result)
    for x in map(tokens, right):
        assert_same(prepared(x), session(x=x))
    for x in map(tokens, failing):
        assert_fails(session, x)
    assert isinstance(size, Dim) or "raises an error unless length <= 3000" in str(result)


def test_a_shortcut_that_changes_nothing_is_exported(tmp_path):
    prepared = branching(lambda y: y[:, :10] if y.shape[1] > 10 else y)
    result = deploy(prepared, tmp_path, tokens(14), dynamic_axes=LENGTH)
    for x in map(tokens, (3, 10, 30)):
        assert_same(prepared(x), Session(result)(x=x))


def test_a_loop_over_a_dynamic_axis_is_refused(tmp_path):
    with pytest.raises(ExportError, match="fixes axis 1 of 'x' at 6"):
        deploy(branching(lambda y: sum(y.unbind(1))), tmp_path, tokens(), dynamic_axes=LENGTH)


def test_an_example_outside_the_declared_range_is_refused(tmp_path):
    with pytest.raises(ConfigError, match="size 6 in the example"):
        deploy(branching(torch.relu), tmp_path, tokens(), dynamic_axes={"x": {1: Dim("length", max=4)}})


def test_without_verification_the_file_fails_on_the_other_side(tmp_path):
    prepared = branching(damped_beyond(40))
    result, x = deploy(prepared, tmp_path, tokens(), dynamic_axes=LENGTH, verify=False), tokens(40)
    assert "length <= 40" in str(result) and "Not verified" in str(result)
    assert_same(prepared(x), Session(result)(x=x))
    assert_fails(Session(result), tokens(41))


def test_convert_onnx_refuses_a_branch_too(tmp_path):
    with pytest.raises(ExportError, match="valid for length <= 40"):
        convert_onnx(branching(damped_beyond(40)), None, tokens(), tmp_path / "net.onnx", dynamic_axes=LENGTH)


def test_a_batch_that_nobody_asked_for_stays_fixed_if_the_code_branches_on_it(tmp_path):
    prepared = branching(lambda y: -y if y.shape[0] > 4 else y)
    result = deploy_any_batch(prepared, tokens(), output_path=tmp_path)
    assert Session(result).session.get_inputs()[0].shape == [2, 6, 4]
    assert not fxquant.verify(prepared, result).sizes
