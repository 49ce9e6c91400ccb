import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse as sp
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.experimental.sparse import BCOO, BCSR
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.linear_model import LogisticRegression

import jaxvr
from jaxvr.matrices import Dense, as_matrix
from tests.data import assert_promise_kept, model

X = np.array([[0, 2.0, 0, 1], [0, 0, 0, 0], [3, 0, 0, 4], [0, 5, 0, 0]])
Y = np.array([1.0, 2, 3, 4])


def untidy(dense):
    """CSR with int64 indices that are unsorted and repeat."""
    rows, columns = np.nonzero(dense[:, ::-1])
    columns = dense.shape[1] - 1 - columns
    indptr = 2 * np.searchsorted(rows, np.arange(len(dense) + 1))
    return sp.csr_array(
        (np.repeat(dense[rows, columns] / 2, 2), np.repeat(columns, 2), indptr), dense.shape
    )


@pytest.mark.parametrize(
    "form",
    [
        *(sp.csr_matrix, sp.csr_array, sp.csc_array, sp.coo_array),
        *(sp.lil_array, sp.dok_array, sp.bsr_array, sp.dia_array),
        untidy,
        lambda a: sp.csr_array(a.astype(int)),
        lambda a: BCOO.fromdense(a, nse=9),
        lambda a: BCOO.fromdense(a, n_batch=1),
        BCSR.fromdense,
    ],
)
def test_every_format_is_the_dense_matrix(form):
    problem, dense = (jaxvr.least_squares(a, Y, intercept=True) for a in (form(X), X))
    params = jaxvr.LinearParams(Y, 0.5)
    assert_allclose(problem.X.row_squares(), (X**2).sum(axis=1))
    assert_allclose(params.predict(form(X)), X @ Y + 0.5)
    for rows in (None, [0, 0, 1]):
        jax.tree.map(assert_allclose, problem.grad(params, rows), dense.grad(params, rows))


def test_the_callers_matrix_is_not_modified():
    given, kept = untidy(X), untidy(X)
    for array in (given.data, given.indices, given.indptr):
        array.flags.writeable = False
    jaxvr.least_squares(given, Y)
    for name in ("data", "indices", "indptr"):
        assert_array_equal(getattr(given, name), getattr(kept, name))


def test_a_traced_matrix():
    def grad(X):
        return jaxvr.least_squares(X, Y).grad(Y).coef, jaxvr.least_squares(X, Y).grad(
            Y, [2, 1]
        ).coef

    assert_allclose(jax.jit(grad)(BCOO.fromdense(X, nse=9)), grad(X))


@jax.jit
def operations(X, w, a, rows):
    weights = jnp.abs(a[:, 0]) / jnp.abs(a[:, 0]).sum()
    centre, batch = X.rmatvec(weights), X.rows(rows)
    return [
        *(X.matvec(w), X.matvec(w[:, 0]), X.rmatvec(a), X.to_dense(), X.row_squares()),
        *(centre, X.column_squares(weights, centre), X.column_squares(weights, None)),
        *(batch.matvec(w), batch.rmatvec(a[rows]), batch.rmatvec(a[rows, 0]), batch.to_dense()),
    ]


@settings(max_examples=8)
@given(st.sampled_from([0.0, 0.05, 0.6]), st.lists(st.integers(0, 29), min_size=4, max_size=4))
def test_products_equal_the_dense_ones(density, rows):
    rng = np.random.default_rng(0)
    dense = rng.standard_normal((30, 200)) * (rng.random((30, 200)) < density)
    dense[0], dense[:, 7] = rng.standard_normal(200), 0.7  # a row too long for one tile
    arguments = rng.standard_normal((200, 2)), rng.standard_normal((30, 2)), np.array(rows)
    found = operations(as_matrix(sp.csr_array(dense), None)[0], *arguments)
    for a, b in zip(found, operations(Dense(dense), *arguments), strict=True):
        assert_allclose(a, b, atol=1e-12)
    assert found[6][7] < 1e-30  # A constant column has no variance beyond its mean's rounding.


def test_one_very_long_row_costs_only_its_own_entries():
    X = sp.vstack([np.ones((1, 20_000)), sp.random_array((5000, 20_000), density=1e-3, rng=0)])
    stored = sum(leaf.nbytes for leaf in jax.tree.leaves(as_matrix(X, None)[0]))
    assert stored < 45 * X.nnz


def test_the_intercept_is_not_lost():
    x = sp.csr_array([[1.0], [0], [2], [0]])
    params = jaxvr.solve(jaxvr.least_squares(x, [12, 10, 14, 10], intercept=True)).params
    assert_allclose([params.coef[0], params.intercept], [2, 10])


def test_multinomial_on_sampled_rows():
    m = model("multinomial", n=5000, d=12, density=0.2, l2=1e-5)
    assert_promise_kept(m, jaxvr.solve(dataclasses.replace(m, X=sp.csr_array(m.X)).problem()))


@pytest.mark.parametrize("l1_ratio", [0, 1])
def test_text_like_data_agrees_with_liblinear(l1_ratio):
    rng = np.random.default_rng(0)
    words = rng.zipf(1.2, (3000, 10)) % 6000
    X = sp.csr_array(
        (rng.random(30_000), words.ravel().astype("i4"), 10 * np.arange(3001, dtype="i4")),
        (3000, 6000),
    )
    y = X @ rng.standard_normal(6000) > rng.logistic(size=3000)
    problem = jaxvr.logistic(X, y, l2=(1 - l1_ratio) / 30_000, l1=l1_ratio / 30_000 * 5)
    X.sum_duplicates()
    peer = LogisticRegression(
        C=10 / (1 + 4 * l1_ratio),
        l1_ratio=l1_ratio,
        solver="liblinear",
        fit_intercept=False,
        tol=1e-9,
        max_iter=10_000,
    )
    expected = peer.fit(X, y).coef_[0]
    result = jaxvr.solve(problem)
    assert result.converged
    assert_allclose(result.value, problem.value(expected), rtol=1e-8)
    assert np.mean((result.params.coef == 0) == (expected == 0)) > 0.999


def test_three_hundred_thousand_columns_reach_float64_accuracy():
    rng = np.random.default_rng(0)
    X = sp.random_array((60, 300_000), density=1e-3, format="csr", rng=rng)
    y = rng.standard_normal(60)
    result = jaxvr.solve(jaxvr.least_squares(X, y, l2=1.0), tol=1e-18)
    assert result.converged
    expected = X.T @ np.linalg.solve((X @ X.T).toarray() + 60 * np.eye(60), y)
    np.testing.assert_allclose(result.params.coef, expected, atol=1e-9)


def test_a_layout_built_in_panels_is_the_same_matrix(monkeypatch):
    monkeypatch.setattr(jaxvr.hardware, "cores", lambda: 3)
    monkeypatch.setattr(jaxvr.matrices.sparse, "_LEAST_PANEL", 1)
    rng = np.random.default_rng(0)
    places, weights = rng.integers(0, 7, 900), np.arange(300) != 200
    X = sp.csr_array((rng.standard_normal(900), places, 3 * np.arange(301)), (300, 7))
    X.data[600] = np.nan
    matrix, dense = (
        jaxvr.least_squares(X, np.ones(300), weights=weights).X,
        np.nan_to_num(X.toarray()),
    )
    assert (np.diff(matrix.by_column.owners) < 0).sum() == 3
    a = rng.standard_normal(300)
    np.testing.assert_allclose(matrix.rmatvec(jax.device_put(a)), a @ dense)
    np.testing.assert_allclose(matrix.rows(jax.numpy.arange(300, dtype=np.int32)).to_dense(), dense)
