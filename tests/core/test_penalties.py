from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.optimize
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.linear_model import ElasticNet, LogisticRegression

import jaxvr
from jaxvr import penalties
from tests.data import TIGHT, model
from tests.hard_problems import hard_problem, verdict

GROUPS = np.array([0, 0, 1, 1, 2, 2])


def dual_gap(m, l1, params):
    """The lasso's relative duality gap, in extended precision, for a model with an intercept."""
    w, shares = m.stack(params), m.shares()
    X, y = m.X - shares @ m.X, m.y - shares @ m.y
    residual = y - X @ w[:-1, 0]
    dual = residual * min(1, l1 / np.abs(X.T @ (shares * residual)).max())
    primal = m.value(w) + l1 * np.abs(w[:-1]).sum()
    return (primal - shares @ (dual * y - dual**2 / 2)) / (shares @ y**2 / 2)


@pytest.mark.parametrize("method", [None, jaxvr.svrg()], ids=["default", "svrg"])
def test_a_small_move_is_not_convergence(method):
    problem = jaxvr.least_squares([[-1], [0], [1]], [-1, 0, 1], l1=0.15, l2=0.35)
    for seed in range(200):
        result = jaxvr.solve(problem, method, key=seed, tol=1e-14)
        assert_allclose(result.params.coef, [31 / 61], atol=1e-6)


def test_a_huge_l1_leaves_the_intercept():
    m = model("logistic")
    problem = jaxvr.logistic(
        m.X, np.arange(200) >= 20, l1=1e6, weights=np.ones(200), intercept=True
    )
    result = jaxvr.solve(problem)
    assert result.converged
    assert_array_equal(result.params.coef, 0)
    assert_allclose(result.params.intercept, np.log(9))


@given(st.integers(0, 1000), st.floats(0.01, 1), st.floats(0.1, 1))
def test_elastic_net_agrees_with_scikit_learn(seed, alpha, ratio):
    m = model("least_squares", seed=seed, l2=alpha * (1 - ratio))
    peer = ElasticNet(alpha, l1_ratio=ratio, tol=1e-14, max_iter=10**5).fit(m.X, m.y, m.weights)
    coef = jaxvr.solve(m.problem(l1=alpha * ratio)).params.coef
    assert_allclose(coef, peer.coef_, atol=1e-6)
    assert_array_equal(coef == 0, peer.coef_ == 0)


@pytest.mark.parametrize("shape", [(200, 6), (5000, 12), (12, 30)], ids=str)
def test_lasso_on_hard_problems(shape):
    for seed in range(8):
        m, _ = hard_problem(seed, "least_squares", shape, True, with_l1=True)
        assert verdict(m, jaxvr.solve(m.problem())) == "converged", seed


def test_the_oracle_measures_a_gap_with_l1():
    m = model("least_squares", l2=0.0)
    peer = ElasticNet(0.2, l1_ratio=1, tol=1e-14).fit(m.X, m.y, m.weights)
    m.l1, best = 0.2, jaxvr.LinearParams(peer.coef_, peer.intercept_)
    off = best._replace(coef=best.coef + 1e-5)
    expected = m.value(m.stack(off)) - m.value(m.stack(best))
    assert not peer.coef_.all()
    assert_allclose(m.gaps(off)[0], float(expected), rtol=1e-5)


@pytest.mark.exhaustive
@pytest.mark.parametrize("share", [0.3, 0.003])
def test_a_lasso_among_many_columns_takes_few_epochs(share):
    for seed in range(4):
        m, _ = hard_problem(seed, "least_squares", (300, 1300), True)
        m.l2, shares = 0.0, m.shares()
        l1 = share * np.abs((m.X - shares @ m.X).T @ (shares * m.y)).max()
        result = jaxvr.solve(m.problem(l1=l1), tol=1e-14)
        assert result.converged and result.epochs <= 40, seed
        assert dual_gap(m, l1, result.params) < 1e-7, seed


def test_more_free_coefficients_than_a_working_set_holds():
    m, l1 = model("least_squares", n=300, d=1300, l2=1.0), 1e-3
    result = jaxvr.solve(m.problem(l1=l1), tol=1e-16)
    coef, intercept = map(np.asarray, result.params)
    grad = m.X.T @ (m.shares() * (m.X @ coef + intercept - m.y)).astype(float) + coef
    assert 1000 < np.count_nonzero(coef) < 1300
    assert_allclose(grad[coef != 0], -l1 * np.sign(coef[coef != 0]), atol=1e-7)
    assert np.abs(grad[coef == 0]).max() <= l1


def test_l1_with_classes_that_move_together():
    for seed in range(5, 9):  # the last has a Newton step that is too long by a factor of 1e25
        m, _ = hard_problem(seed, "multinomial", (12, 30), True, with_l1=True)
        assert verdict(m, jaxvr.solve(m.problem())) == "converged", seed


@pytest.mark.parametrize("kind", ["logistic", "multinomial"])
def test_l1_classifiers_agree_with_scikit_learn(kind):
    m, l1 = model(kind, l2=0.0), 0.03
    peer = LogisticRegression(
        C=1 / (l1 * m.weights.sum()),
        l1_ratio=1,
        solver="saga",
        tol=1e-12,
        max_iter=10**5,
        random_state=0,
    )
    expected = np.squeeze(peer.fit(m.X, m.y, m.weights).coef_.T)
    result = jaxvr.solve(m.problem(l1=l1))
    assert result.converged
    assert_allclose(result.params.coef, expected, atol=1e-4)
    assert_array_equal(result.params.coef == 0, expected == 0)


def test_bounds_agree_with_scipy_on_unscaled_columns():
    m = model("least_squares", l2=0.0, intercept=False)
    m.X *= np.geomspace(1e-3, 1e3, 6)
    root = np.sqrt(m.weights)
    for penalty in (penalties.non_negative(), penalties.box(0.001, 0.3), penalties.box(upper=-1)):
        bounds = (float(penalty.lower), float(penalty.upper))
        expected = scipy.optimize.lsq_linear(root[:, None] * m.X, root * m.y, bounds, "bvls").x
        result = jaxvr.solve(m.problem(penalty=penalty))
        assert result.converged
        assert_allclose(result.params.coef, expected, rtol=1e-6, atol=1e-12)
        assert np.isin(result.params.coef, bounds).any()


def test_group_lasso_meets_its_optimality_conditions():
    m = model("logistic", l2=0.0)
    m.X *= np.repeat([1, 0.01, 100], 2)
    problem = m.problem(penalty=penalties.group_lasso(0.02, GROUPS))
    result = jaxvr.solve(problem)
    w, grad = (np.reshape(p.coef, (3, 2)) for p in (result.params, problem.grad(result.params)))
    norms = np.linalg.norm(w, axis=1)
    assert result.converged
    assert_array_equal(norms == 0, [False, True, False])
    assert np.linalg.norm(grad[1]) < 0.02
    assert_allclose(grad[::2], -0.02 * w[::2] / norms[::2, None], atol=1e-3)


def test_an_optax_projection_agrees_with_scipy():
    m = model("least_squares", intercept=False)
    result = jaxvr.solve(
        m.problem(penalty=penalties.constraint(optax.projections.projection_simplex))
    )
    expected = scipy.optimize.minimize(
        lambda w: float(m.value(np.append(w, 0)[:, None])),
        np.full(6, 1 / 6),
        bounds=[(0, 1)] * 6,
        constraints={"type": "eq", "fun": lambda w: w.sum() - 1},
        tol=1e-14,
    )
    assert result.converged
    assert_allclose(result.params.coef, expected.x, atol=1e-4)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [("box", (-0.2, 0.3)), ("hypercube", ()), ("linf_ball", (0.2,)), ("non_negative", ())],
)
def test_optaxs_boxes_get_the_active_set_method(name, arguments):
    projection, y = getattr(optax.projections, f"projection_{name}"), np.array([-3.0, 0.1, 3.0])
    problem = jaxvr.least_squares(
        np.eye(3), y, penalty=penalties.constraint(projection, *arguments)
    )
    assert jaxvr.preconditioned_svrg().plan(problem).step == "piecewise"
    assert_allclose(jaxvr.solve(problem).params.coef, projection(y, *arguments), atol=1e-6)


def test_a_penalty_of_ones_own_on_a_pytree():
    class Quadratic(NamedTuple):
        strength: float

        def value(self, w):
            return self.strength / 2 * optax.tree.norm(w, squared=True)

        def prox(self, w, step):
            return jax.tree.map(lambda w: w / (1 + step * self.strength), w)

    def loss(p, x):
        return jnp.sum((p["a"] - x) ** 2) / 2 + (p["b"] - 1) ** 2 / 2

    data, init = np.arange(8.0).reshape(4, 2), {"a": np.zeros(2), "b": 0.0}
    result = jaxvr.solve(jaxvr.finite_sum(loss, data, penalty=Quadratic(1.0)), init=init)
    assert "stationary point" in result.message
    assert_allclose([*result.params["a"], result.params["b"]], [1.5, 2, 0.5], atol=1e-4)
    result = jaxvr.solve(jaxvr.finite_sum(loss, data, l1={"a": 3.5, "b": 0}), init=init, tol=TIGHT)
    assert_allclose([*result.params["a"], result.params["b"]], [0, 0.5, 1])


@given(st.integers(0, 1000), st.sampled_from(["l1", "box", "group"]))
def test_prox_minimises_what_it_should(seed, name):
    rng = np.random.default_rng(seed)
    penalty = {
        "l1": None,
        "box": penalties.box(-0.5, 1),
        "group": penalties.group_lasso(0.7, GROUPS),
    }[name]
    problem = jaxvr.least_squares(np.zeros((1, 6)), [0], l1=0.3, penalty=penalty)
    w, step = problem.as_params(2 * rng.standard_normal(6), "w"), rng.uniform(0.1, 2)

    def objective(u):
        return problem.value(u) + np.sum((u - w.coef) ** 2) / (2 * step)

    best = problem.prox(w, step).coef
    assert all(
        objective(best) <= objective(best + move)
        for move in 0.01 * np.vstack([np.eye(6), -np.eye(6)])
    )
