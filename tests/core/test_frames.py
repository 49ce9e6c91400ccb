"""Data frames give the problem of their values, and their column names guard predictions."""

import pickle
import subprocess
import sys
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pandas as pd
import pytest
import scipy.sparse as sp
from jax.experimental.sparse import BCOO, BCSR
from numpy.testing import assert_allclose, assert_array_equal

import jaxvr
from jaxvr import frames, matrices

RNG = np.random.default_rng(0)
X, Y = RNG.standard_normal((40, 3)), RNG.standard_normal(40)
FRAME = pd.DataFrame(X, columns=["a", "b", "c"])
SHUFFLED = FRAME[["c", "a", "b"]]
FITTED = X @ np.linalg.lstsq(X, Y)[0]


@pytest.fixture(scope="module")
def params():
    return jaxvr.solve(jaxvr.least_squares(FRAME, Y), tol=1e-14).params


@pytest.mark.parametrize("dtype", ["category", "str", "string"])
def test_categories_are_refused_with_a_cure_that_works(dtype):
    frame = FRAME.assign(shop=pd.Series(np.tile([10, 20, 30, 50], 10)).astype(dtype))
    for given in (frame, frame.astype({"shop": object}) if dtype == "str" else frame):
        with pytest.raises(ValueError, match="column 'shop'") as error:
            jaxvr.least_squares(given, Y)
    cured = eval(str(error.value).split(" with ")[1].rstrip("."), {"pd": pd, "X": frame})
    assert jaxvr.least_squares(cured, Y).X.shape == (40, 6)
    with pytest.raises(ValueError, match="column 'shop'"):
        jaxvr.finite_sum(jnp.vdot, frame)


def test_times_are_refused():
    with pytest.raises(ValueError, match=r"column 'day'.*total_seconds"):
        jaxvr.least_squares(FRAME.assign(day=pd.date_range("2020", periods=40)), Y)


def test_sparse_and_dense_columns_mix():
    values = np.array([[0, 1, 7, 0, 2.5], [3, 0, 7, np.nan, 0], [0, 0, 2, 4, 1], [0, 1, 7, 1, 1]])
    kinds = [pd.SparseDtype(*kind) for kind in ((int, 0), (bool, False), (int, 7), (float, np.nan))]
    frame = pd.DataFrame(values).astype({0: int, 1: bool, 2: int}).astype(dict(enumerate(kinds)))
    assert_array_equal(matrices.as_input(frame).toarray(), values)
    with pytest.raises(ValueError, match=r"NaN.* row 1"):
        jaxvr.least_squares(frame, Y[:4])
    problem = jaxvr.least_squares(frame, Y[:4], weights=[1, 0, 1, 1])
    assert isinstance(problem.X, matrices.Sparse)
    assert_allclose(problem.loss(np.ones(5)), np.nanmean((values.sum(axis=1) - Y[:4]) ** 2) / 2)


@pytest.mark.parametrize("fill", [0.0, np.nan])
def test_a_sparse_frame_is_never_dense(fill):
    column = pd.arrays.SparseArray(np.r_[1.0, np.full(19_999, fill)], fill_value=fill)
    frame = pd.DataFrame(dict.fromkeys(range(500), column))
    tracemalloc.start()
    jaxvr.least_squares(frame, np.ones(20_000), weights=np.arange(20_000) == 0)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20_000 * 500


@pytest.mark.parametrize("dtype", ["Int64", "Float64", "boolean"])
@pytest.mark.parametrize("form", [lambda a: a, pd.Series, list])
def test_missing_values_in_rows_of_weight_zero(dtype, form):
    column = pd.array([1, 0, None, 1], dtype)
    frame = pd.DataFrame({"a": column, "b": [1.0, 2, 3, 4]})
    problem = jaxvr.least_squares(frame, form(column), offset=form(column), weights=[1, 1, 0, 1])
    assert_allclose(problem.loss(np.ones(2)), (4 + 4 + 25) / 6)


def test_predict_matches_by_name(params):
    coef, _ = params
    assert params.columns == ("a", "b", "c") and coef.shape == (3,)
    for given in (FRAME, SHUFFLED, X, SHUFFLED.astype(pd.SparseDtype(float, 0))):
        assert_allclose(params.predict(given), FITTED, atol=1e-6)
    assert_allclose(params.predict(SHUFFLED.iloc[5]), FITTED[5], atol=1e-6)
    assert_allclose(jaxvr.least_squares(SHUFFLED, Y).loss(params), np.mean((FITTED - Y) ** 2) / 2)
    with pytest.raises(ValueError, match="lacks column 'b' and has the unknown column 'z'"):
        params.predict(FRAME.rename(columns={"b": "z"}))
    with pytest.raises(ValueError, match="names repeat"):
        params.predict(FRAME[["a", "b", "c", "a"]])


def test_classes_are_matched_by_name():
    params = jaxvr.solve(jaxvr.multinomial(FRAME, np.arange(40) % 3), max_epochs=1, tol=0).params
    assert_allclose(params.predict(SHUFFLED), X @ params.coef)


def test_names_travel_with_the_parameters(params, tmp_path):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "params", params)
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(tmp_path / "params", params)
    unnamed = jaxvr.LinearParams(np.zeros(3), 0.0)
    for copy in (
        restored,
        pickle.loads(pickle.dumps(params)),
        jax.device_get(params),
        jax.tree.map(jnp.add, params, unnamed),
        params._replace(intercept=0.0),
    ):
        assert_allclose(copy.predict(SHUFFLED), FITTED, atol=1e-6)
    problem = jaxvr.least_squares(FRAME, Y)
    for copy in (pickle.loads(pickle.dumps(problem)), jaxvr.shard_rows(problem)):
        assert frames.columns_of(copy) == ("a", "b", "c")


def test_names_neither_compile_nor_go_stale(params, compilations):
    double = jax.jit(lambda p: jax.tree.map(lambda a: 2 * a, p))
    double(params)
    compilations.clear()
    other = jaxvr.solve(jaxvr.least_squares(FRAME.add_prefix("x"), Y), tol=1e-14).params
    assert other.columns == ("xa", "xb", "xc")
    assert double(other).columns is None
    assert jaxvr.solve(jaxvr.least_squares(X, Y), tol=1e-14).params.columns is None
    assert not compilations


def test_sweeps_keep_names():
    results = jaxvr.sweep(jaxvr.least_squares(FRAME, Y), l2=[0.1, 1.0])
    expected = results.params.coef @ X.T
    assert_allclose(results.params.predict(SHUFFLED), expected)
    assert_allclose(results[1].params.predict(SHUFFLED), expected[1])
    assert_allclose(results.score(lambda p: p.predict(SHUFFLED)[0]), expected[:, 0])
    losses = np.mean((expected - Y[None]) ** 2, axis=1) / 2
    assert_allclose(results.score(jaxvr.least_squares(SHUFFLED, Y)), losses)


def test_pandas_is_not_imported():
    code = (
        "import sys, jaxvr; jaxvr.logistic([[1], [2]], [0, 1]); assert 'pandas' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("form", [sp.csr_array, sp.coo_array, BCOO.fromdense, BCSR.fromdense])
def test_sparse_predictions_are_the_dense_ones(form):
    dense = np.array([[np.nan, 0, 1], [np.inf, 0, 0], [0, np.inf, 0], [0, 0, np.inf], [1, 0, 2]])
    params = jaxvr.LinearParams(np.array([2.0, 0, -1]), 0.5)
    expected = np.array([np.nan, np.inf, np.nan, -np.inf, 0.5])
    rows = form(dense)
    assert_array_equal(params.predict(rows), expected)
    assert_array_equal(jax.jit(lambda p: p.predict(rows))(params), expected)
    if form != BCSR.fromdense:
        row = form(dense[4])
        assert_array_equal(params.predict(row), 0.5, strict=True)
        assert_array_equal(jax.jit(lambda p: p.predict(row))(params), 0.5, strict=True)


def test_an_estimator_refuses_categories_too():
    frame = pd.DataFrame({"dose": pd.Categorical([10, 20, 30, 50])})
    with pytest.raises(ValueError, match="get_dummies"):
        jaxvr.sklearn.Ridge().fit(frame, [1, 2, 3, 4])
