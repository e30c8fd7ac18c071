import copy
import itertools

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import fxquant
from fxquant.analysis.precision import cheapest
from fxquant.errors import ConfigError
from fxquant.mix_precision import mixprecision_bit_selection, mixprecision_profiling, model_size_analysis
from fxquant.utils.profiling import profiling
from tests.helpers import Residual, UNet, calibrated, images, lively, snr
from tests.ptq.models import Functional, Transformer, smooth


@pytest.mark.parametrize(
    ("build", "name"),
    [(Residual, "conv"), (UNet, "up.0"), (Functional, "first"), (lambda: Transformer(outliers=1), "layer.linear2")],
)
def test_a_planted_weak_layer_is_found_and_priced(build, name):
    model, x = lively(build()), smooth(128)
    prepared = calibrated(model, "qdq", {"layers": {name: {"w_qscheme": {"bit": 2}}}}, x)
    before = copy.deepcopy(prepared.state_dict())
    errors = fxquant.layer_errors(prepared, x.split(16), progress=False)
    torch.testing.assert_close(prepared.state_dict(), before, rtol=0, atol=0)
    worst = errors.worst(1)[0]
    assert worst.name == name and worst.effect > 0.8 and worst == min(errors.layers, key=lambda each: each.alone.snr)
    assert errors.output.snr == pytest.approx(snr(model(x), prepared(x)), abs=0.1)
    assert worst.output_snr == pytest.approx(errors.output.snr, abs=3)
    assert name in str(errors) and "<table>" in errors._repr_html_()


def test_profiling_tells_a_layers_own_error_from_inherited_error():
    prepared = calibrated(lively(Residual()), "qdq", {"layers": {"stem": {"w_qscheme": {"bit": 2}}}})
    alone, together = (profiling(prepared, [smooth(8)], kind) for kind in ("standalone", "interaction"))
    assert alone["stem.0"] < 0.95 and alone["first.0"] > 0.999 > together["first.0"]
    assert list(profiling(prepared, [smooth(8)], module_list=["first"])) == ["first.0"]
    assert list(profiling(nn.DataParallel(prepared), [smooth(8)], module_list=["first"])) == ["first.0"]
    assert list(profiling(prepared, [smooth(8)], module_list=[""])) == list(alone)


def test_a_width_that_is_listed_twice_is_counted_once():
    prepared, data = calibrated(lively(Residual()), "qdq"), [smooth(8)]
    assert fxquant.sensitivity(prepared, data, bits=(4, 8, 4)) == fxquant.sensitivity(prepared, data, bits=(4, 8))


def test_a_config_may_hold_code_and_values_that_json_cannot(tmp_path):
    class Casts(nn.Sequential):
        def forward(self, x, dtype=torch.float32):
            return self[2](self[1](self[0](x.to(dtype))))

    model, data = Casts(*(nn.Linear(8, 8) for _ in range(3))), torch.randn(32, 8).split(8)
    given = {"concrete_args": {"dtype": torch.float32}, "extra_passes": [lambda graph: None]}
    chosen = fxquant.choose_bits(model, data, "qdq", given, size_mib=1)
    assert chosen == given | {"layers": {name: {"w_qscheme": {"bit": 8}} for name in "012"}}
    quantized = fxquant.quantize(model, data, "qdq", given | {"layers": {"2": {"w_qscheme": {"bit": 2}}}})
    assert fxquant.get_config(quantized)["concrete_args"] == given["concrete_args"]
    page = fxquant.report(model, quantized, data, tmp_path / "report.html").path.read_text("utf-8")
    assert "Leaving 1 of the 3 layers in float" in page and "config.yaml" not in page


@pytest.mark.parametrize("method", ["hessian", "hessian_eigenvalue"])
def test_curvature_matches_the_exact_hessian_of_least_squares(method):
    model, x = nn.Sequential(nn.Linear(6, 200, bias=False)), torch.randn(32, 6) * torch.tensor([3.0, 1, 1, 1, 1, 1])
    prepared = calibrated(model, batch=x)
    error = (prepared[0] if isinstance(prepared, nn.Sequential) else getattr(prepared, "0")).weight_fake_quant
    error = (error(model[0].weight) - model[0].weight).square().sum().item()
    cost = fxquant.sensitivity(prepared, [x], method=method, loss=lambda y: y.square().sum() / 2, progress=False)["0"]
    eigenvalues = torch.linalg.eigvalsh(x.T @ x)
    expected = eigenvalues.mean() if method == "hessian" else eigenvalues.max()
    assert cost.errors[None] == pytest.approx(expected.item() * error, rel=0.05)
    assert (cost.weights, cost.work) == (1200, 32 * 1200)


@given(st.integers(0, 999), st.floats(0, 1))
def test_the_solver_finds_the_optimum(seed, share):
    generator = np.random.default_rng(seed)
    errors, sizes = generator.random((5, 3)) * 1e-4, np.outer(generator.integers(1, 99, 5), [2, 4, 8])
    budget, rows = sizes[:, 0].sum() * (1 + 3 * share), range(5)
    best = min(errors[rows, c].sum() for c in itertools.product(range(3), repeat=5) if sizes[rows, c].sum() <= budget)
    chosen = cheapest(errors, {"size": (sizes, budget)})
    assert sizes[rows, chosen].sum() <= budget * (1 + 1e-8) and errors[rows, chosen].sum() == pytest.approx(
        best, rel=1e-3
    )


@pytest.mark.parametrize("method", ["output", "hessian"])
def test_chosen_widths_meet_the_size_and_beat_the_narrow_width(method):
    model, x = lively(Residual()), smooth(64)
    counts = model_size_analysis(model)
    budget = sum(counts.values()) * 4 / 2**23
    config = fxquant.choose_bits(model, x.split(16), "qdq", bits=(3, 4, 8), size_mib=budget, method=method)
    mixed, uniform = (
        calibrated(model, "qdq", c, x) for c in (config, {"extra_qconfig_dict": {"w_qscheme": {"bit": 4}}})
    )
    assert sum(counts[op.name] * op.weight.scheme.bit for op in fxquant.get_plan(mixed).ops) / 2**23 <= budget
    assert snr(model(x), mixed(x)) >= snr(model(x), uniform(x))


def test_a_budget_of_bit_operations_sets_activations_too_and_impossible_ones_are_named():
    model, x = lively(Residual()), smooth(16)
    ops = fxquant.get_plan(calibrated(model, "qdq", fxquant.choose_bits(model, [x], "qdq", bit_operations=0.6))).ops
    assert {(op.weight.scheme.bit, op.activation.scheme.bit) for op in ops} == {(4, 4), (8, 8)}
    with pytest.raises(ConfigError, match=r"take 0\.25"):
        fxquant.choose_bits(model, [x], "qdq", bit_operations=0.1)
    with pytest.raises(ConfigError, match="cannot run"):
        fxquant.choose_bits(model, [x], "tensorrt", bits=(8, 16), size_mib=1)


@pytest.mark.parametrize("algo", ["naive", "hawq_trace", "hawq_eigen"])
def test_mqbenchs_three_steps(algo):
    model, x = lively(Residual()), smooth(16)
    prepared = fxquant.prepare_by_platform(model, "academic")
    costs = mixprecision_profiling(model, prepared, [2, 8], (x, model(x).detach().softmax(1)), F.cross_entropy, algo)
    counts = model_size_analysis(model)
    assert costs.keys() == counts.keys() and all(narrow > wide for narrow, wide in costs.values())
    chosen = mixprecision_bit_selection([2, 8], costs, counts, sum(counts.values()) * 6 / 2**23, None)
    assert set(chosen.values()) == {2, 8}


@pytest.mark.parametrize("analysis", [fxquant.layer_errors, fxquant.sensitivity])
def test_an_analysis_leaves_the_ranges_of_the_table_alone(analysis):
    prepared = calibrated(lively(Residual()))
    before = {name: value.clone() for name, value in prepared.state_dict().items()}
    analysis(prepared, [3 * images()], progress=False)
    torch.testing.assert_close(prepared.state_dict(), before, rtol=0, atol=0)
