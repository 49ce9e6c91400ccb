"""Inputs on which similar libraries have reported success with a wrong answer."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.optimize
from numpy.testing import assert_allclose
from sklearn.linear_model import LogisticRegression, PoissonRegressor

import jaxvr
from jaxvr.problems import losses
from tests.data import TIGHT, assert_promise_kept, model
from tests.oracle import Model

ONES = np.ones(200)


def test_logistic_and_multinomial_agree_with_scikit_learn():
    for kind in ("logistic", "multinomial"):
        m = model(kind)
        peer = LogisticRegression(C=1 / (m.l2 * m.weights.sum()), solver="newton-cg", tol=1e-12)
        peer.fit(m.X, m.y, m.weights)
        params = jaxvr.solve(m.problem(), tol=TIGHT).params
        assert_allclose(params.coef, np.squeeze(peer.coef_.T), atol=1e-7)
        assert_allclose(params.predict(m.X), peer.decision_function(m.X), atol=1e-7)


def test_columns_of_scale_1_and_1e5_with_mean_1e4():
    m = model("least_squares", l2=0.0)
    m.X = m.X * [1, 1e5, 1, 1e5, 1, 1] + 1e4
    assert_allclose(jaxvr.solve(m.problem()).params.coef, m.solution()[0], rtol=1e-6)


def test_large_mean_in_float32():
    m = model("least_squares", l2=0.0, dtype=np.float32)
    m.y = 1000 + m.X[:, 0]
    result = jaxvr.solve(m.problem())
    assert result.converged
    assert_allclose(result.params.coef, np.eye(6)[0], atol=2e-3)


def test_poisson_with_rare_events():
    rng = np.random.default_rng(0)
    X = rng.standard_normal((20_000, 3))
    y = rng.poisson(0.002 * np.exp(X @ [0.5, -0.3, 0]))
    peer = PoissonRegressor(alpha=0, solver="newton-cholesky", tol=1e-14).fit(X, y)
    result = jaxvr.solve(jaxvr.poisson(X, y, intercept=True))
    assert_allclose(result.params.coef, peer.coef_, atol=1e-4)


def test_poisson_intercept_does_not_overflow_in_float32():
    X = np.zeros((200, 6), np.float32)
    result = jaxvr.solve(jaxvr.poisson(X, 1000 * ONES, weights=ONES, intercept=True))
    assert result.converged
    assert_allclose(result.params.intercept, 6.907755, rtol=1e-6)


def test_no_columns_fits_the_intercept():
    result = jaxvr.solve(jaxvr.logistic(np.zeros((10, 0)), np.arange(10) > 0, intercept=True))
    assert result.converged
    assert_allclose(result.params.intercept, np.log(9))


def test_poisson_from_a_start_that_overflows():
    m = model("poisson")
    assert_promise_kept(m, jaxvr.solve(m.problem(), init=np.full(6, 500.0)))


def test_separable_classes():
    m = model("logistic", l2=0.0)
    m.y = (m.X[:, 0] > 0).astype(float)
    result = jaxvr.solve(m.problem())
    assert result.converged
    assert np.isfinite(result.params.coef).all()
    assert result.value <= 1e-9 * np.log(2)
    assert "separate" in result.message
    assert "separate" not in jaxvr.solve(model("logistic", l2=0.0).problem()).message


@pytest.mark.parametrize("size", [1e6, 1e9, 1e12])
def test_an_outlier_on_its_way_to_infinity_does_not_hide_the_gap(size):
    m = model("logistic", l2=0.0)
    coef, _ = m.solution()
    m.X[0] = size * np.eye(6)[0] * np.sign(coef[0]) * (2 * m.y[0] - 1)
    assert_promise_kept(m, jaxvr.solve(m.problem()))


@pytest.mark.parametrize("difference", [1e-4, 1e-6, 1e-8])
def test_near_duplicate_columns(difference):
    m = model("least_squares", l2=0.0)
    m.X[:, 1] = m.X[:, 0] + difference * m.X[:, 1]
    assert_promise_kept(m, jaxvr.solve(m.problem()))


@pytest.mark.parametrize(
    ("x", "y", "weights"),
    [
        ([1, 2], [1, 0], [100, 1]),
        ([1] * 100 + [2], [1] * 100 + [0], [1] * 101),
        ([1, 2], [1, 0], [100_000, 1000]),
        ([1, 2, 1e300, np.nan], [1, 0, -1e300, np.nan], [100, 1, 0, 0]),
    ],
)
def test_weights_mean_repeated_rows(x, y, weights):
    x, y, weights = (np.pad(np.array(a, float), (0, 101 - len(a))) for a in (x, y, weights))
    problem = jaxvr.least_squares(x[:, None], y, l2=0.1, weights=weights)
    assert_allclose(jaxvr.solve(problem).params.coef, [0.876424], atol=1e-6)


@pytest.mark.parametrize("kind", ["poisson", "multinomial"])
def test_offsets(kind):
    m = model(kind)
    m.offset = np.squeeze(np.random.default_rng(1).normal(3, 1, (200, m.classes)))
    result = jaxvr.solve(m.problem())
    assert_promise_kept(m, result)
    assert_allclose(
        result.history.value[0], float(m.value(m.minimise(coefficients=False))), rtol=1e-9
    )


def test_softplus_link_and_a_loss_of_ones_own():
    m = model("poisson")

    def softplus(z, y):
        return jnp.logaddexp(z, 0) - y * jnp.log(jnp.logaddexp(z, 0))

    for problem, loss in (
        (jaxvr.poisson(m.X, m.y, intercept=True, link="softplus"), softplus),
        (jaxvr.linear_model(optax.huber_loss, m.X, m.y, intercept=True), optax.huber_loss),
    ):
        f = jax.jit(jax.value_and_grad(lambda w, loss=loss: loss(m.X @ w[1:] + w[0], m.y).mean()))
        least = scipy.optimize.minimize(f, np.zeros(7), jac=True, tol=1e-10).fun
        assert_allclose(jaxvr.solve(problem).value, least, rtol=1e-8)


@pytest.mark.parametrize("loss", [losses.Logistic(), losses.SoftplusPoisson()], ids=str)
def test_losses_are_finite_far_out_in_float32(loss):
    z, y = jnp.array([0, 100, -100], jnp.float32), jnp.ones(3, jnp.float32)
    assert np.isfinite([loss.value(z, y), loss.derivative(z, y), loss.curvature(z, y)]).all()
    at_zero = -0.5 if isinstance(loss, losses.Logistic) else 0.5 - 0.5 / np.log(2)
    assert_allclose(
        loss.derivative(z, y),
        [at_zero, 1 - (at_zero == -0.5) - 0.01 * (at_zero != -0.5), -1],
        atol=1e-6,
    )


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_logistic_loss_is_accurate_to_rounding(dtype):
    z = np.linspace(-80, 80, 20_001, dtype=dtype)
    expected = np.logaddexp(0, -z.astype(np.longdouble))
    assert_allclose(
        losses.Logistic().value(z, np.ones_like(z)), expected, rtol=4 * np.finfo(dtype).eps
    )


def test_a_large_odd_number_of_weighted_rows():
    m = model("logistic", n=4099)
    w = np.linspace(-1, 1, 6)
    slopes = m.derivatives(m.X @ w[:, None])[1][:, 0]
    snapshot = jax.jit(type(m.problem()).snapshot)(m.problem(), jaxvr.LinearParams(w, np.zeros(())))
    assert_allclose(snapshot.value, float(m.value(np.append(w, 0)[:, None])))
    assert_allclose(snapshot.grad.coef, (m.shares() * slopes).astype(float) @ m.X + m.l2 * w)


def test_l2_can_differ_by_coefficient():
    m = dataclasses.replace(model("least_squares"), weights=None, intercept=False)
    m.l2 = np.array([0, 0, 1, 1, 10, 10])
    expected = np.linalg.solve(m.X.T @ m.X / 200 + np.diag(m.l2), m.X.T @ m.y / 200)
    assert_allclose(jaxvr.solve(m.problem()).params.coef, expected, rtol=1e-8)


def test_far_more_columns_than_rows_on_very_different_scales():
    m = model("logistic", n=30, d=300, l2=1e-4)
    m.X *= np.geomspace(1e-2, 1e2, 300)
    assert_promise_kept(m, jaxvr.solve(m.problem()))


def test_a_hundred_thousand_columns():
    rng = np.random.default_rng(0)
    X, y = rng.standard_normal((20, 100_000)) + 1, rng.standard_normal(20)
    result = jaxvr.solve(jaxvr.least_squares(X, y, l2=1.0), tol=1e-14)
    assert result.converged
    assert_allclose(
        result.params.coef, X.T @ np.linalg.solve(X @ X.T + 20 * np.eye(20), y), atol=1e-9
    )


def test_rare_features_among_many_rows():
    m = model("logistic", n=5000, d=12, l2=1e-7)
    m.X[:, 4:] *= np.random.default_rng(1).random((5000, 8)) < 0.001
    result = jaxvr.solve(m.problem())
    assert_promise_kept(m, result)
    assert result.epochs <= 15


def test_the_null_model_may_be_the_answer():
    X = model("least_squares").X
    result = jaxvr.solve(Model("least_squares", X, 0.1 * ONES, 0.0, ONES, True).problem())
    assert result.converged
    assert_allclose(result.params.predict(X), 0.1)


def test_a_tiny_multinomial_loss_keeps_its_digits():
    problem = jaxvr.multinomial([[1.0], [-1.0]], [0, 1])
    assert float(problem.value(np.array([[20.0, -20.0]]))) == pytest.approx(np.exp(-40), 1e-12, 0)
