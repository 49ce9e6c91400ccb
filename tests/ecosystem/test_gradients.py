"""Derivatives through `solve`, against closed forms and differences of an independent solver."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import jaxvr
from jaxvr.driver import implicit
from tests.oracle import Model

N, D = 24, 4
TOL = 1e-22


def data(seed=0):
    rng = np.random.default_rng(seed)
    X = rng.standard_normal((N, D))
    return X, X @ [2, -1.5, -0.2, 1] + 0.1 * rng.standard_normal(N), rng.uniform(0.5, 2, N)


def at_solution(problem, params):
    """The derivative rule alone, at a known solution: it compiles in a third of the time."""
    return implicit.solution(problem, params, jnp.zeros(()))


def difference(function, x, direction, h=1e-5):
    return (function(x + h * direction) - function(x - h * direction)) / (2 * h)


def ridge_by_solve(X, y, l2, weights):
    result = jaxvr.solve(jaxvr.least_squares(X, y, l2, weights=weights, intercept=True), tol=TOL)
    return jnp.hstack([*result.params, result.value])


def ridge_by_formula(X, y, l2, weights):
    A, shares, l2 = jnp.c_[X, jnp.ones(N)], weights / weights.sum(), jnp.append(l2, 0)
    w = jnp.linalg.solve(A.T @ (shares[:, None] * A) + jnp.diag(l2), A.T @ (shares * y))
    return jnp.append(w, (shares @ (A @ w - y) ** 2 + l2 @ w**2) / 2)


RIDGE_JACOBIANS = [
    jax.jit(jax.jacrev(f, argnums=(0, 1, 2, 3))) for f in (ridge_by_solve, ridge_by_formula)
]


@given(seed=st.integers(0, 2**16), scale=st.sampled_from([1.0, 1e5]), zeros=st.integers(0, 8))
def test_ridge_matches_its_closed_form_in_data_penalty_and_weights(seed, scale, zeros):
    X, y, weights = data(seed)
    X[:, 1] *= scale
    weights[:zeros] = 0  # adding such a row changes the solution, so it has a derivative too
    l2 = np.array([0.0, 0.1, 1.0, 10.0])
    for ours, exact in zip(*(f(X, y, l2, weights) for f in RIDGE_JACOBIANS), strict=True):
        for row, exact_row in zip(np.asarray(ours), np.asarray(exact), strict=True):
            assert_allclose(row, exact_row, rtol=1e-6, atol=1e-7 * np.abs(exact_row).max())


def test_nan_in_a_row_of_weight_0_reaches_no_derivative():
    X, y, weights = data()
    weights[0], l2 = 0, np.ones(D)
    exact = RIDGE_JACOBIANS[1](X.copy(), y.copy(), l2, weights)  # JAX reads them asynchronously
    X[0, 0] = y[0] = np.nan
    ours = RIDGE_JACOBIANS[0](X, y, l2, weights)
    assert all(np.isfinite(part).all() for part in ours)
    assert_allclose(ours[2], exact[2], atol=1e-10)


def test_a_coefficient_that_the_problem_does_not_determine_has_derivative_nan():
    X, y, weights = data()
    X[:, 3] = X[:, 2]
    by_y = np.asarray(RIDGE_JACOBIANS[0](X, y, np.zeros(D), weights)[1])
    roots = np.sqrt(weights)
    exact = np.linalg.pinv(roots[:, None] * np.c_[X, np.ones(N)]) * roots
    assert np.isnan(by_y[2:4]).all()
    assert_allclose(by_y[[0, 1, 4]], exact[[0, 1, 4]], atol=1e-8)


@pytest.mark.exhaustive
def test_the_elastic_net_in_a_box_follows_its_face_and_its_bound():
    X, y, _ = data()
    theta = np.array([0.25, 0.05, 1.2])

    def by_solve(theta):
        l1, l2, upper = theta
        problem = jaxvr.least_squares(X, y, l2, l1, jaxvr.penalties.box(upper=upper))
        result = jaxvr.solve(problem, tol=TOL)
        return (jnp.append(result.params.coef, result.value),) * 2

    def by_coordinate_descent(theta):
        (l1, l2, upper), w = theta, np.zeros(D)
        for j in list(range(D)) * 100:
            pull = X[:, j] @ (y - X @ w + X[:, j] * w[j]) / N
            w[j] = min(upper, (pull - np.clip(pull, -l1, l1)) / (X[:, j] @ X[:, j] / N + l2))
        return np.append(w, np.mean((X @ w - y) ** 2) / 2 + l2 * w @ w / 2 + l1 * np.abs(w).sum())

    jacobian, solution = map(np.asarray, jax.jit(jax.jacrev(by_solve, has_aux=True))(theta))
    assert (solution[0], solution[2]) == (1.2, 0)
    assert solution[1] < 0 < solution[3]
    expected = [difference(by_coordinate_descent, theta, axis) for axis in np.eye(3)]
    assert_allclose(jacobian.T, expected, atol=1e-8)


def test_softmax_matches_differences_although_its_hessian_is_singular():
    X, _, _ = data()

    def model(l2):
        return Model("multinomial", X, np.arange(N) % 5 % 3, l2, intercept=True, classes=3)

    def by_oracle(l2):
        coef, intercept = model(l2).solution()
        return coef[0, 0] + intercept[0] - intercept.mean()

    def by_rule(l2):
        problem = model(l2).problem()
        params = problem.as_params(jaxvr.LinearParams(*model(0.1).solution()), "params")
        (coef, intercept), _ = at_solution(problem, params)
        return coef[0, 0] + intercept[0]

    assert_allclose(jax.jit(jax.grad(by_rule))(0.1), difference(by_oracle, 0.1, 1, 1e-4), 1e-4)


@pytest.mark.exhaustive
def test_finite_sum_has_two_forward_derivatives_in_a_value_that_its_loss_closes_over():
    X, y, _ = data()

    def by_solve(gain):
        def loss(params, example):
            return (gain * example[0] @ params["w"] - example[1]) ** 2 / 2

        problem = jaxvr.finite_sum(loss, (X, y), l2=0.3)
        return jaxvr.solve(problem, init={"w": np.zeros(D)}, tol=TOL).params["w"]

    def by_formula(gain):
        return jnp.linalg.solve(gain**2 * X.T @ X / N + 0.3 * np.eye(D), gain * X.T @ y / N)

    def derivatives(f):
        return jax.jit(lambda x: jax.jvp(lambda x: jax.jvp(f, (x,), (1.0,))[1], (x,), (1.0,)))(0.7)

    assert_allclose(derivatives(by_solve), derivatives(by_formula), rtol=1e-7)


def test_gradients_outside_jit_compile_once(caplog):
    X, y, _ = data()
    exact = np.linalg.solve(X.T @ X / N + np.eye(D), X.T @ y / N)

    @jax.grad
    def gradient(l2):
        params = jaxvr.LinearParams(exact, np.zeros(()))
        return at_solution(jaxvr.least_squares(X, y, l2), params)[1]

    gradient(2.0)
    with jax.log_compiles():
        assert_allclose(gradient(1.0), exact @ exact / 2)
    assert "Compiling" not in caplog.text


def test_the_backward_pass_keeps_nothing_for_each_epoch_and_no_copy_of_x():
    X, y, _ = data()

    def kept(epochs):
        def coef(l2):
            problem = jaxvr.least_squares(X, y, l2)
            return jaxvr.solve(problem, jaxvr.gd(0.1), tol=0, max_epochs=epochs).params.coef

        backward = jax.eval_shape(lambda l2: jax.vjp(coef, l2)[1], 0.1)
        return [leaf.shape for leaf in jax.tree.leaves(backward)]

    few = kept(3)
    assert few == kept(3000)
    assert few.count(X.shape) <= 1


@pytest.mark.parametrize(
    ("penalty", "name"),
    [
        (jaxvr.penalties.group_lasso(0.1), "GroupLasso"),
        (jaxvr.penalties.constraint(optax.projections.projection_simplex), "Constraint"),
    ],
)
def test_other_penalties_are_refused_by_name(penalty, name):
    X, y, _ = data()

    def value(l2):
        return jaxvr.solve(jaxvr.least_squares(X, y, l2, penalty=penalty), jaxvr.gd(0.1)).value

    with pytest.raises(NotImplementedError, match=f"differentiated with penalty={name}"):
        jax.eval_shape(jax.grad(value), 0.1)
