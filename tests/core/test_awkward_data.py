"""Timestamps, identifiers, rare features and huge counts, on the paths that the defaults choose."""

from fractions import Fraction

import jax
import numpy as np
import pytest
import scipy.sparse
from scipy.special import expit
from sklearn.datasets import load_breast_cancer

import jaxvr
from tests.hard_problems import judge
from tests.oracle import Ball, Groups, Model

pytestmark = pytest.mark.filterwarnings("ignore::jaxvr.ConvergenceWarning")


def solved(model):
    with jax.enable_x64(model.X.dtype == np.float64):
        result = jaxvr.solve(model.problem(), init=model.init())
    judgement = judge(model, result)
    assert judgement.verdict != "wrong"
    assert not judgement.understates
    return result


def one_hot(rng, n, levels=398):
    columns = [rng.zipf(1.3, n) % levels + k * levels for k in range(3)]
    rows = np.tile(np.arange(n), 3)
    return scipy.sparse.csr_array(
        (np.ones(3 * n), (rows, np.concatenate(columns))), (n, 3 * levels)
    )


def gap_beside_one_hot(numeric, rare, y, l2, params):
    """The relative gap, by Newton's method on centred columns."""
    centre = numeric.mean(axis=0)
    A = scipy.sparse.hstack([numeric - centre, rare, np.ones((len(y), 1))]).tocsr()
    l2 = np.append(np.full(A.shape[1] - 1, l2), 0)

    def value(w):
        return np.logaddexp(0, (1 - 2.0 * y) * (A @ w)).mean() + l2 @ w**2 / 2

    best = null = np.append(np.zeros(A.shape[1] - 1), np.log(y.mean() / (1 - y.mean())))
    for _ in range(12):
        p = expit(A @ best)
        hessian = (A.T @ A.multiply((p * (1 - p))[:, None])).toarray() / len(y) + np.diag(l2)
        best = best - np.linalg.solve(hessian, A.T @ (p - y) / len(y) + l2 * best)
    coef = np.asarray(params.coef, float)
    found = np.append(coef, float(params.intercept) + centre @ coef[: len(centre)])
    return (value(found) - value(best)) / (value(null) - value(best))


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("column", "dtype", "l2"),
    [
        ("start and end", np.float32, 1e-4),
        ("identifier", np.float32, 1e-4),
        ("milliseconds", np.float64, 1e-4),
        ("correlated pair", np.float64, 1e-7),
    ],
)
def test_a_numeric_column_beside_one_hot_blocks(column, dtype, l2):
    rng, n = np.random.default_rng(71), 5000
    rare, numeric = one_hot(rng, n), rng.standard_normal((n, 6))
    z = numeric[:, 1] + numeric[:, 2] + 0.3 * rare @ rng.standard_normal(rare.shape[1])
    y = z + np.linspace(-0.5, 0.5, n) > rng.logistic(size=n)
    if column == "start and end":
        numeric[:, 0] *= 1e4
        numeric[:, 1] += numeric[:, 0]
    elif column == "correlated pair":
        numeric[:, 1] = numeric[:, 0] + 0.01 * numeric[:, 1]
    else:
        numeric[:, 0] = (1e8 if column == "identifier" else 1.7e12) + np.arange(n)
    numeric = numeric.astype(dtype).astype(float)

    with jax.enable_x64(dtype == np.float64):
        X = scipy.sparse.hstack([numeric, rare]).tocsr().astype(dtype)
        result = jaxvr.solve(jaxvr.logistic(X, y, l2=l2, intercept=True))
    assert result.converged or (column == "start and end" and result.status.name == "stalled")
    assert gap_beside_one_hot(numeric, rare, y, l2, result.params) <= result.residual + 1e-14


@pytest.mark.parametrize("spread", [1e2, 1e4])
def test_start_and_end_times_in_wide_data(spread):
    X = np.random.default_rng(72).standard_normal((100, 400))
    y = X[:, 2:].sum(axis=1) / 30 + X[:, 1]
    X[:, 0] *= spread
    X[:, 1] += X[:, 0]
    result = solved(Model("least_squares", np.float32(X), np.float32(y), 1e-2, intercept=True))
    assert result.params.coef[1] > 0.05


@pytest.mark.parametrize("column", ["timestamp", "identifier"])
@pytest.mark.parametrize("path", ["wide", "multinomial", "finite_sum"])
def test_one_large_column(path, column):
    rng, (n, d) = np.random.default_rng(73), (100, 400) if path == "wide" else (1500, 10)
    X = rng.standard_normal((n, d))
    z = X[:, 1] + rng.standard_normal(n)
    X[:, 0] = 1.7e9 + 3e6 * X[:, 0] if column == "timestamp" else 1e6 + np.arange(n)
    kind, y, classes = {
        "wide": ("least_squares", z, 1),
        "multinomial": ("multinomial", np.digitize(z, [-1, 1]), 3),
        "finite_sum": ("logistic", z > 0, 1),
    }[path]
    model = Model(kind, np.float32(X), np.float32(y), 1e-2, intercept=True, classes=classes)
    model.form = "finite_sum" if path == "finite_sum" else "dense"
    # A finite sum cannot centre its columns, so float32 may not resolve them.
    assert solved(model).converged or path == "finite_sum"


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_group_lasso_on_columns_of_very_different_scales(dtype):
    X, y = (a.astype(dtype) for a in load_breast_cancer(return_X_y=True))
    model = Model("least_squares", X, y, 0.0, intercept=True)
    model.penalty = Groups(1e-3, np.arange(30) // 10)
    assert solved(model).converged


def test_sparse_counts_with_rare_features():
    rng, n, d, l2 = np.random.default_rng(74), 1000, 2000, 1e-4
    entries = np.repeat(np.arange(n), 30), (rng.zipf(1.2, 30 * n) - 1) % d
    X = scipy.sparse.csr_array((np.ones(30 * n), entries), (n, d))
    z = X @ rng.standard_normal(d)
    y = rng.poisson(100 * np.exp((z - z.mean()) / z.std() * 2 / 3))
    result = jaxvr.solve(jaxvr.poisson(X, y, l2=l2, intercept=True))
    assert result.converged
    coef, errors = np.asarray(result.params.coef), np.exp(result.params.predict(X)) - y
    assert np.abs(X.T @ errors / n + l2 * coef).max() < 1e-5 * np.abs(X.T @ y / n).max()


def test_the_default_stop_finds_the_coefficients_of_a_nearly_perfect_fit(x64_off):
    rng = np.random.default_rng(75)
    X, truth = rng.standard_normal((200, 6)), np.array([5.0, 3, 0, 0, -2, 0])
    y = rng.poisson(np.exp(0.8 * X @ truth))
    problem, model = jaxvr.poisson(X, y, intercept=True), Model("poisson", X, y, 0, intercept=True)
    assert y.max() > 1e5
    best = model.minimise()[:-1, 0].astype(float)
    np.testing.assert_allclose(jaxvr.solve(problem).params.coef, best, atol=1e-4)
    assert jaxvr.solve(problem, tol=1e-5).epochs < jaxvr.solve(problem).epochs


@pytest.mark.parametrize("form", ["finite_sum", "no intercept", "device array"])
def test_a_column_that_float32_blurs_gives_no_false_certificate(form, x64_off):
    rng = np.random.default_rng(76)
    X = rng.standard_normal((200, 4))
    y = np.float32(X[:, 0] + X[:, 1] > rng.logistic(size=200))
    X[:, 0], X[:, 3] = 1.7e9 + 400 * X[:, 0], 1e9 if form == "no intercept" else X[:, 3]
    model = Model("logistic", np.float32(X), y, 1e-2, intercept=form != "no intercept")
    if form == "device array":
        problem = jaxvr.logistic(jax.numpy.asarray(model.X), y, l2=1e-2, intercept=True)
        assert judge(model, jaxvr.solve(problem)).verdict == "stalled"
    else:
        model.form = "finite_sum" if form == "finite_sum" else "dense"
        assert not solved(model).converged


def test_a_ball_constraint_beside_a_timestamp():
    rng = np.random.default_rng(77)
    X = rng.standard_normal((200, 6))
    y = X[:, :3].sum(axis=1) > rng.logistic(size=200)
    X[:, 0] = 1.7e9 + 3e6 * X[:, 0]
    assert solved(Model("logistic", X, 1.0 * y, 0.0, intercept=True, penalty=Ball(0.5))).converged


@pytest.mark.parametrize("form", ["dense", "sparse", "finite_sum"])
def test_a_float32_time_that_varies_in_a_few_rows_gives_no_false_certificate(form, x64_off):
    rng, late = np.random.default_rng(0), np.isin(np.arange(2000), np.arange(3, 60))
    X = np.column_stack([rng.standard_normal(2000), 1.7e12 + 2**17 * late]).astype("f4")
    y = (X[:, 0] + 4 * late + 0.1 * rng.standard_normal(2000)).astype("f4")
    m = Model("least_squares", X, y, intercept=True, form=form)
    result = jaxvr.solve(m.problem(), init=m.init())
    assert not result.converged or m.relative_gap(result.params) <= 1e-5


@pytest.mark.parametrize(("factor", "status"), [(0.5, "converged"), (0.7, "stalled")])
def test_float32_does_not_fit_the_rounding_of_a_rescaled_column_nor_hide_it(factor, status):
    rng = np.random.default_rng(5)
    X, y = rng.standard_normal((60, 3), np.float32), rng.standard_normal(60, np.float32)
    X[:, 0] = np.float32(factor) * X[:, 1]
    with jax.enable_x64(False):
        result = jaxvr.solve(jaxvr.least_squares(X, y))

    def loss(coef):
        return ((X.astype(float) @ coef - y) ** 2).mean() / 2

    least = loss(np.linalg.lstsq(X.astype(float), y, rcond=1e-12)[0])
    gap = (loss(np.asarray(result.params.coef)) - least) / (loss(np.zeros(3)) - least)
    assert result.status.name == status
    assert gap <= 1.001 * result.residual + 1e-12
    assert np.abs(result.params.coef).max() < 10


@pytest.mark.parametrize("mode", ["eager", pytest.param("jit", marks=pytest.mark.exhaustive)])
def test_a_huge_intercept_is_rounded_together_with_the_coefficient(mode):
    times = 1.7e12 + np.arange(12.0)
    y = 0.83 * np.arange(12) + 1e-3 * np.random.default_rng(0).standard_normal(12)
    problem = jaxvr.least_squares(times[:, None], y, intercept=True)
    result = (jax.jit(jaxvr.solve) if mode == "jit" else jaxvr.solve)(problem)
    slope, intercept = Fraction(float(result.params.coef[0])), float(result.params.intercept)
    # At the minimum the residuals add up to 0. The intercept's last place is worth 2.4e-4.
    pairs = zip(map(Fraction, times), map(Fraction, y), strict=True)
    bias = sum(slope * t + Fraction(intercept) - target for t, target in pairs) / 12
    assert result.converged
    assert abs(bias) < np.spacing(abs(intercept)) / 30
