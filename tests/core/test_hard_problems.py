"""A slice of `python -m benchmarks.hard`."""

import numpy as np
import pytest

import jaxvr
from tests.hard_problems import hard_problem, verdict

pytestmark = pytest.mark.filterwarnings(
    "ignore::jaxvr.ConvergenceWarning", "ignore::RuntimeWarning"
)


def verdicts(family, dtype, count):
    models = (hard_problem(seed, *family, dtype)[0] for seed in range(count))
    return [verdict(model, jaxvr.solve(model.problem())) for model in models]


@pytest.mark.parametrize(
    "family",
    [
        ("least_squares", (200, 6), True),
        ("logistic", (200, 6), True),
        ("poisson", (200, 6), True),
        ("multinomial", (200, 6), True),
        ("logistic", (5000, 12), True),
        ("logistic", (12, 30), True),
        ("poisson", (1, 3), False),
    ],
    ids=str,
)
def test_float64_converges_and_is_right(family):
    for seed, found in enumerate(verdicts(family, np.float64, 14)):
        has_minimiser = family[0] == "least_squares" or hard_problem(seed, *family)[0].l2 > 0
        assert found == "converged" or (found != "wrong" and not has_minimiser), seed


@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", ["least_squares", "poisson", "multinomial"])
def test_float32_is_never_wrong(kind):
    found = verdicts((kind, (200, 6), True), np.float32, 14)
    assert "wrong" not in found
    assert found.count("converged") >= 10


def test_a_slope_that_levels_off_does_not_trap_the_line_search():
    model, _ = hard_problem(20, "logistic", (12, 30), True)
    assert verdict(model, jaxvr.solve(model.problem())) == "converged"


def test_float32_curvature_far_below_the_ridge_does_not_hide_the_gap():
    model, _ = hard_problem(47, "poisson", (12, 30), False, np.float32)
    assert verdict(model, jaxvr.solve(model.problem())) != "wrong"


def test_the_oracle_agrees_with_lstsq_and_sees_a_bad_answer():
    model, _ = hard_problem(1, "least_squares", (200, 6), True)
    model.l2, root = 0.0, np.sqrt(model.weights)
    design = np.column_stack([model.X, np.ones(200)])
    scale = np.abs(design).max(axis=0) + 1e-300
    w = np.linalg.lstsq(root[:, None] * design / scale, root * model.y)[0] / scale
    assert model.relative_gap(jaxvr.LinearParams(w[:-1], w[-1])) < 1e-10
    assert model.relative_gap(jaxvr.LinearParams(1.01 * w[:-1], w[-1])) > 1e-5
