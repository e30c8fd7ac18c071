"""Every tensor given is an input of the file and every tensor returned an output, or the export is refused."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pytest
import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

import fxquant
from fxquant.analysis.deployment import Deployment
from fxquant.errors import ConfigError, ExportError
from tests.deploy.sessions import Session, assert_same, calibrated_on, deploy


@dataclass(frozen=True)
class Frame:
    points: Tensor
    weights: Tensor


class Pair(NamedTuple):
    points: Tensor
    weights: Tensor


class Plain:
    def __init__(self, points, weights):
        self.points, self.weights = points, weights


class Slots:
    __slots__ = ("points", "weights")
    __init__ = Plain.__init__


class Registered(Slots):
    __slots__ = ()


pytree.register_pytree_node(Registered, lambda x: ([x.points, x.weights], None), lambda items, _: Registered(*items))


class Pooling(nn.Module):
    """Takes a container of points and weights, and returns one of the same type."""

    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(6, 8)

    def forward(self, frame):
        points, weights = frame.values() if isinstance(frame, dict) else (frame.points, frame.weights)
        y = self.fc(points) * weights
        return type(frame)(points=y, weights=y.sum(1))


class Keywords(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(6, 8)

    def forward(self, x, shift=None, *, scale=1.0, **extras):
        y = self.fc(x) * scale + (0 if shift is None else shift)
        return y.masked_fill(~extras["keep"], 0) if "keep" in extras else y


class Optional(nn.Module):
    def __init__(self, wrap=lambda y: y):
        super().__init__()
        self.fc, self.wrap = nn.Linear(6, 8), wrap

    def forward(self, x, extra=None):
        return self.wrap(self.fc(x))


def points():
    return torch.randn(4, 5, 6)


@pytest.mark.parametrize("kind", [dict, Frame, Pair, Plain, Registered])
def test_tensors_pass_through_containers(kind, tmp_path):
    def frame():
        return kind(points=points(), weights=torch.rand(4, 5, 1))

    prepared = calibrated_on(Pooling(), {"frame": frame()})
    session = Session(deploy(prepared, tmp_path, {"frame": frame()}))
    keys = ["0", "1"] if kind is Registered else ["points", "weights"]
    assert session.inputs == [f"frame_{key}" for key in keys]
    x, weights = points(), torch.rand(4, 5, 1)
    expected = prepared(kind(points=x, weights=weights))
    expected = list(expected.values()) if kind is dict else [expected.points, expected.weights]
    assert_same(expected, session(**dict(zip(session.inputs, (x, weights), strict=True))))


def test_keywords_in_any_order_are_inputs_and_numbers_are_named(tmp_path):
    def tensors():
        return {"keep": torch.rand(4, 5, 1) > 0.5, "shift": torch.randn(8), "x": points()}

    prepared = calibrated_on(Keywords(), tensors())
    result, fresh = deploy(prepared, tmp_path, tensors() | {"scale": 3.0}), tensors()
    assert_same(prepared(**fresh, scale=3.0), Session(result)(**fresh))
    assert any("example's values of 'scale'" in note for note in result.notes)


def test_shapes_by_name_reach_the_parameters_of_those_names(tmp_path):
    prepared = calibrated_on(Keywords(), {"x": points(), "shift": torch.randn(8)})
    result = fxquant.convert_deploy(prepared, "tensorrt", {"shift": [8], "x": [4, 5, 6]}, output_path=tmp_path)
    fresh = {"x": points(), "shift": torch.randn(8)}
    assert_same(prepared(**fresh), Session(result)(**fresh))


def test_one_tensor_given_twice_makes_two_inputs(tmp_path):
    class Difference(Optional):
        def forward(self, x, extra):
            return self.fc(x) - self.fc(extra).flip(0), extra

    prepared, x = calibrated_on(Difference(), {"x": points(), "extra": points()}), points()
    session, fresh = Session(deploy(prepared, tmp_path, (x, x))), {"x": points(), "extra": points()}
    assert session.inputs == ["x", "extra"]
    assert_same(prepared(**fresh), session(**fresh))


@pytest.mark.parametrize(
    ("example", "message"),
    [
        (lambda x: {"x": x, "padding": x}, "key 'padding'"),
        (lambda x: (x, Slots(x, x)), "argument 'extra'.*Slots"),
        (lambda x: (x, lambda: x), "argument 'extra'.*function"),
        (lambda x: (x, {"sets": {x}}), "argument 'extra'.*set"),
        (lambda x: (x, Frame(x, np.ones(3))), "argument 'extra'.*ndarray"),
    ],
)
def test_data_that_cannot_be_an_input_is_refused_by_name(example, message, tmp_path):
    with pytest.raises(ExportError, match=message):
        deploy(calibrated_on(Optional(), {"x": points()}), tmp_path, example(points()))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("wrap", "message"),
    [
        (lambda y: {"y": y, "rest": Slots(y, y)}, "result 'rest' is a Slots"),
        (lambda y: {"y": y, "rest": y.detach().numpy()}, "result 'rest' is a ndarray"),
        (lambda y: None, "returns no tensor"),
    ],
)
def test_data_that_cannot_be_an_output_is_refused_by_name(wrap, message, tmp_path):
    with pytest.raises(ExportError, match=message):
        deploy(calibrated_on(Optional(wrap), {"x": points()}), tmp_path, points())


def test_a_dict_argument_goes_by_its_keys_in_any_order(tmp_path):
    class Ratio(Optional):
        def forward(self, frame):
            return self.fc(frame["near"]) - frame["far"].sum(-1, keepdim=True)

    model, example, fresh = Ratio(), {"near": points(), "far": points()}, {"far": points(), "near": points()}
    prepared = calibrated_on(model, {"frame": example}, backend="onnxruntime")
    module = fxquant.convert_to_int8(prepared, (example,))
    assert_same(prepared(fresh), module(fresh), 35)
    module.save(tmp_path / "net.onnx")
    assert_same(prepared(fresh), Deployment(model, tmp_path / "net.onnx", "onnxruntime")(fresh), 35)
    with pytest.raises(ConfigError, match=r"frame_(far|other)"):
        module({"near": points(), "other": points()})


def test_an_int8_module_takes_and_checks_the_same_call():
    def tensors():
        return {"keep": torch.rand(4, 5, 1) > 0.5, "x": points()}

    prepared, fresh = calibrated_on(Keywords(), tensors(), backend="onnxruntime"), tensors()
    module = fxquant.convert_to_int8(prepared, tensors() | {"scale": 3.0})
    assert_same(prepared(**fresh, scale=3.0), module(fresh["x"], scale=3.0, keep=fresh["keep"]), 40)
    with pytest.raises(ConfigError, match=r"scale=3\.0, not 2\.0"):
        module(**fresh, scale=2.0)
    with pytest.raises(ConfigError, match=r"scale=3\.0, not 1\.0"):
        module(**fresh)
