"""What an array of strengths or bounds means does not depend on a coincidence of shapes."""

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxvr
from jaxvr.penalties import box

X = np.random.default_rng(0).standard_normal((24, 3))
V = np.array([0.01, 0.1, 1.0])


@pytest.mark.parametrize("rows", [2, 3])
def test_finite_sum_broadcasts_as_numpy_does(rows):
    w = np.arange(3.0 * rows).reshape(rows, 3)
    problem = jaxvr.finite_sum(lambda w, x: 0 * jnp.sum(w), X, l2=V, l1=V)
    assert_allclose(problem.value(w), np.sum(V * w**2 / 2 + V * w))
    bounded = jaxvr.finite_sum(jnp.vdot, X, penalty=box(upper=V))
    assert_allclose(bounded.prox(w, 1.0), np.minimum(w, V))


@pytest.mark.parametrize("classes", [2, 3])
def test_a_linear_model_has_one_for_each_feature(classes):
    y, w = np.arange(24) % classes, np.arange(3.0 * classes).reshape(3, classes)
    problem = jaxvr.multinomial(X, y, l2=V, l1=V)
    assert_allclose(problem.value(w) - problem.loss(w), V @ (w**2 / 2 + w).sum(axis=1))
    bounded = jaxvr.multinomial(X, y, penalty=box(upper=V))
    assert_allclose(bounded.prox(bounded.as_params(w, "w"), 1.0).coef, np.minimum(w, V[:, None]))


def test_a_vector_is_never_one_for_each_class():
    with pytest.raises(ValueError, match="one for each feature"):
        jaxvr.multinomial(X, np.arange(24) % 2, penalty=box(upper=[1, 2]))


def test_a_sweep_follows_the_same_rule():
    y = np.arange(24) % 3
    problem = jaxvr.multinomial(X, y, penalty=box())
    lane = jaxvr.sweep(problem, jaxvr.gd(), l2=[V], upper=[V / 10], max_epochs=3, tol=0)[0, 0]
    w = np.asarray(lane.params.coef)
    assert (w <= V[:, None] / 10).all() and w[0].max() == V[0] / 10
    assert_allclose(lane.value - problem.loss(w), V @ (w**2).sum(axis=1) / 2)
