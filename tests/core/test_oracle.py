"""The oracle and the generator that judge the solver, held against references of their own."""

from dataclasses import replace
from fractions import Fraction
from types import SimpleNamespace

import numpy as np
import pytest
import scipy.optimize
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.linear_model import ElasticNet, LogisticRegression, PoissonRegressor

import jaxvr
from tests.data import model
from tests.hard_paths import PATHS, path_families, path_problem
from tests.hard_problems import KINDS, hard_problem, judge
from tests.oracle import Ball, Box, Groups, Model, Simplex


def assert_minimiser(m, coef, intercept=0.0, atol=1e-7):
    best = m.minimise()
    assert_allclose(best[:-1].astype(float).ravel(), np.ravel(coef), atol=atol)
    assert m.value(best) <= m.value(m.stack(jaxvr.LinearParams(coef, intercept))) + 1e-14


@pytest.mark.parametrize("kind", ["logistic", "poisson", "multinomial"])
def test_smooth_models_agree_with_scikit_learn(kind):
    m, options = model(kind), {"solver": "newton-cholesky", "tol": 1e-12}
    if kind == "poisson":
        peer = PoissonRegressor(alpha=m.l2, **options)
    else:
        peer = LogisticRegression(C=1 / (m.l2 * m.weights.sum()), **options)
    peer.fit(m.X, m.y, m.weights)
    assert_minimiser(m, peer.coef_.T, peer.intercept_)


def test_a_wide_elastic_net_agrees_with_scikit_learn():
    m = replace(model("least_squares", n=12, d=30), l1=0.09)
    peer = ElasticNet(alpha=0.1, l1_ratio=0.9, tol=1e-14, max_iter=10**5).fit(m.X, m.y, m.weights)
    assert_minimiser(m, peer.coef_, peer.intercept_)


def test_a_box_agrees_with_scipy():
    m = replace(model("least_squares", l2=0.0, intercept=False), weights=None)
    lower, upper = np.array([[0, 0, 0.5, -np.inf, -0.1, -np.inf], [np.inf, 1, 2, 0, 0.1, np.inf]])
    peer = scipy.optimize.lsq_linear(m.X, m.y, (lower, upper), method="bvls")
    assert peer.active_mask.any()
    assert_minimiser(replace(m, penalty=Box(lower[:, None], upper[:, None])), peer.x)


@pytest.mark.parametrize(
    ("l1", "penalty", "expected"),
    [
        (0, Groups(1.0, np.array([0, 0, 1, 1])), [2.4, 3.2, 0, 0]),
        (1, Groups(13**0.5 / 2, np.array([0, 0, 1, 1])), [1, 1.5, 0, 0]),
        (0, Ball(25.5**0.5 / 2), [1.5, 2, 0.25, -0.25]),
        (0, Simplex(3.0), [1, 2, 0, 0]),
    ],
    ids=["groups", "l1+groups", "ball", "simplex"],
)
def test_an_orthogonal_design_gives_the_proximal_step(l1, penalty, expected):
    y = np.array([3, 4, 0.5, -0.5])
    assert_minimiser(Model("least_squares", 2 * np.eye(4), 2 * y, l1=l1, penalty=penalty), expected)


@pytest.mark.parametrize("penalty", [None, Groups(0.01, np.arange(6) // 2), Ball(0.5), Simplex(1)])
@pytest.mark.parametrize("kind", KINDS)
def test_the_origin_of_a_column_does_not_change_the_minimum(kind, penalty):
    near = replace(model(kind), penalty=penalty)
    near.X[:, 0] = np.round(2**10 * near.X[:, 0]) / 2**10
    far = replace(near, X=near.X + 1.7e12 * (np.arange(6) == 0))
    assert abs(far.value(far.minimise()) - near.value(near.minimise())) < 1e-13


def test_the_barrier_does_not_jam_against_a_ball():
    m, _ = path_problem("nystrom/prox", 149)
    w = m.minimise()
    slopes = m.shares()[:, None] * m.derivatives(m.predictions(w))[1]
    grad = m.X.T @ slopes + m.l2 * w[:-1]
    frank_wolfe_gap = (grad * w[:-1]).sum() + m.penalty.radius * np.sqrt((grad**2).sum())
    assert frank_wolfe_gap < 1e-9
    assert np.abs(slopes.sum(axis=0)).max() < 1e-9


def test_a_start_and_an_end_fit_as_well_as_their_difference():
    plain = model("logistic", l2=0.0)
    plain.X[:, :2] = np.round(2**10 * plain.X[:, :2]) / 2**10
    pair = replace(plain, X=plain.X.copy())
    pair.X[:, 0] *= 2**30
    pair.X[:, 1] += pair.X[:, 0]
    assert abs(pair.value(pair.minimise()) - plain.value(plain.minimise())) < 1e-16


def test_a_small_singular_value_counts_even_if_it_is_only_rounding():
    m = model("least_squares", l2=0.0, dtype=np.float32)
    coef, intercept = replace(m, X=m.X[:, 1:]).solution()
    without, column = jaxvr.LinearParams(np.append(0, coef), intercept), m.X[:, 0].copy()
    m.X[:, 0] = np.float32(0.5) * m.X[:, 1]
    assert m.relative_gap(without) < 1e-6
    m.X[:, 0] = np.float32(0.7) * m.X[:, 1]
    rounding = replace(
        m, X=np.column_stack([m.X[:, 0] - 0.7 * m.X[:, 1].astype(float), m.X[:, 1:]])
    )
    assert m.relative_gap(without) == pytest.approx(rounding.relative_gap(without), rel=1e-3)
    assert m.relative_gap(without) > 1e-6
    m.X[:, 0] = m.X[:, 1] + 1e-6 * column
    assert m.relative_gap(without) > 1e-3


def test_predictions_keep_their_digits_beside_a_timestamp():
    X, w = 1.7e12 + np.arange(5.0)[:, None], np.array([[0.1], [-1.7e11]])
    exact = [float(Fraction(x) * Fraction(0.1) - Fraction(1.7e11)) for x in X[:, 0]]
    z = Model("least_squares", X, np.zeros(5)).predictions(w.astype(np.longdouble))
    assert_allclose(z[:, 0].astype(float), exact, atol=1e-15, rtol=0)


def test_the_judge_sees_a_false_certificate_and_a_broken_constraint():
    m = model("logistic")
    coef, intercept = m.solution()

    def judged(m, coef, residual, status=jaxvr.Status.converged):
        params, converged = jaxvr.LinearParams(coef, intercept), status == jaxvr.Status.converged
        fields = {"params": params, "residual": residual, "converged": converged}
        return judge(m, SimpleNamespace(value=0.0, tol=1e-9, status=status, **fields))[:2]

    assert judged(m, coef, 1e-20) == ("converged", False)
    assert judged(m, coef + 1e-6, 1e-20) == ("converged", True)
    assert judged(m, coef + 1e-3, 1e-10) == ("wrong", True)
    assert judged(m, coef + 1e-3, 1e-3, jaxvr.Status.stalled) == ("stalled", False)
    assert judged(replace(m, penalty=Ball(0.1)), coef, 1e-10)[0] == "wrong"


@pytest.mark.parametrize("path", PATHS)
def test_each_path_has_every_loss_form_and_option(path):
    kinds, classes, _, forms, intercepts, _, minibatches, _ = zip(*path_families(path), strict=True)
    assert set(kinds) == set(KINDS)
    assert max(classes) == 100
    assert len(set(forms)) == (1 if "woodbury" in path else 3)
    assert set(intercepts) == {False, True}
    assert any(minibatches) == path.endswith(("smooth", "piecewise"))  # The others refuse them.


@pytest.mark.parametrize("seed", [2, 5], ids=["sparse", "finite_sum"])
@pytest.mark.parametrize("path", ["cholesky/smooth", "nystrom/piecewise", "diagonal/groups"])
def test_the_library_is_given_the_oracles_objective(path, seed):
    m, _ = path_problem(path, seed)
    m.X = m.X / (1 + np.abs(m.X).max(axis=0))
    w = m.origin().astype(float) + 0.1
    if isinstance(m.penalty, Box):
        w[:-1] = np.clip(w[:-1], m.penalty.lower, m.penalty.upper)
    w[-1] *= m.intercept
    coef, intercept = (w[:-1], w[-1]) if m.classes > 1 else (w[:-1, 0], w[-1, 0])
    params = jaxvr.LinearParams(coef, intercept)
    if m.form == "finite_sum":
        params = {"coef": coef, "intercept": intercept} if m.intercept else coef
    assert_array_equal(m.stack(params), w)
    assert_allclose(m.problem().value(params), float(m.value(w)), rtol=1e-12)


def test_a_named_seed_keeps_its_traits():
    m, traits = hard_problem(20, "logistic", (12, 30), True)
    assert traits == ["rare_features", "empty_column", "extreme_weights"]
    assert_allclose([m.X[0, 0], m.l2], [0, 3.11574706e-05])
