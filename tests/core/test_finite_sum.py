import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import jaxvr
from jaxvr.newton import convexity
from jaxvr.newton.flattening import flatten
from tests.data import assert_promise_kept, model


def logistic_loss(params, example):
    z = example["x"] @ params["coef"] + params["intercept"]
    return jax.nn.softplus(z) - example["y"] * z


def as_finite_sum(m, **options):
    l2 = {"coef": m.l2, "intercept": 0}
    return jaxvr.finite_sum(
        logistic_loss, {"x": m.X, "y": m.y}, l2=l2, weights=m.weights, **options
    )


def test_unscaled_columns_rare_features_and_a_free_intercept():
    m = model("logistic", n=5000, d=12, l2=1e-6)
    m.X[:, 8:] *= np.random.default_rng(1).random((5000, 4)) < 0.001
    m.X *= np.geomspace(1e3, 1e-2, 12)
    result = jaxvr.solve(as_finite_sum(m), init={"coef": np.zeros(12), "intercept": 0})
    assert result.converged
    assert "stationary point" in result.message
    assert m.relative_gap(jaxvr.LinearParams(**result.params)) < 1e-9


def test_an_embedding_table():
    rng = np.random.default_rng(0)
    ids, y = rng.zipf(1.3, 4000) % 3000, rng.standard_normal((4000, 2))
    problem = jaxvr.finite_sum(
        lambda table, e: jnp.sum((table[e[0]] - e[1]) ** 2) / 2, (ids, y), l2=1e-6
    )
    result = jaxvr.solve(problem, init=np.zeros((3000, 2)))
    sums = np.stack([np.bincount(ids, column, 3000) for column in y.T], axis=1)
    assert result.converged
    assert_allclose(
        result.params, sums / (np.bincount(ids, minlength=3000) + 4e-3)[:, None], atol=2e-3
    )


@pytest.mark.parametrize(
    ("loss", "is_convex"),
    [
        (lambda w, x: (w[0] * w[1] - x) ** 2, False),
        (lambda w, x: jnp.cos(w[0] - 1) + (w[1] - x) ** 2, False),
        (lambda w, x: (w[0] + w[1] - 2 * x) ** 2, True),
        (lambda w, x: jax.nn.softplus(1e3 * x * (w[0] + w[1])), True),
    ],
    ids=["a valley", "a saddle", "a flat direction", "a straight line"],
)
def test_only_an_objective_that_is_not_convex_is_shown_to_be(loss, is_convex):
    w = np.ones(2)
    objective = flatten(jaxvr.finite_sum(loss, np.array([0.5, 1.5])), w)
    point = objective.evaluate(w[None])
    refuted = convexity.is_refuted(objective, point, np.array([[1.0, -0.1]]), -1e-6, w[None])
    assert refuted != is_convex


def test_a_network_reaches_a_stationary_point():
    rng = np.random.default_rng(0)
    X = rng.standard_normal((300, 3))
    problem = jaxvr.finite_sum(
        lambda p, e: (jnp.tanh(e[0] @ p[0]) @ p[1] - e[1]) ** 2, (X, np.sin(X[:, 0])), l2=1e-3
    )
    result = jaxvr.solve(problem, init=(rng.normal(0, 0.3, (3, 4)), rng.normal(0, 0.3, 4)))
    assert result.converged
    assert result.value < 0.02
    assert all(np.abs(g).max() < 1e-4 for g in jax.grad(problem.value)(result.params))


def test_the_loss_never_sees_rows_of_weight_zero():
    problem = jaxvr.finite_sum(
        lambda w, x: (w - jnp.log(x)) ** 2, [1, -1, np.nan, np.e], weights=[1, 0, 0, 3]
    )
    assert_allclose(problem.value(0.0), 0.75)
    assert_allclose(problem.grad(0.0), -1.5)
    assert_allclose(problem.grad(0.0, rows=[1, 2]), 0)


def test_a_pass_in_chunks_counts_each_row_once():
    x = np.arange(70_001.0)
    assert_allclose(jaxvr.finite_sum(lambda w, x: w * x, x).grad(1.0), 35_000, rtol=1e-14)


@given(st.integers(0, 2**31), st.lists(st.integers(0, 199), min_size=3, max_size=3))
def test_a_linear_model_and_its_finite_sum_agree(seed, rows):
    m = model("logistic", seed=seed)
    w = np.random.default_rng(seed).standard_normal(7)
    linear, general = m.problem(), as_finite_sum(m)
    params = jaxvr.LinearParams(w[:-1], w[-1])
    assert_allclose(linear.value(params), float(m.value(w[:, None])))
    assert_allclose(general.value(params._asdict()), linear.value(params))
    assert_allclose(linear.value(params) - linear.loss(params), m.l2 / 2 * w[:-1] @ w[:-1])
    for subset in (None, rows):
        expected = general.grad(params._asdict(), subset)
        for name, found in linear.grad(params, subset)._asdict().items():
            assert_allclose(found, expected[name], atol=1e-12)


@pytest.mark.parametrize("kind", ["least_squares", "poisson", "multinomial"])
def test_grad_is_the_gradient_of_value(kind):
    m = model(kind)
    problem = m.problem()
    result = jaxvr.solve(problem)
    assert_promise_kept(m, result)
    params = jax.tree.map(lambda a: 0.5 * a + 0.1, result.params)
    jax.tree.map(assert_allclose, problem.grad(params), jax.grad(problem.value)(params))


def test_sums_over_many_bfloat16_rows_keep_their_digits():
    problem = jaxvr.finite_sum(lambda w, x: w * x, np.arange(3001) % 2 * jnp.ones((), jnp.bfloat16))
    w = jnp.ones((), jnp.bfloat16)
    np.testing.assert_allclose([problem.value(w), problem.grad(w)], 1500 / 3001, rtol=1e-5)
