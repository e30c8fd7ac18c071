"""What capture takes from the internals of Python and torch works on this version, or says that it does not."""

import enum
import functools
import itertools
import operator
import random
from collections import deque
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import fxquant
from fxquant.errors import ConfigError
from fxquant.graph import cpython
from fxquant.graph.tracing import soundness, tracer


class Mode(enum.Enum):
    FAST = 1
    SLOW = 2


def with_options(y, **options):
    return y if options.get("mask") is None else y * 2


def build(body):
    """Return a model whose forward ends in ``body``. It is compiled here, since pytest rewrites asserts."""
    scope = {**globals(), "random": random, "operator": operator, "checkpoint": checkpoint, "SHIFT": 1}
    exec("def forward(self, x, extra):\n    y = self.norm(self.layer(x))\n    " + body.replace("\n", "\n    "), scope)
    model = type("Model", (nn.Module,), {"forward": scope["forward"]})()
    model.layer, model.norm, model.dtype = nn.Linear(4, 4), nn.BatchNorm1d(4), torch.float32
    return model.eval()


def reasons(model):
    return [each.reason for each in fxquant.get_plan(fxquant.prepare_by_platform(model, "tensorrt")).untraced]


MANY_NAMES = "if y is None: " + ", ".join(f"name{number}" for number in range(300)) + "\n"
MASKS = [None, torch.ones(1)]
HIDDEN_BRANCHES = {
    "enum": ("return y * 2 if extra is Mode.FAST else y", list(Mode)),
    "keyword": ("return with_options(y, mask=extra)", MASKS),
    "list item": ("both = [y, extra]\nreturn y if both[-1] is None else y * 2", MASKS),
    "indexed item": ("both, i = (y, extra), 1\nreturn y if both[i] is None else y * 2", MASKS),
    "attribute": ("batch = SimpleNamespace(mask=extra)\nreturn y if batch.mask is None else y * 2", MASKS),
    "picked": ("def second(a, b):\n    return b\nreturn y if second(y, extra) is None else y * 2", MASKS),
    "popped": ("options = {'mask': extra}\nreturn y if options.pop('mask') is None else y * 2", MASKS),
    "item of a display": ("return y if (y, extra)[-1] is None else y * 2", MASKS),
    "next": ("return y if next(iter([extra])) is None else y * 2", MASKS),
    "computed index": ("both = [y, extra]\nreturn y if both[len(both) - 1] is None else y * 2", MASKS),
    "slice": ("both = [y, extra]\nreturn y if both[1:][0] is None else y * 2", MASKS),
    "attribute as key": ("held = {self.dtype: extra}\nreturn y if held.get(self.dtype) is None else y * 2", MASKS),
    "getattr": ("batch = SimpleNamespace(mask=extra)\nreturn y if getattr(batch, 'mask') is None else y * 2", MASKS),
    "conditional": ("return y if (extra if self.dtype else None) is None else y * 2", MASKS),
    "chained": ("none = SimpleNamespace(mask=None)\nreturn y if extra is none.mask is None else y * 2", MASKS),
    "operator": ("return y if operator.is_none(extra) else y * 2", MASKS),
    "class": ("return y * 2 if issubclass(extra.__class__, int) else y", [1, 1.0]),
    "type of an item": ("both = [y, extra]\nreturn y * 2 if type(both[1]) == int else y", [1, 1.0]),
    "text": ("return y * 2 if 'float' in str(extra.dtype) else y", [torch.ones(1), torch.tensor(1)]),
    "format": ("return getattr(torch, f'{extra}', torch.sin)(y)", ["relu", "tanh"]),
    "dtype": ("return y * 2 if extra.dtype is self.dtype else y", [torch.ones(1), torch.tensor(1)]),
    "default": ("return y * getattr(extra, 'scale', 3)", [SimpleNamespace(scale=2), None]),
}
BRANCHES = HIDDEN_BRANCHES | {
    "walrus": ("return y if (mask := extra[0]) is None else y * 2", [[None], [1]]),
    "one line": ("mask = extra; return y if mask is None else y * 2", MASKS),
    "comprehension": ("return sum([y if each is None else y * 2 for each in (extra, 1)])", MASKS),
    "match": ("match extra:\n    case [_]: return y * 2\nreturn y", [[1], 1]),
    "after many names": (MANY_NAMES + "return y * 2 if type(extra) is int else y", [1, 1.0]),
}


@pytest.mark.parametrize(("body", "extras"), BRANCHES.values(), ids=list(BRANCHES))
def test_a_branch_on_identity_or_presence_is_taken_in_every_call(body, extras):
    model, x = build(body), torch.randn(8, 4)
    prepared = fxquant.prepare_by_platform(model, "tensorrt")
    fxquant.disable_all(prepared)
    for extra in extras:
        torch.testing.assert_close(prepared(x, extra), model(x, extra))


@pytest.mark.parametrize(("body", "extras"), HIDDEN_BRANCHES.values(), ids=list(HIDDEN_BRANCHES))
def test_a_state_that_was_saved_with_such_a_branch_traced_still_loads(body, extras):
    model, x = build(body), torch.randn(8, 4)
    with soundness.tracing_as_in_format1():
        old = fxquant.prepare_by_platform(model, "tensorrt")
    fxquant.calibrate(old, [(x, extras[0])], forward=lambda each, batch: each(*batch), progress=False)
    new = fxquant.prepare_by_platform(model, "tensorrt")
    new.load_state_dict(old.state_dict())
    assert torch.equal(new(x, extras[0]), old(x, extras[0]))


@pytest.mark.parametrize(
    "body",
    [
        "assert y.shape[0] > 1, 'too few'\nreturn y",
        "rows, columns = y.shape\nreturn y.view(columns, rows)",
        "return y if isinstance(y, torch.Tensor) and hasattr(y, 'shape') else None",
        "both = [y, None]\nreturn y if both[0] is not None and both[1] is None else None",
        "return y.view(y.shape[0], -1 if self.dtype is torch.float32 else 4)",
        "return y.to(getattr(y, 'dtype', None)) + getattr(extra, 'shift')",
        "torch._assert(y.shape[1] == 4, f'{y.shape[1]} columns')\nreturn y",
        "ones = torch.zeros(4)\nones[1:].add_(1)\nreturn y * ones",
        "return y * all(each for each in (1, 2))",
    ],
)
def test_harmless_code_is_traced(body):
    assert reasons(build(body)) == []


def test_a_read_after_many_names_is_seen():
    assert reasons(build(MANY_NAMES + "return y + random.random()")) == ["it draws random numbers"]


def test_a_global_that_was_read_is_guarded():
    model, x = build("return y + SHIFT"), torch.randn(8, 4)
    fxquant.disable_all(prepared := fxquant.prepare_by_platform(model, "tensorrt"))
    assert not fxquant.get_plan(prepared).untraced
    before = prepared(x, None)
    model.forward.__globals__["SHIFT"] += 2
    torch.testing.assert_close(prepared(x, None), before + 2)


def counter():
    count = 0

    def step():
        nonlocal count
        count += 1
        return count

    return step


# How to make a value that outlives the call, and code that changes it as STATE and gives a number.
EFFECTS = {
    "list": (list, "STATE.append(1)\nn = len(STATE)"),
    "dict": (lambda: {"n": 0}, "n = STATE['n'] = STATE['n'] + 1"),
    "deque": (deque, "STATE.append(1)\nn = len(STATE)"),
    "list in an object": (lambda: SimpleNamespace(seen=[]), "STATE.seen.append(1)\nn = len(STATE.seen)"),
    "setattr": (lambda: SimpleNamespace(n=0), "setattr(STATE, 'n', STATE.n + 1)\nn = STATE.n"),
    "array": (lambda: np.zeros(1), "STATE[0] += 1\nn = float(STATE[0])"),
    "tensor in a list": (lambda: [torch.zeros(1)], "n = STATE[0].add_(1)"),
    "iterator": (lambda: itertools.count(1), "n = next(STATE)"),
    "closure": (counter, "n = STATE()"),
    "default": (lambda: lambda seen=[]: seen.append(1) or len(seen), "n = STATE()"),
}


@pytest.mark.parametrize("place", ["STATE", "self.state"])
@pytest.mark.parametrize(("make", "body"), EFFECTS.values(), ids=list(EFFECTS))
def test_a_side_effect_happens_once_in_every_call(make, body, place):
    model, x = build(body.replace("STATE", place) + "\nreturn y * n"), torch.randn(8, 4)
    model.state = model.forward.__globals__["STATE"] = make()
    prepared = fxquant.prepare_by_platform(model, "tensorrt")
    fxquant.disable_all(prepared)
    for count in (1, 2, 3):
        torch.testing.assert_close(prepared(x, None), count * model.norm(model.layer(x)))


@dataclass(slots=True)
class Slotted:
    scale: float = 1.0


SETTINGS = SimpleNamespace(scale=1.0, table={"scale": 1.0}, scales=(1.0,))


class ReadsSettings(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.slotted = nn.Linear(4, 4), Slotted()

    def forward(self, x):
        return self.layer(x) * (SETTINGS.scale * SETTINGS.table["scale"] * SETTINGS.scales[0] * self.slotted.scale)


def test_a_setting_inside_an_object_or_a_container_takes_effect(monkeypatch):
    prepared, x = fxquant.prepare_by_platform(ReadsSettings().eval(), "tensorrt"), torch.randn(8, 4)
    fxquant.disable_all(prepared)
    y = prepared(x)
    assert not fxquant.get_plan(prepared).untraced
    torch.testing.assert_close(torch.compile(prepared, backend="eager", fullgraph=True)(x), y)
    monkeypatch.setattr(SETTINGS, "scale", 2.0)
    torch.testing.assert_close(prepared(x), 2 * y)
    monkeypatch.setitem(SETTINGS.table, "scale", 2.0)
    torch.testing.assert_close(prepared(x), 4 * y)
    monkeypatch.setattr(SETTINGS, "scales", (2.0,))
    torch.testing.assert_close(prepared(x), 8 * y)
    prepared.slotted.scale = 2.0
    torch.testing.assert_close(prepared(x), 16 * y)


@pytest.fixture
def unchecked(monkeypatch):
    """Make the checks run again, and forget their outcome afterwards."""
    monkeypatch.setattr(tracer, "_passes_self_check", functools.cache(tracer._passes_self_check.__wrapped__))
    monkeypatch.setattr(cpython, "_reaches_checkpoints", functools.cache(cpython._reaches_checkpoints.__wrapped__))


FAULTS = {
    "no trace function": (cpython.Monitor, "resume", lambda self: None),
    "unknown instructions": (cpython, "_events", lambda code: cpython._Events({}, {}, {})),
    "an if passes for an assert": (cpython, "is_asserting", lambda frame: True),
    "a loop passes for unpacking": (cpython, "unpacked_count", lambda frame: 1),
    "isinstance is not replaced": (cpython.Monitor, "_seen_by_caller", lambda self, value: value),
    "a crash": (cpython, "_events", None),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_an_unreliable_tracer_leaves_every_forward_in_python(fault, unchecked, monkeypatch, caplog):
    monkeypatch.setattr(*FAULTS[fault])
    model, x = build("return y if extra is None else y * 2"), torch.randn(8, 4)
    assert "not reliable" in reasons(model)[0]
    prepared = fxquant.prepare_by_platform(model, "tensorrt")
    assert caplog.text.count("every forward stays Python") == 1
    fxquant.calibrate(prepared, [x], forward=lambda each, batch: each(batch, None), progress=False)
    for extra in MASKS:
        assert 0 < (prepared(x, extra) - model(x, extra)).abs().max() < 0.1


def run_in_python(body, reentrant=False):
    model = build(f"len(x)\n{body}")
    model.attention, model.reentrant = nn.MultiheadAttention(4, 2), reentrant
    prepared, x = fxquant.prepare_by_platform(model, "tensorrt"), torch.randn(8, 4)
    fxquant.calibrate(prepared, [x], forward=lambda each, batch: each(batch, None), progress=False)
    prepared(x, None).sum().backward()
    return [op.kind.value for op in fxquant.get_plan(prepared).ops if "@" in op.name and not op.reason]


ATTENDS = "return self.attention(y, y, y)[0]"
CHECKPOINTS = "return checkpoint(lambda z: z @ z.T, y, use_reentrant=self.reentrant)"


@pytest.mark.parametrize("redispatch", [True, False])
def test_the_products_inside_attention_are_found(redispatch, monkeypatch):
    if not redispatch:
        monkeypatch.delattr(torch.overrides, "redispatch_function", raising=False)
    assert sorted(run_in_python(ATTENDS)) == 4 * ["linear"] + 2 * ["matmul"]


@pytest.mark.parametrize("body", [F.multi_head_attention_forward, lambda x, *args, **kwargs: (x, None)])
def test_attention_that_cannot_be_seen_into_is_an_error(body, monkeypatch):
    monkeypatch.setattr(cpython, "attention_body", body)
    with pytest.raises(ConfigError, match=r"cannot quantize nn\.MultiheadAttention"):
        run_in_python(ATTENDS)


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_is_reached_or_is_an_error(reentrant, unchecked, monkeypatch):
    assert run_in_python(CHECKPOINTS, reentrant) == ["matmul"]
    cpython._reaches_checkpoints.cache_clear()
    monkeypatch.setattr(cpython, "_wrap_recomputation", lambda frames, wrap: None)
    with pytest.raises(ConfigError, match="turn checkpointing off"):
        run_in_python(CHECKPOINTS, reentrant)
