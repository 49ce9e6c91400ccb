"""Gamma, Tweedie, negative binomial and binomial regression."""

import dataclasses

import jax
import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose

import jaxvr
from tests.data import assert_promise_kept, model
from tests.hard_paths import run
from tests.hard_problems import FAMILIES

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def family(kind):
    m = model("poisson")
    m.kind, m.y = kind, {"gamma": m.y + 0.5, "binomial": np.minimum(m.y, 4) / 4}.get(kind, m.y)
    return m


@pytest.mark.parametrize("kind", FAMILIES)
def test_hard_problems_keep_the_promise(kind):
    for path, seed in ("cholesky/smooth", 0), ("cholesky/smooth", 9), ("cholesky/piecewise", 0):
        judgement = run(path, seed, loss=kind)[3]
        assert (judgement.verdict, judgement.understates) == ("converged", False), (path, seed)


@pytest.mark.parametrize("kind", FAMILIES)
def test_a_sweep_over_targets_is_their_solves(kind):
    m = family(kind)
    results = jaxvr.sweep(m.problem(), y=[m.y, m.y[::-1]])
    assert_promise_kept(m, results[0])
    m.y = m.y[::-1]
    assert_promise_kept(m, results[1])


@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", FAMILIES)
def test_a_sparse_stream_and_a_derivative(kind):
    m = family(kind)
    blocks = [scipy.sparse.csr_array(part) for part in np.split(m.X, 2)]
    assert_promise_kept(m, jaxvr.solve(dataclasses.replace(m, X=jaxvr.stream(blocks)).problem()))

    def coef(l2):
        return jaxvr.solve(m.problem(l2=l2), tol=1e-20).params.coef[0]

    assert_allclose(jax.grad(coef)(0.5), (coef(0.501) - coef(0.499)) / 0.002, rtol=1e-4)


def test_a_sweep_from_labels_may_have_proportions():
    m = family("binomial")
    labels = jaxvr.logistic(m.X, m.y > 0, m.l2, weights=m.weights, intercept=True)
    assert_promise_kept(m, jaxvr.sweep(labels, y=[m.y > 0, m.y])[1])


@pytest.mark.exhaustive
def test_the_derivative_in_the_dispersion():
    m = family("negative_binomial")

    def coef(dispersion):
        problem = jaxvr.negative_binomial(m.X, m.y, dispersion=dispersion)
        return jaxvr.solve(problem, tol=1e-20).params.coef[0]

    assert_allclose(jax.grad(coef)(0.5), (coef(0.501) - coef(0.499)) / 0.002, rtol=1e-4)


@pytest.mark.parametrize(
    ("build", "y", "options", "message"),
    [
        (jaxvr.gamma, [1, 0, 2], {}, "y must be positive.*row 1"),
        (jaxvr.tweedie, [1, 0, -2], {}, "y must hold non-negative amounts, but row 2"),
        (jaxvr.tweedie, [1, 0, 2], {"power": 2}, "y must be positive.*row 1"),
        (jaxvr.tweedie, [1, 0, 2], {"power": 0.5}, "power must be from 1 to 2"),
        (jaxvr.negative_binomial, [-1, 0, 2], {}, "y must hold non-negative counts, but row 0"),
        (
            jaxvr.negative_binomial,
            [1, 0, 2],
            {"dispersion": 0},
            "dispersion must be finite and above",
        ),
        (jaxvr.logistic, [0.5, 1.5, 0], {}, "proportions.*row 1"),
        (jaxvr.poisson, np.ones((3, 2)), {}, r"sweep\(problem, y=y.T\)"),
    ],
)
def test_targets_and_options_out_of_range_are_refused(build, y, options, message):
    with pytest.raises(ValueError, match=message):
        build(np.eye(3), y, **options)
