"""Sparse matrices whose empty and lone columns are merged, against the dense problem."""

import dataclasses

import jax
import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit

import jaxvr
from jaxvr.matrices import merged
from tests.hard_problems import KINDS, draw_model, judge

N, D = 60, 1200


def text(seed=0):
    """Twenty common words, words that one row alone has, and many that none has."""
    rng = np.random.default_rng(seed)
    X = np.zeros((N, D))
    X[:, :20] = rng.standard_normal((N, 20)) * (rng.random((N, 20)) < 0.3)
    X[rng.integers(5, N, 400), 20 + np.arange(400)] = rng.standard_normal(400)
    X = X[:, rng.permutation(D)]
    return X, X @ rng.standard_normal(D) > rng.logistic(size=N)


@pytest.fixture(scope="module")
def problem():
    X, y = text()
    return jaxvr.logistic(sp.csr_array(X), y, l2=1e-2, intercept=True)


def test_the_matrix_is_smaller_and_has_the_same_products(problem):
    (X, _), rng, matrix = text(), np.random.default_rng(1), problem.X
    assert matrix.stored.shape == (N, 20 + np.count_nonzero(X[:, (X != 0).sum(0) == 1].any(1)))
    w, a, rows = rng.standard_normal((D, 3)), rng.random((N, 3)), np.array([7, 7, 0, 30])
    centre = X.mean(axis=0)

    @jax.jit
    def products(M, w, a, rows, centre):
        whole = M.matvec(w), M.rmatvec(a), M.row_squares(), M.column_squares(a[:, 0], centre)
        return *whole, M.rows(rows).matvec(w[:, 0]), M.rows(rows).to_dense()

    expected = X @ w, X.T @ a, (X**2).sum(1), a[:, 0] @ (X - centre) ** 2
    expected += X[rows] @ w[:, 0], X[rows]
    for found, right in zip(products(matrix, w, a, rows, centre), expected, strict=True):
        assert_allclose(found, right, atol=1e-12)


@pytest.mark.parametrize("init", [None, np.ones(D)])
def test_the_gradient_vanishes_in_every_original_column(problem, init):
    (X, y), result = text(), jaxvr.solve(problem, init=init, tol=1e-14)
    coef, intercept = result.params
    errors = expit(X @ coef + intercept) - y
    assert_allclose(np.append(X.T @ errors / N + 1e-2 * coef, errors.mean()), 0, atol=1e-7)
    assert_array_equal(coef[~X.any(axis=0)], 0)


def test_a_run_resumes_exactly(problem):
    half = jaxvr.solve(problem, tol=0, max_epochs=2)
    rest = jaxvr.solve(problem, tol=0, max_epochs=2, state=half.state)
    assert_array_equal(rest.params.coef, jaxvr.solve(problem, tol=0, max_epochs=4).params.coef)


def test_a_recorded_run_has_the_same_state_and_sees_every_column(problem):
    plain, watched = jaxvr.solve(problem), jaxvr.solve(problem, record=lambda w, _: w.coef)
    assert_array_equal(watched.records[watched.epochs], plain.params.coef)
    jax.tree.map(assert_array_equal, watched.state, plain.state)


def test_a_state_from_outside_the_span_carries_on(problem):
    X, y = text()
    unmerged = jaxvr.logistic(sp.csr_array(X), y, l2=np.full(D, 1e-2), intercept=True)
    state, start = (
        jaxvr.solve(p, init=np.ones(D), tol=0, max_epochs=0).state for p in (problem, unmerged)
    )
    state = dataclasses.replace(state, params=start.params, monitor=start.monitor)
    assert_allclose(jaxvr.solve(problem, state=state).value, jaxvr.solve(unmerged).value, rtol=1e-8)


@pytest.mark.parametrize("axis", [{"l2": [0.1, 0.01]}, {"l1": [0.01]}])
def test_a_sweep_may_change_the_penalty(problem, axis):
    dense = jaxvr.logistic(*text(), l2=1e-2, intercept=True)
    assert_allclose(jaxvr.sweep(problem, **axis).value, jaxvr.sweep(dense, **axis).value, rtol=1e-8)


def test_a_penalty_that_tells_columns_apart_merges_nothing():
    X, y = text()
    for penalty in ({"l1": 0.1}, {"l2": np.arange(D)}):
        assert not isinstance(jaxvr.logistic(sp.csr_array(X), y, **penalty).X, merged.Merged)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_bad_entry_of_a_lone_column_is_found_unless_its_row_has_no_weight(bad):
    X, y = text()
    X[9, np.flatnonzero(~X.any(axis=0))[0]] = bad
    with pytest.raises(ValueError, match="row 9"):
        jaxvr.logistic(sp.csr_array(X), y)
    kept = np.arange(N) != 9
    found = jaxvr.solve(jaxvr.logistic(sp.csr_array(X), y, l2=1e-2, weights=kept))
    assert_allclose(found.value, jaxvr.solve(jaxvr.logistic(X[kept], y[kept], l2=1e-2)).value)


@pytest.mark.parametrize("seed", range(4))
def test_hard_problems_keep_the_promise(seed, monkeypatch):
    monkeypatch.setattr(merged, "_LEAST_COLUMNS", 0)
    monkeypatch.setattr(merged, "_MOST_KEPT", 1)
    rng, kind = np.random.default_rng(seed), KINDS[seed % len(KINDS)]
    classes = 3 if kind == "multinomial" else 1
    model, _ = draw_model(rng, kind, (20, 30), seed % 3 > 0, np.float64, classes, True, True)
    model.X[:, -12:] = 0
    model.X[rng.integers(4, size=10), -1 - np.arange(10)] = 10 ** rng.uniform(-3, 3, 10)
    model.stored = None
    verdict, understates, *_ = judge(model, jaxvr.solve(model.problem()))
    assert (verdict, understates) == ("converged", False)
