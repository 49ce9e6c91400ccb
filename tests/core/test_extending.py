"""Losses, penalties, preconditioners and methods that users bring."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.optimize

import jaxvr
from tests import data


class Lasso:
    """A plain object, which JAX cannot look inside."""

    def __init__(self, strength):
        self.strength = strength

    def value(self, w):
        return self.strength * jnp.abs(w).sum()

    def prox(self, w, step):
        return w - jnp.clip(w, -step * self.strength, step * self.strength)


class DeclaredLasso(Lasso):
    def pieces(self):
        return jaxvr.penalties.Pieces(l1=self.strength)


class Descent:
    class State(NamedTuple):
        params: jaxvr.LinearParams
        curvature: jax.Array

    def __init__(self, step):
        self.step = step

    def init(self, problem, params, key):
        return self.State(params, jnp.ones(()))

    def epoch(self, problem, state, key):
        grad = problem.grad(state.params)
        return state._replace(params=optax.tree.add_scale(state.params, -self.step, grad))


@pytest.mark.parametrize("kind", [Lasso, DeclaredLasso])
def test_a_changed_penalty_gives_the_new_answer(kind):
    y, penalty = np.array([3.0, -1.0, 0.2, 2.0]), kind(0.0)
    for penalty.strength in (0.1, 0.4):
        result = jaxvr.solve(jaxvr.least_squares(np.eye(4), y, penalty=penalty))
        expected = y - np.clip(y, -4 * penalty.strength, 4 * penalty.strength)
        np.testing.assert_allclose(result.params.coef, expected, atol=1e-4)


def test_a_penalty_that_declares_its_pieces_gets_the_active_set_method():
    problems = (
        jaxvr.least_squares(np.eye(2), [1, 2], penalty=k(1)) for k in (Lasso, DeclaredLasso)
    )
    assert [jaxvr.preconditioned_svrg().plan(p).step for p in problems] == ["prox", "piecewise"]


def test_a_changed_method_takes_its_new_step_whatever_its_fields_are_called():
    problem, method = jaxvr.least_squares([[1.0]], [1.0]), Descent(0.0)
    for method.step in (0.5, 0.25):
        result = jaxvr.solve(problem, method, tol=0, max_epochs=1)
        assert result.params.coef[0] == method.step
    assert jaxvr.solve(problem, method).converged


def test_a_loss_that_is_infinite_at_zero():
    rng = np.random.default_rng(0)
    X = rng.uniform(0.5, 2, (200, 3))
    y = rng.exponential(1 / (X @ [1.0, 0.5, 2.0]))
    best = scipy.optimize.root(lambda w: X.T @ (y - 1 / (X @ w)), [1.0, 0.5, 2.0], tol=1e-13).x
    problem = jaxvr.linear_model(lambda z, y: y * z - jnp.log(z), X, y)
    for start in (best, np.full(3, 1e-3), np.full(3, 100.0)):
        result = jaxvr.solve(problem, init=start, tol=1e-16)
        assert result.converged
        np.testing.assert_allclose(result.params.coef, best, rtol=1e-4)


@pytest.mark.parametrize("x64", [False, True])
def test_a_likelihood_without_a_maximum_does_not_converge(x64):
    def loss(params, x):
        mean, log_scale = params
        return log_scale + ((x - mean) / jnp.exp(log_scale)) ** 2 / 2

    with jax.enable_x64(x64), pytest.warns(jaxvr.ConvergenceWarning):
        result = jaxvr.solve(jaxvr.finite_sum(loss, np.full(50, 3.0)), init=(0.0, 0.0))
    assert not result.converged


@pytest.mark.exhaustive
def test_the_gradient_of_a_value_that_a_linear_models_loss_closes_over():
    X, y = np.array([[1.0], [2.0], [3.0]]), np.array([1.0, 3.0, 2.0])

    def slope(scale):
        problem = jaxvr.linear_model(lambda z, y: (z - scale * y) ** 2 / 2, X, y)
        return jaxvr.solve(problem).params.coef[0]

    assert jax.grad(slope)(2.0) == pytest.approx(13 / 14)


def test_a_projection_onto_a_sphere():
    sphere = jaxvr.penalties.constraint(optax.projections.projection_l2_sphere, 1.0)
    result = jaxvr.solve(jaxvr.least_squares(np.eye(2), [3.0, 4.0], penalty=sphere))
    np.testing.assert_allclose(result.params.coef, [0.6, 0.8], atol=1e-4)


@pytest.mark.parametrize("option", ["step_size", "batch_size", "inner_steps"])
def test_an_option_that_a_group_lasso_cannot_obey_is_refused(option):
    problem = jaxvr.least_squares(np.eye(2), [1, 2], penalty=jaxvr.penalties.group_lasso(1, [0, 0]))
    with pytest.raises(ValueError, match=f"takes no {option}"):
        jaxvr.solve(problem, jaxvr.preconditioned_svrg(**{option: 1}))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Misleading(jaxvr.Preconditioner):
    """It claims that one coordinate is a billion times stiffer than it is."""

    diagonal: jax.Array

    @classmethod
    def blank(cls, plan, n, shape, dtype):
        return cls(np.ones((1, shape[1]), dtype))

    def refresh(self, hessian, key, slow):
        return Misleading(hessian.diagonal(self.diagonal, key)[0]), 0

    def solve(self, hessian, v):
        return (v / self.diagonal).at[:, 2].multiply(1e-9)


@pytest.mark.filterwarnings("ignore::jaxvr.ConvergenceWarning")
@pytest.mark.parametrize("l2", [0.0, 1e-3])
def test_the_residual_does_not_rest_on_the_preconditioner(l2):
    model, method = (
        data.model("logistic", l2=l2),
        jaxvr.preconditioned_svrg(preconditioner=Misleading),
    )
    for max_epochs in (5, 20, 500):
        result = jaxvr.solve(model.problem(), method, max_epochs=max_epochs)
        assert model.relative_gap(result.params) <= result.residual + 1e-15
    assert result.converged


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Inverse(jaxvr.Preconditioner):
    diagonal: jax.Array
    inverse: jax.Array

    @classmethod
    def blank(cls, plan, n, shape, dtype):
        return cls(jnp.ones((1, shape[1]), dtype), jnp.eye(shape[1], dtype=dtype))

    def refresh(self, hessian, key, slow):
        basis = jnp.eye(len(self.inverse), dtype=self.inverse.dtype)
        matrix = jax.vmap(hessian.product)(basis[:, None])[:, 0]
        return Inverse(jnp.diag(matrix)[None], jnp.linalg.inv(matrix)), len(matrix)

    def solve(self, hessian, v):
        return v @ self.inverse


def test_a_preconditioner_may_transform_the_hessians_products(x64_off):
    model = data.model("least_squares", dtype=np.float32)
    result = jaxvr.solve(model.problem(), jaxvr.preconditioned_svrg(preconditioner=Inverse))
    assert model.relative_gap(result.params) < 1e-9
    assert (result.epochs, result.passes.dtype) == (1, np.float32)


@pytest.mark.parametrize(("labels", "strengths"), [([1, 2], [1.0, 1.0]), ([0, 1], [1.0, 2.0])])
def test_a_partition_that_is_not_the_penalty_is_refused(labels, strengths):
    class Mistaken(Lasso):
        def partition(self, w):
            return jnp.array(labels), jnp.array(strengths)

    with pytest.raises(ValueError, match="describes another function"):
        jaxvr.solve(jaxvr.least_squares(np.eye(2), [1, 2], penalty=Mistaken(1.0)))


@pytest.mark.parametrize(("true", "declared"), [(50.0, np.inf), (np.inf, 50.0), (50.0, 20.0)])
def test_pieces_with_another_bound_than_the_penalty_are_refused(true, declared):
    class Capped(NamedTuple):
        true: float
        declared: float

        def value(self, w):
            return jnp.where((w > self.true).any(), jnp.inf, 0.0)

        def prox(self, w, step):
            return jnp.minimum(w, self.true)

        def pieces(self):
            return jaxvr.penalties.Pieces(upper=self.declared)

    with pytest.raises(ValueError, match="`pieces` describes another function"):
        jaxvr.solve(jaxvr.least_squares(np.eye(2), [1, 200], penalty=Capped(true, declared)))


def test_a_partition_may_give_one_strength_for_all_groups():
    class Singletons(Lasso):
        def partition(self, w):
            return jnp.arange(len(w)), self.strength

    result = jaxvr.solve(jaxvr.least_squares(np.eye(2), [1, 2], penalty=Singletons(0.25)))
    np.testing.assert_allclose(result.params.coef, [0.5, 1.5], atol=1e-4)


def test_a_sweep_says_when_its_own_axis_hides_a_field_of_the_penalty():
    class Scaled(NamedTuple):
        scale: float

        value, prox = Lasso.value, Lasso.prox
        strength = property(lambda self: self.scale)

    problem = jaxvr.least_squares(np.eye(2), [1, 2], penalty=Scaled(1.0))
    with pytest.warns(match="leaves the penalty's scale alone"), pytest.raises(ValueError):
        jaxvr.sweep(problem, scale=[1, 2])


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"value": jaxvr.Loss.value}, r"Mine must define value"),
        ({"value": lambda _, z, y: ((z - y) ** 2).mean()}, r"Mine.value must return shape \(2,\)"),
        ({"derivative": lambda _, z, y: z - y}, "Mine.derivative is not the derivative"),
        ({"least_value": lambda _, y: 10.0}, "Mine.least_value must be a lower bound"),
        ({"for_targets": lambda _, y, *rest: y}, r"for_targets must return the pair"),
    ],
)
def test_a_mistake_in_a_loss_is_named(members, message):
    kind = type("Mine", (jaxvr.Loss,), {"value": lambda _, z, y: (z - y) ** 2} | members)
    with pytest.raises((TypeError, ValueError), match=message):
        jaxvr.linear_model(kind(), np.eye(2), [1, 2])


@pytest.mark.parametrize(
    ("name", "wrong"), [("value", lambda _, w: abs(w)), ("prox", lambda _, w, step: w[:, None])]
)
def test_a_mistake_in_a_penalty_is_named(name, wrong):
    with pytest.raises(ValueError, match=f"the penalty's {name} must return shape"):
        jaxvr.least_squares(np.eye(2), [1, 2], penalty=type("Mine", (Lasso,), {name: wrong})(1))


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"refresh": lambda P, *_: P}, r"Mine.refresh must return the pair"),
        ({"refresh": lambda P, *_: (type(P)(P.diagonal[0]), 0)}, r"Mine.refresh must return shape"),
        ({"solve": lambda P, hessian, v: v[0]}, r"Mine.solve must return shape"),
        ({"blank": classmethod(lambda cls, *_: cls(np.ones(2)))}, r"Mine.diagonal must have shape"),
        ({}, "Mine must be a pytree"),
    ],
)
def test_a_mistake_in_a_preconditioner_is_named(members, message):
    kind = type("Mine", (Misleading,), {"refresh": lambda P, *_: (P, 0)} | members)
    if members:
        jax.tree_util.register_dataclass(kind)
    method = jaxvr.preconditioned_svrg(preconditioner=kind)
    with pytest.raises((TypeError, ValueError), match=message):
        jaxvr.solve(jaxvr.least_squares(np.eye(2), [1, 2]), method)


def test_a_preconditioner_is_given_as_a_class():
    with pytest.raises(TypeError, match="the class Misleading itself"):
        jaxvr.preconditioned_svrg(preconditioner=Misleading(np.ones((1, 2))))
