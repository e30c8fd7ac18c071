"""A prepared model follows the values outside its modules, by a guard or by leaving a forward in Python."""

import contextlib
import contextvars
import copy
import functools
import os
import pickle
import threading
import time
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import fxquant
from fxquant.graph.tracing import soundness
from tests.helpers import calibrated

SCALE, LOCAL = contextvars.ContextVar("scale", default=1), threading.local()
TABLE, SETTINGS, LOG = torch.ones(4), SimpleNamespace(scale=1), []
ACTIVATION = torch.relu


class Model(nn.Module):
    scale = 1

    def __init__(self, finish):
        super().__init__()
        self.layer, self.norm, self.finish = nn.Linear(4, 4), nn.BatchNorm1d(4), finish
        self.gain, self.tables = 1, [torch.ones(4)]
        self.eval()

    def forward(self, x):
        return self.finish(self, self.norm(self.layer(x)))


def helper(y):
    return y + 1


def activate(model, y):
    return ACTIVATION(helper(y))


def read_scale(settings):
    return settings.scale


def closing_over_a_number():
    scale = 1

    def change(model, patch):
        nonlocal scale
        scale = 2

    return lambda model, y: y * scale, change


def closing_over(value, use, change):
    return lambda model, y: y * use(value), lambda model, patch: change(value)


def rebinding(name, value):
    return lambda model, patch: patch.setitem(globals(), name, value)


def redefine_helper(model, patch):
    """Change only a constant, as running a notebook's cell again may do."""
    code = helper.__code__
    patch.setattr(helper, "__code__", code.replace(co_code=(lambda y: y + 2).__code__.co_code))


def with_a_keyword_default():
    def finish(model, y, *, settings=SimpleNamespace(scale=1)):  # noqa: B008
        return y * settings.scale

    return finish, lambda model, patch: patch.setattr(finish.__kwdefaults__["settings"], "scale", 2)


def from_a_file_that_is_not_imported():
    scope = {"__name__": "loaded_by_path", "FACTOR": 1}
    exec("def finish(model, y):\n    return y * FACTOR", scope)
    return scope["finish"], lambda model, patch: patch.setitem(scope, "FACTOR", 2)


# How the forward ends, and a change after which it computes something else.
GUARDED = {
    "number in a closure": closing_over_a_number(),
    "dict in a closure": closing_over({"scale": 1}, lambda x: x["scale"], lambda x: x.update(scale=2)),
    "object in a closure": closing_over(SimpleNamespace(scale=1), read_scale, lambda x: setattr(x, "scale", 2)),
    "keyword default": with_a_keyword_default(),
    "global of a file that is not imported": from_a_file_that_is_not_imported(),
    "torch's function": (activate, rebinding("ACTIVATION", torch.tanh)),
    "own function": (activate, rebinding("helper", lambda y: y - 1)),
    "function of the same name": (activate, redefine_helper),
    "global object": (lambda m, y: y * read_scale(SETTINGS), lambda m, patch: patch.setattr(SETTINGS, "scale", 2)),
    "type(self)": (lambda m, y: y * type(m).scale, lambda m, patch: patch.setattr(Model, "scale", 2)),
    "__class__": (lambda m, y: y * m.__class__.scale, lambda m, patch: patch.setattr(Model, "scale", 2)),
}
IN_PYTHON = {
    "environ": (lambda m, y: y * int(os.environ.get("FX_SCALE", 1)), lambda m, patch: patch.setenv("FX_SCALE", "2")),
    "getenv": (lambda m, y: y * int(os.getenv("FX_SCALE", "1")), lambda m, patch: patch.setenv("FX_SCALE", "2")),
    "context variable": (lambda m, y: y * SCALE.get(), lambda m, patch: SCALE.set(SCALE.get() + 1)),
    "thread": (lambda m, y: y * getattr(LOCAL, "scale", 1), lambda m, patch: patch.setattr(LOCAL, "scale", 2, False)),
    "global tensor": (lambda m, y: y * TABLE, rebinding("TABLE", torch.zeros(4))),
    "arithmetic on it": (lambda m, y: y * (TABLE + 1), lambda m, patch: TABLE.add_(1)),
    "item of a listed tensor": (lambda m, y: y * m.tables[0][0].item(), lambda m, patch: m.tables[0].add_(1)),
    "tensor in a closure": closing_over(torch.ones(4), lambda x: x.exp(), lambda x: x.add_(1)),
    "vars": (lambda m, y: y * vars(m)["gain"], lambda m, patch: setattr(m, "gain", 2)),
    "__dict__": (lambda m, y: y * m.__dict__["gain"], lambda m, patch: setattr(m, "gain", 2)),
    "globals": (lambda m, y: y * globals()["SETTINGS"].scale, lambda m, patch: patch.setattr(SETTINGS, "scale", 2)),
}


def unrounded(model, config=None):
    fxquant.disable_all(prepared := fxquant.prepare_by_platform(model, "tensorrt", config))
    return prepared


@pytest.mark.parametrize("case", GUARDED | IN_PYTHON)
def test_a_change_takes_effect(case, monkeypatch):
    (finish, change), x = (GUARDED | IN_PYTHON)[case], torch.randn(8, 4)
    prepared = unrounded(model := Model(finish))
    torch.testing.assert_close(before := prepared(x), model(x))
    for each in (model, prepared):
        change(each, monkeypatch)
    assert not torch.allclose(before, model(x))
    torch.testing.assert_close(prepared(x), model(x))
    assert bool(fxquant.get_plan(prepared).untraced) == (case in IN_PYTHON)


def catching(model, y):
    try:
        with contextlib.nullcontext():
            return y.view(3, -1)
    except RuntimeError:
        return y


def catching_all(model, y):
    try:
        count = int(y)
    except:  # noqa: E722
        count = 2
    return y * count


def suppressing(model, y):
    with contextlib.suppress(RuntimeError):
        y = y.view(3, -1)
    return y


@functools.singledispatch
def dispatch(y):
    return y


dispatch.register(torch.Tensor, torch.neg)

ANSWERS = {
    "try": catching,
    "bare except": lambda m, y: catching_all(m, y.sum() * 0 + 3),
    "suppress": suppressing,
    "is": lambda m, y: y * 2 if y.contiguous() is y else y,
    "is of parameters": lambda m, y: y * 2 if m.layer.weight is m.layer.weight else y,
    "id": lambda m, y: y * len({id(each) for each in (y, y.contiguous())}),
    "locals": lambda m, y: y * 2 if type(locals()["y"]) is torch.Tensor else y,
    "singledispatch": lambda m, y: dispatch(y),
}


@pytest.mark.parametrize("case", ANSWERS)
def test_what_a_proxy_would_answer_wrongly_stays_python(case):
    prepared = unrounded(model := Model(ANSWERS[case]))
    for x in (torch.randn(8, 4), torch.randn(6, 4)):
        torch.testing.assert_close(prepared(x), model(x))


def deleting(model, y):
    if hasattr(model.tables[0], "mark"):
        del model.tables[0].mark
    return y


def deleting_a_global(model, y):
    global DOOMED
    del DOOMED
    return y


def test_a_deletion_happens_in_the_call_and_not_in_the_trace(monkeypatch):
    monkeypatch.setitem(globals(), "DOOMED", 1)
    model = Model(deleting)
    model.tables[0] = SimpleNamespace(mark=1)
    first, second = unrounded(model), unrounded(Model(deleting_a_global))
    assert hasattr(first.tables[0], "mark") and "DOOMED" in globals()
    for each in (first, second):
        each(torch.randn(8, 4))
    assert not hasattr(first.tables[0], "mark") and "DOOMED" not in globals()


def test_a_raw_store_and_a_write_to_a_closure_happen_once_in_every_call():
    seen = []
    storing = unrounded(Model(lambda m, y: object.__setattr__(m, "gain", m.gain + 1) or y))
    appending = unrounded(Model(lambda m, y: seen.append(1) or y))
    for each in 2 * (storing, appending):
        each(torch.randn(8, 4))
    assert storing.gain == 3 and seen == [1, 1]


@pytest.mark.parametrize("clock", [time.time, time.perf_counter, time.monotonic])
def test_the_clock_is_read_in_every_call(clock):
    prepared = unrounded(Model(lambda m, y: (y, clock())))
    assert clock() <= prepared(torch.randn(8, 4))[1]


def test_a_seed_is_set_in_every_call_and_not_in_the_trace():
    model, x = Model(lambda m, y: (torch.manual_seed(7), y + torch.rand_like(y))[1]), torch.randn(8, 4)
    state, prepared = torch.get_rng_state(), unrounded(model)
    assert torch.equal(state, torch.get_rng_state())
    for _ in range(2):
        torch.testing.assert_close(prepared(x), model(x))


@functools.cache
def cached_ones():
    return torch.ones(4)


def cleaning_up(model, y):
    try:
        scale = {}["scale"]
    except KeyError:
        scale = 2
    try:
        with contextlib.nullcontext():
            return sum([y * each for each in (scale, 3)]) + sum(y for _ in "ab")
    finally:
        pass


HARMLESS = {
    "no except around an input": cleaning_up,
    "shape of a tensor": lambda m, y: y * TABLE.shape[0] * m.tables[0].size(0) * m.layer.weight.size(1),
    "tensors of its own": lambda m, y: y * (torch.FloatTensor([2]) + 1) * (cached_ones() + 1),
}


@pytest.mark.parametrize("case", HARMLESS)
def test_harmless_code_is_traced(case):
    for _ in range(2):
        assert not fxquant.get_plan(prepared := unrounded(Model(HARMLESS[case]))).untraced
        assert copy.deepcopy(prepared)._live.guards.change() is None


def test_guards_hold_in_copies_and_while_python_code_changes_what_it_reads():
    seen = []
    children = Model(activate), Model(lambda m, y: LOG.append(1) or y), Model(lambda m, y: seen.append(1) or y)
    prepared, simple = unrounded(nn.Sequential(*children)), unrounded(Model(activate))
    prepared(torch.randn(8, 4))
    for each in (prepared, copy.deepcopy(prepared), pickle.loads(pickle.dumps(simple))):
        assert each._live.guards.change() is None


def test_leaf_module_takes_the_model_itself():
    plan = fxquant.get_plan(unrounded(Model(activate), {"leaf_module": [Model]}))
    assert [(each.name, "leaf_module" in each.reason) for each in plan.untraced] == [("", True)]
    assert not plan.float_ops


ONCE_TRACED = {name: finish for name, (finish, _) in IN_PYTHON.items()} | ANSWERS | {"leaf_module": activate}


@pytest.mark.parametrize("case", ONCE_TRACED)
def test_a_state_that_was_saved_with_the_forward_traced_still_loads(case):
    model, x = Model(ONCE_TRACED[case]), torch.randn(6, 4)
    config = {"leaf_module": [Model]} if case == "leaf_module" else None
    with soundness.tracing_as_in_format1():
        old = calibrated(model, batch=x, config=config)
    assert not fxquant.get_plan(old).untraced
    new = fxquant.prepare_by_platform(model, "tensorrt", config)
    new.load_state_dict(old.state_dict())
    assert torch.equal(new(x), old(x))


def test_a_class_attribute_of_a_config_is_guarded():
    class Config:
        scale = 1

    model, x = Model(lambda model, y: y * model.config.scale), torch.randn(8, 4)
    model.config = Config()
    prepared = fxquant.prepare_by_platform(model, "tensorrt")
    fxquant.disable_all(prepared)
    assert not fxquant.get_plan(prepared).untraced
    torch.testing.assert_close(torch.compile(prepared, backend="eager", fullgraph=True)(x), model(x))
    Config.scale = 3
    torch.testing.assert_close(prepared(x), model(x))


def test_a_hook_with_a_keyword_default_refers_to_the_copy():
    model, x = Model(lambda model, y: y), torch.randn(8, 4)
    model.norm.register_forward_hook(lambda module, args, y, *, owner=model: y * owner.gain)
    prepared = unrounded(model)
    prepared.gain = 3
    torch.testing.assert_close(prepared(x), 3 * model(x))


def test_a_copy_follows_the_globals_of_a_file_that_is_not_imported(monkeypatch):
    (finish, change), x = from_a_file_that_is_not_imported(), torch.randn(8, 4)
    prepared = copy.deepcopy(unrounded(model := Model(finish)))
    torch.testing.assert_close(torch.compile(prepared, backend="eager", fullgraph=True)(x), model(x))
    change(model, monkeypatch)
    torch.testing.assert_close(prepared(x), model(x))
