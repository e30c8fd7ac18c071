"""A few of the seeds that ``benchmarks/random_models.py`` runs by the hundred."""

import pytest

import fxquant
from tests.random_models import CHECKS, NESTING, SIMPLE, Case, backend_of, check, random_model

SEEDS = [0, 1, 8, 12, 25, 32]


@pytest.mark.parametrize("seed", SEEDS, ids=lambda seed: f"{seed}-{backend_of(seed)}")
def test_a_random_model_keeps_every_promise(seed, tmp_path):
    case = Case.of(seed)
    for function in CHECKS:
        check(function, case, tmp_path)


def test_the_seeds_cover_every_block_and_both_kinds_of_forward():
    models = [random_model(seed) for seed in SEEDS]
    assert {type(module) for model in models for module in model.modules()} >= {*NESTING, *SIMPLE}
    untraced = [bool(fxquant.get_plan(fxquant.prepare_by_platform(model, "tensorrt")).untraced) for model in models]
    assert any(untraced) and not all(untraced)
