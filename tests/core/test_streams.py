"""Data that is read in blocks gives the answers of data in memory."""

import dataclasses
import threading

import h5py
import jax
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal

import jaxvr
from jaxvr import hardware
from tests.data import assert_promise_kept, model
from tests.oracle.model import _EXAMPLE_LOSSES

SMALL = model("logistic")


def streamed(m, source=None, **options):
    X = jaxvr.stream(m.X, block_rows=len(m.y) // 4 + 1) if source is None else jaxvr.stream(source)
    options = {"l2": m.l2, "l1": m.l1, "weights": m.weights, "offset": m.offset} | options
    return getattr(jaxvr, m.kind)(X, m.y, intercept=m.intercept, **options)


def sorted_by(m, keys):
    order = np.argsort(keys)
    return dataclasses.replace(m, X=m.X[order], y=m.y[order], weights=m.weights[order])


@pytest.mark.parametrize(("kind", "l1"), [("logistic", 0), ("poisson", 0.01), ("multinomial", 0)])
def test_rows_sorted_by_label_converge_in_few_readings(kind, l1):
    m = model(kind, n=8000)
    m = sorted_by(dataclasses.replace(m, l1=l1), m.y)
    problem = streamed(m)
    assert_promise_kept(m, jaxvr.solve(problem))
    readings = problem.streams[0].reader.stream.bytes_read / m.X.nbytes
    assert readings <= (12 if kind == "logistic" else 24)


def test_a_file_sorted_by_time_with_missing_rows(tmp_path):
    m = sorted_by(SMALL, SMALL.X[:, 0])
    m.X[:, 0] += 1.7e9
    m.weights[[3, 150]], m.l2, m.offset = 0, 0.0, np.cos(np.arange(200))
    with h5py.File(tmp_path / "table.h5", "w") as file:
        table = file.create_dataset(
            "X", data=np.where(m.weights[:, None], m.X, np.nan), chunks=(60, 6)
        )
        problem = streamed(m, jaxvr.stream(table, block_rows=60))
        result = jaxvr.solve(problem)
        assert_promise_kept(m, result)
        expected = jaxvr.covariance(m.problem(), result.params, robust=True)
        assert_allclose(jaxvr.covariance(problem, result.params, robust=True), expected, rtol=1e-4)


def test_blocks_may_be_sparse_uneven_and_loaded_by_functions():
    m = model("logistic", density=0.3)
    blocks = [
        lambda: scipy.sparse.coo_array(m.X[:50]),
        m.X[50:53],
        m.X[:0],
        scipy.sparse.csc_matrix(m.X[53:]),
    ]
    result = jaxvr.solve(streamed(m, blocks))
    assert_promise_kept(m, result)
    assert_allclose(result.params.predict(jaxvr.stream(blocks)), result.params.predict(m.X))


def test_frames_keep_their_names():
    frame = pd.DataFrame(SMALL.X, columns=list("abcdef"))
    result = jaxvr.solve(streamed(SMALL, [frame[:51], frame[51:][list("fedcba")]]))
    assert result.params.columns == tuple("abcdef")
    assert_promise_kept(SMALL, result)


@pytest.mark.parametrize("method", [None, pytest.param(jaxvr.svrg(), marks=pytest.mark.exhaustive)])
def test_a_finite_sum_of_two_streams(method):
    m = dataclasses.replace(SMALL, intercept=False, form="finite_sum")
    data = jaxvr.stream(m.X, block_rows=64), jaxvr.stream(m.y, block_rows=90)
    problem = jaxvr.finite_sum(_EXAMPLE_LOSSES["logistic"], data, m.l2, weights=m.weights)
    assert_promise_kept(m, jaxvr.solve(problem, method, m.init()))


def test_svrg_reads_its_blocks_in_a_new_order_each_epoch():
    m, order = sorted_by(SMALL, SMALL.y), []
    blocks = [lambda k=k: order.append(k) or m.X[50 * k :][:50] for k in range(4)]
    assert_promise_kept(m, jaxvr.solve(streamed(m, blocks), jaxvr.svrg()))
    problem = streamed(m, blocks)
    order.clear()
    jaxvr.solve(problem, jaxvr.svrg(0.01), tol=0, max_epochs=6)
    readings = {tuple(reading) for reading in np.reshape(order[:72], (-1, 4))}
    assert len(readings) > 3
    assert {frozenset(reading) for reading in readings} == {frozenset(range(4))}


def test_a_sweeps_lanes_share_each_reading():
    axes = {"l2": [1e-3, 0.01, 0.1], "folds": np.arange(200) // 70}
    problem, expected = streamed(SMALL), jaxvr.sweep(SMALL.problem(), **axes)
    results = jaxvr.sweep(problem, keep_state=False, **axes)
    assert_allclose(results.value, expected.value, rtol=1e-8)
    assert_allclose(results.validation_loss, expected.validation_loss, rtol=1e-4)
    assert problem.streams[0].reader.stream.bytes_read / SMALL.X.nbytes < 9 * 4


def test_an_interrupted_run_leaves_no_thread_and_a_saved_one_resumes(tmp_path, capsys):
    calls, threads = [], threading.active_count()

    def block():
        calls.append(1)
        if len(calls) == 4:
            raise KeyboardInterrupt
        return SMALL.X[51:]

    problem = streamed(SMALL, [SMALL.X[:51], block])
    with pytest.raises(KeyboardInterrupt):
        jaxvr.solve(problem)
    assert threading.active_count() == threads
    jaxvr.save_state(tmp_path / "state", jaxvr.solve(problem, tol=0, max_epochs=2).state)
    state = jaxvr.load_state(tmp_path / "state", problem)
    resumed = jaxvr.solve(problem, state=state, tol=0, max_epochs=2, progress=True)
    assert_array_equal(resumed.params.coef, jaxvr.solve(problem, tol=0, max_epochs=4).params.coef)
    assert "kB read" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("spoil", "error", "message"),
    [
        (
            lambda X: np.where(X[7, 2] == X, np.nan, X),
            ValueError,
            r"NaN.*block 1, row 7 \(row 58 of",
        ),
        (lambda X: np.where(X[9, 0] == X, 0, X), ValueError, "has changed.*block 1, row 9"),
        (lambda X: X[:, :5], ValueError, r"in block 1 \(from row 51\) they have shape \(5,\)"),
        (lambda X: X[1:], ValueError, r"changed in block 1 \(from row 51\)"),
        (lambda X: 1 / 0, OSError, r"failed in block 1 \(from row 51\): ZeroDivisionError"),
    ],
)
def test_a_fault_names_its_block_and_row(spoil, error, message):
    calls = []

    def block():
        calls.append(1)
        return SMALL.X[51:] if len(calls) < 3 else spoil(SMALL.X[51:])

    with pytest.raises(error, match=message):
        jaxvr.solve(streamed(SMALL, [SMALL.X[:51], block]))


def test_what_cannot_stream_is_refused_by_name(monkeypatch):
    problem = streamed(SMALL)
    for function in (lambda: jaxvr.solve(problem), lambda: problem.value(np.ones(6))):
        with pytest.raises(TypeError, match=r"stream.*jit"):
            jax.jit(function)()
    with pytest.raises(ValueError, match=r"SAGA\(.*cannot be used with a stream"):
        jaxvr.solve(problem, jaxvr.saga())
    with pytest.raises(TypeError, match="read many times; got generator"):
        jaxvr.stream(block for block in [SMALL.X])
    monkeypatch.setattr(hardware, "device_memory", lambda: 1e9)
    with pytest.raises(MemoryError, match=r"needs 1\.6 GB.*jaxvr\.stream\(X\)"):
        jaxvr.least_squares(np.broadcast_to(1.0, (200, 10**6)), SMALL.y)


def test_a_list_of_rows_is_not_taken_for_blocks():
    with pytest.raises(ValueError, match="Each entry of a list is a block"):
        jaxvr.least_squares(jaxvr.stream([[1.0, 2.0], [3.0, 4.0]]), [1, 2])
