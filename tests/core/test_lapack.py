"""Factors and symmetric products agree with numpy, on the host and in a compiled program."""

import jax
import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose

import jaxvr
from jaxvr import staging
from jaxvr.newton import lapack

rng = np.random.default_rng(0)
modes = pytest.mark.parametrize("eager", [True, False])


@modes
def test_factors_match_numpy_and_show_which_have_failed(eager):
    A, right = rng.standard_normal((2, 9, 5)), rng.standard_normal((2, 5))
    matrices = A.mT @ A
    with staging.eagerly(eager):
        upper, failed = lapack.cholesky(matrices)
        inverse, solution = lapack.inverse(upper), lapack.solve(upper, right)
        spoilt = np.stack([matrices[0], -matrices[0], np.nan * matrices[0]])
        assert lapack.cholesky(spoilt)[1].tolist() == [False, True, True]
    assert not failed.any()
    assert_allclose(upper, np.linalg.cholesky(matrices).mT)
    assert_allclose(inverse, np.linalg.inv(upper), atol=1e-14)
    assert_allclose(solution, np.linalg.solve(matrices, right[..., None])[..., 0])


@modes
@pytest.mark.parametrize("of_rows", [True, False])
def test_a_sum_of_products_matches_numpy(eager, of_rows):
    parts = jax.device_put(rng.standard_normal((3, 7, 4)))
    with staging.eagerly(eager):
        total = lapack.sum_of_products(lambda k: parts[k], 3, of_rows)
    assert_allclose(total, np.einsum("kia,kja->ij" if of_rows else "kai,kaj->ij", parts, parts))


@pytest.mark.parametrize(
    ("shape", "form", "preconditioner"),
    [
        ((5301, 210), np.asarray, "cholesky"),
        ((5301, 210), scipy.sparse.csr_array, "cholesky"),
        ((40, 4201), np.asarray, "woodbury"),
    ],
)
def test_a_hessian_that_is_built_in_parts_gives_newtons_step(shape, form, preconditioner):
    X, y, weights = rng.normal(2, 1, shape), rng.standard_normal(shape[0]), rng.random(shape[0])
    problem = jaxvr.least_squares(form(X), y, l2=0.1, weights=weights, intercept=True)
    method = jaxvr.preconditioned_svrg(preconditioner=preconditioner)
    coef = jaxvr.solve(problem, method, tol=0, max_epochs=2).params.coef

    shares = weights / weights.sum()
    U, s, Vt = np.linalg.svd(np.sqrt(shares)[:, None] * (X - shares @ X), full_matrices=False)
    expected = Vt.T @ (s / (s**2 + 0.1) * (U.T @ (np.sqrt(shares) * (y - shares @ y))))
    assert_allclose(coef, expected, atol=1e-7 * np.abs(expected).max())
