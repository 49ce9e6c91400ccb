"""The covariance against closed forms, and what it refuses."""

import numpy as np
import pandas as pd
import pytest
import scipy.special
from numpy.testing import assert_allclose

import jaxvr
from jaxvr import hardware
from tests.data import model

M = model("poisson")


def covariance(problem, **options):
    return jaxvr.covariance(problem, jaxvr.solve(problem, tol=1e-15).params, **options)


def test_l2_is_a_normal_prior():
    coef, intercept = M.solution()
    design = np.column_stack([M.X, np.ones(len(M.y))])
    information = design.T * (M.weights * np.exp(M.X @ coef + intercept)) @ design
    prior = np.diag([M.l2 * M.weights.sum()] * 6 + [0])
    assert_allclose(covariance(M.problem()), np.linalg.inv(information + prior), rtol=1e-7)


def test_softmax_with_l2_has_a_row_for_each_class_of_each_column():
    m = model("multinomial", intercept=False)
    p = scipy.special.softmax(m.X @ m.solution()[0], axis=1)
    spread = p[:, :, None] * (np.eye(3) - p[:, None])
    information = np.einsum("n,ni,nj,nkl->ikjl", m.weights, m.X, m.X, spread).reshape(18, 18)
    expected = np.linalg.inv(information + m.l2 * m.weights.sum() * np.eye(18))
    assert_allclose(covariance(m.problem()), expected, rtol=1e-6)


def test_a_timestamp_and_rows_of_weight_0_change_nothing():
    plain = covariance(jaxvr.least_squares(M.X[:150], M.y[:150], intercept=True), robust=True)
    X, weights = M.X.copy(), np.arange(200) < 150
    X[:, 0] += 1.7e9
    X[150:] = np.nan
    moved = covariance(jaxvr.least_squares(X, M.y, weights=weights, intercept=True), robust=True)
    assert_allclose(moved[:6, :6], plain[:6, :6], rtol=1e-4, atol=1e-7)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda X: X.assign(f=X["a"] - 2 * X["c"]), "parameters 'a', 'c', 'f' can change"),
        (lambda X: X.assign(f=0.7), "not identified.*'f'"),
    ],
)
def test_collinear_columns_are_named(change, message):
    X = change(pd.DataFrame(M.X, columns=list("abcdef")))
    problem = jaxvr.poisson(X, M.y, intercept=True)
    with pytest.raises(ValueError, match=message):
        jaxvr.summary(problem, jaxvr.solve(problem))


def test_what_has_no_covariance_is_refused(monkeypatch):
    params = jaxvr.solve(M.problem()).params
    with pytest.raises(ValueError, match="has l1"):
        jaxvr.covariance(M.problem(l1=0.1), params)
    with pytest.raises(ValueError, match="clusters must have one label for each"):
        jaxvr.covariance(M.problem(), params, clusters=[1, 2])
    with pytest.raises(ValueError, match="no missing label, but row 3"):
        jaxvr.covariance(M.problem(), params, clusters=np.where(np.arange(200) == 3, np.nan, M.y))
    with pytest.raises(ValueError, match="classes separate"):
        jaxvr.covariance(jaxvr.logistic(M.X, M.X[:, 0] > 0), np.eye(6)[0])
    problem = M.problem()
    monkeypatch.setattr(hardware, "device_memory", lambda: 1000)
    with pytest.raises(MemoryError, match="covariance of 7 parameters"):
        jaxvr.covariance(problem, params)
