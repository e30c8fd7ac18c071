"""The quantizers of untraced code: which call gets which, before and after saving."""

import copy
import functools
import itertools
import linecache
import textwrap

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import fxquant
from fxquant.custom_quantizer.call_sites import Sites
from fxquant.errors import CalibrationError, CheckpointError, ExportError
from tests.helpers import assert_deploys, export, snr

_FILES = itertools.count()


class Layers(nn.Module):
    def __init__(self):
        super().__init__()
        with torch.random.fork_rng():
            torch.manual_seed(0)
            self.a, self.head = nn.Linear(8, 8, bias=False), nn.Linear(8, 8)
            self.weight = nn.Parameter(torch.randn(8, 8) / 3)


def logged(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return function(*args, **kwargs)

    return wrapper


def build(source, readable=True):
    """Return a model with the given methods, from a file that is there to read or not."""
    source, filename = (
        "class Model(Layers):\n" + textwrap.indent(textwrap.dedent(source), "    "),
        f"m{next(_FILES)}.py",
    )
    if readable:
        linecache.cache[filename] = (len(source), None, source.splitlines(True), filename)
    scope = {"Layers": Layers, "torch": torch, "F": F, "checkpoint": checkpoint, "logged": logged}
    exec(compile(source, filename, "exec"), scope)
    return scope["Model"]().eval()


def rows(count=16):
    return torch.randn(count, 8, 8)


def calibrate(model, *flags, config=None, forward=None):
    batches = [{"x": rows(64), "flag": flag} for flag in flags or (False,)]
    return fxquant.calibrate(fxquant.prepare_by_platform(model, "tensorrt", config), batches, forward, progress=False)


def reloaded(quantized, model, folder):
    fxquant.save(quantized, folder / "saved")
    return fxquant.load(model, folder / "saved")


STRAIGHT = """
    def mix(self, x):
        return x @ x.tanh()

    def forward(self, x, flag=False):
        x = x if len(x) else x
        x = self.a(x)
        x = self.a(x * 50) / 50
        for _ in range(len(x) // 16):
            x = F.linear(x, self.weight).tanh()
        return self.head(self.mix(x) + self.mix(x * 30) / 30)
"""
EDITS = {
    "a call added": ("x = self.a(x)", "assert x.dim() == 3\n        x = self.a(x)"),
    "comments": ("x = self.a(x)", "# The first layer.\n\n        x = self.a(  x  )"),
    "decorators": ("    def ", "    @logged\n    @torch.no_grad()\n    def "),
    "another spelling": ("x @ x.tanh()", "torch.matmul(x, torch.tanh(x))"),
    "a helper renamed": ("mix(", "blend("),
    "a variable renamed": ("x", "y"),
    "a helper inlined": ("self.mix(x) + self.mix(x * 30)", "x @ x.tanh() + (x * 30) @ (x * 30).tanh()"),
    "checkpoints": ("self.mix(", "(lambda z: checkpoint(self.mix, z, use_reentrant=False))("),
}


@pytest.mark.parametrize("readable", [True, False])
@pytest.mark.parametrize("edit", EDITS)
def test_names_and_ranges_survive_an_edit(edit, readable, tmp_path):
    quantized, x = calibrate(build(STRAIGHT, readable)), rows()
    edited = build(STRAIGHT.replace(*EDITS[edit]), readable)
    loaded = reloaded(quantized, edited, tmp_path)
    loaded(x * 0.01)
    assert torch.equal(loaded(x), quantized(x))
    fresh = fxquant.prepare_by_platform(edited, "tensorrt", example_inputs=x)
    assert list(fresh.state_dict()) == list(loaded.state_dict()) == list(quantized.state_dict())
    fresh.load_state_dict(quantized.state_dict())
    assert torch.equal(fresh(x), quantized(x))


@pytest.mark.parametrize("readable", [True, False])
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(
    "edit",
    [
        ("x = self.a(x)", "x = self.a(self.a(x / 9))"),
        ("x = self.a(x)\n        x = self.a(x * 50) / 50", "x = self.a(50 * x) / 50"),
        ("x @ x.tanh()", "F.scaled_dot_product_attention(x, x, x)"),
    ],
)
def test_calls_that_do_not_match_the_saved_ones_are_named(edit, training, readable, tmp_path):
    loaded = reloaded(calibrate(build(STRAIGHT, readable)), build(STRAIGHT.replace(*edit), readable), tmp_path)
    for _ in range(2):
        with pytest.raises(CheckpointError, match=r"@0'.*fxquant\.calibrate"):
            loaded.train(training)(rows())
    fxquant.calibrate(loaded, [rows()], progress=False).eval()(rows())


def test_calls_that_changed_places_are_known_by_their_text(tmp_path):
    source = "def forward(self, x, flag=False):\n    len(x)\n    {}\n    {}\n    return y + z / 99"
    lines = "y = self.a(x)", "z = self.a(x * 99)"
    quantized, x = calibrate(build(source.format(*lines))), rows()
    assert torch.equal(reloaded(quantized, build(source.format(*lines[::-1])), tmp_path)(x), quantized(x))


BRANCHES = """
    def forward(self, x, flag=False):
        if flag:
            x = ((x * 100) @ x / 300).tanh()
            x = self.a(x * 100) / 100
        else:
            x = self.a(x)
        return self.head(x @ x.mT)
"""


@pytest.mark.parametrize("flags", [(False, True), (True, False)])
@pytest.mark.parametrize(("readable", "edit"), [(False, "if flag:"), (True, "if bool(flag):")])
def test_branches_keep_their_ranges_in_any_order(flags, readable, edit, tmp_path):
    model, x = build(BRANCHES, readable), rows()
    quantized = calibrate(model, False, True)
    loaded = reloaded(quantized, build(BRANCHES.replace("if flag:", edit), readable), tmp_path)
    for flag in flags:
        assert torch.equal(loaded(x, flag), quantized(x, flag)) and snr(model(x, flag), loaded(x, flag)) > 20


def test_edited_branches_without_source_are_not_guessed(tmp_path):
    edited = build(BRANCHES.replace("if flag:", "if bool(flag):"), readable=False)
    with pytest.raises(CheckpointError, match="cannot tell which is which"):
        reloaded(calibrate(build(BRANCHES), False, True), edited, tmp_path)(rows(), True)


def test_a_branch_that_calibration_missed_gets_no_range_from_evaluation(tmp_path, caplog):
    model, x = build(BRANCHES), rows()
    quantized = calibrate(model)
    with pytest.raises(CheckpointError, match="no range for the call"):
        reloaded(quantized, model, tmp_path)(x, True)
    quantized(x * 0.01, True)
    assert "not calibrated" in caplog.text and snr(model(x, True), quantized(x, True)) > 15
    with pytest.raises(ExportError, match="not calibrated"):
        export(quantized, tmp_path, x, True)
    loaded = reloaded(quantized, model, tmp_path)
    with pytest.raises(CheckpointError, match="no range for"):
        loaded(x, True)
    loaded.train()(x, True)
    assert snr(model(x, True), loaded.eval()(x, True)) > 15


def test_ranks_that_met_the_calls_in_another_order_agree():
    ranks = [calibrate(build(BRANCHES), *flags) for flags in ((False,), (True, False), (True,))]
    before, x = copy.deepcopy(ranks[1]), rows()
    for keepers in zip(*([each for each in rank.modules() if isinstance(each, Sites)] for rank in ranks), strict=True):
        places = [each.places() for each in keepers]
        for each in keepers:
            each.agree_on_sites(places)
        assert keepers[0].places() == keepers[1].places() == keepers[2].places()
    assert all(torch.equal(ranks[1](x, flag), before(x, flag)) for flag in (False, True))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_only_in_training_trains_the_calibrated_quantizers(reentrant):
    source = f"""
        def mix(self, x):
            return self.a(x) @ x.tanh()

        def forward(self, x, flag=False):
            x = self.head(x)
            if flag:
                y = checkpoint(self.mix, x, use_reentrant={reentrant})
                return y + checkpoint(self.mix, x * 30, use_reentrant={reentrant}) / 30
            y = self.mix(x)
            return y + self.mix(x * 30) / 30
    """
    quantized, x, gradients = calibrate(build(source)), rows(), []
    for flag in (False, True):
        quantized.train().zero_grad()
        quantized(x, flag).square().sum().backward()
        gradients.append({name: each.grad for name, each in quantized.named_parameters()})
    assert gradients[0].keys() == gradients[1].keys() and snr(*gradients) > 110  # The sums are in another order.


METHODS = """
    def features(self, x):
        return F.linear(self.a(x), self.weight) @ x

    def forward(self, x, flag=False):
        return self.head(self.features(x)) if len(x) else x

    def predict(self, x):
        y = self.features(x)
        return self.head(y)

    def similarity(self, x):
        return x @ x.mT

    def squared_weight(self):
        return self.weight @ self.weight

    def step(self, x):
        checkpoint(self.predict, x, use_reentrant=False).sum().backward()
"""


def test_every_method_runs_with_the_quantizers_of_forward(tmp_path):
    model, x = build(METHODS), rows()
    quantized = calibrate(model)
    names = list(quantized.state_dict())
    for each in (quantized, reloaded(quantized, model, tmp_path)):
        assert torch.equal(each.predict(x), quantized(x)) and torch.equal(each.head(each.features(x)), quantized(x))
        assert torch.equal(each.squared_weight(), model.squared_weight())
        each.step(x)
        assert list(each.state_dict()) == names and each.sites.get_submodule("matmul@0").input(0).scale.grad
    assert_deploys(quantized, tmp_path, x)


def test_a_product_that_only_another_method_makes_waits_for_calibration(tmp_path):
    model, x = build(METHODS), rows()
    quantized = calibrate(model)
    assert torch.equal(quantized.similarity(x), model.similarity(x))
    assert [op.name for op in fxquant.get_plan(quantized).float_ops] == ["matmul@similarity"]
    with pytest.raises(ExportError, match="not calibrated"):
        export(quantized, tmp_path, x, method="similarity")
    fxquant.calibrate(quantized, [rows(64)], lambda each, batch: (each(batch), each.similarity(batch)), progress=False)
    assert 20 < snr(model.similarity(x), quantized.similarity(x)) < 60 and not fxquant.get_plan(quantized).float_ops


def test_a_helper_with_two_sets_of_ranges_is_not_guessed():
    with pytest.raises(CalibrationError, match="forward="):
        calibrate(build(STRAIGHT)).mix(rows())


def test_a_call_is_excluded_by_its_name_in_the_plan():
    quantized = calibrate(build(STRAIGHT), config={"layers": {"matmul@1": {"exclude": True}}})
    assert [op.name for op in fxquant.get_plan(quantized).float_ops] == ["matmul@1"]


@pytest.mark.parametrize("call", ["self.head(x)", "F.linear(x, self.head.weight)", "self.head.weight @ x"])
def test_an_excluded_layer_is_in_float_whatever_it_is_tied_to(call):
    model, x = build(f"def forward(self, x, flag=False):\n    return (self.a(x), {call}) if len(x) else x"), rows()
    model.head.weight = model.a.weight
    quantized = calibrate(model, config={"layers": {"head": {"exclude": True}}})
    assert torch.equal(quantized(x)[1], model(x)[1]) and not torch.equal(quantized(x)[0], model(x)[0])
    assert [(op.name, bool(op.reason)) for op in fxquant.get_plan(quantized).ops] == [("a", False), ("head", True)]


@pytest.mark.parametrize("wrap", [lambda layer: layer, lambda layer: nn.Sequential(nn.ReLU(), layer)])
def test_a_new_head_runs_in_float_until_it_is_calibrated(wrap, tmp_path):
    model, x = build(METHODS), rows()
    quantized = calibrate(model)
    model.head = wrap(nn.Linear(8, 3)).eval()
    quantized.head = copy.deepcopy(model.head)
    assert torch.equal(quantized(x), model.head(quantized.features(x)))
    (op,) = (op for op in fxquant.get_plan(quantized).ops if "head" in op.name)
    assert "added after preparing" in op.reason
    assert torch.equal(reloaded(quantized, model, tmp_path)(x), quantized(x))

    fxquant.calibrate(quantized, [rows(64)], progress=False)
    assert 20 < snr(model.head(quantized.features(x)), quantized(x)) < 60 and not fxquant.get_plan(quantized).float_ops
    assert torch.equal(reloaded(quantized, model, tmp_path)(x), quantized(x))
    assert_deploys(quantized, tmp_path, x)
