"""A cast that would destroy a column is an error that names it; any other cast is silent."""

from fractions import Fraction

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal

import jaxvr
from jaxvr import narrowing

SECONDS = 1_700_000_000 + np.arange(60)
Y = np.linspace(0, 1, 60)
CURE = "origin.*jax_enable_x64"


def beside(column):
    return np.column_stack([np.arange(len(column)) % 3, column])


def square(w, x):
    return jnp.sum((w - x) ** 2)


@pytest.mark.parametrize("dtype", [np.int64, np.uint64, np.int32, np.float64])
@pytest.mark.parametrize(
    "form", [np.asarray, np.ndarray.tolist, sp.csr_array, sp.csc_matrix, sp.coo_array, pd.DataFrame]
)
def test_unix_seconds_in_float32(x64_off, form, dtype):
    with pytest.raises(ValueError, match=f"Column 1 of X .*{CURE}"):
        jaxvr.least_squares(form(beside(SECONDS).astype(dtype)), Y)


@pytest.mark.parametrize("dtype", ["int64", "Int64", "Sparse[int64]"])
def test_nanoseconds_in_float64(dtype):
    frame = pd.DataFrame({"x": Y, "time": pd.array(SECONDS + 17 * 10**17, dtype)})
    with pytest.raises(ValueError, match=f"Column 'time' of X .*{CURE}"):
        jaxvr.least_squares(frame, Y)
    with pytest.raises(ValueError, match="Column 1 of X"):
        jaxvr.least_squares(beside(SECONDS + 17 * 10**17), Y)


def test_columns_that_survive(x64_off):
    for column in (1e9 + np.arange(200), np.full(200, 1.7e9 + 1), np.tile([0.1 + 0.2, 0.3], 100)):
        jaxvr.least_squares(beside(column), np.arange(200))
    jaxvr.least_squares(np.full((60, 1), 2**62 + 1), Y, offset=0.1)


@pytest.mark.parametrize("form", [np.asarray, sp.csr_array])
def test_only_rows_with_weight_count(x64_off, form):
    weights = np.arange(60) > 1
    with pytest.raises(ValueError, match="Column 1 of X"):
        jaxvr.least_squares(form(beside(np.r_[0, np.nan, SECONDS[2:]])), Y, weights=weights)
    jaxvr.least_squares(form(beside(np.where(weights, 1.7e9, SECONDS + 1))), Y, weights=weights)


def test_rows_that_the_sample_misses_count(x64_off):
    column = np.full(300_000, 1.7e9)
    column[12_347] += 1
    with pytest.raises(ValueError, match="Column 1 of X"):
        jaxvr.least_squares(beside(column), 0 * column)


def test_other_arguments_keep_more_digits(x64_off):
    coarse, X = 1e9 + 3 * np.arange(60), beside(Y)
    for name, make in {
        "y": lambda: jaxvr.least_squares(X, coarse),
        "offset": lambda: jaxvr.least_squares(X, Y, offset=coarse),
        r"Column 1 of data\['t'\]": lambda: jaxvr.finite_sum(square, {"t": beside(coarse)}),
    }.items():
        with pytest.raises(ValueError, match=f"^{name} .*{CURE}"):
            make()


@pytest.mark.parametrize("big", [np.int64(4_100_000_198), np.int64(-(2**31) - 1), np.uint64(2**32)])
def test_integers_that_would_wrap(x64_off, big):
    data = np.array([1, 2**31 - 1, big], big.dtype)
    with pytest.raises(ValueError, match=f"^data .*{big} would become.*{CURE}"):
        jaxvr.finite_sum(square, data)
    assert_array_equal(jaxvr.finite_sum(square, data, weights=[1, 1, 0]).data[:2], data[:2])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("origin", [10**9, -(2**62), 2**63 + 10**6])
def test_the_error_agrees_with_exact_arithmetic(origin, dtype):
    exact = [origin + 37 * i for i in range(50)]
    values = np.array(exact)
    errors = [Fraction(float(r)) - x for r, x in zip(values.astype(dtype), exact, strict=True)]
    expected = float(sum(e * e for e in errors) / 50) ** 0.5, np.std(37 * np.arange(50))
    assert_allclose(narrowing._error_and_deviation(values, np.dtype(dtype)), expected)


def test_a_huge_label_asks_for_numbered_classes(x64_off):
    with pytest.raises(MemoryError, match=r"1,000,000,001 classes.*return_inverse"):
        jaxvr.multinomial(np.ones((10**4, 1)), np.arange(10**4) % 2 * 10**9)
