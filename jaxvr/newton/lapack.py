"""Factors of stacked matrices, and symmetric products.

On a CPU, JAX calls scipy's LAPACK and compiles the copies around each call, which is a quarter of a
small first call. XLA also has no symmetric product. So in the eager mode a CPU calls scipy itself.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from scipy.linalg import get_blas_funcs, get_lapack_funcs

from jaxvr import hardware, staging
from jaxvr.products import column_products, row_products

# LAPACK stores matrices by columns, so the transposes in this file copy nothing.
_triangular_solve = functools.partial(lax.linalg.triangular_solve, left_side=True, lower=True)


def is_on_host() -> bool:
    return staging.is_eager() and not hardware.on_accelerator()


def sum_of_products(part: Callable[[Any], Array], count: int, of_rows: bool = False) -> Array:
    """Σₖ AₖᵀAₖ for the matrices Aₖ = `part(k)`, or Σₖ AₖAₖᵀ if `of_rows`."""
    if not is_on_host():
        product = row_products if of_rows else column_products
        if count == 1:
            return product(part(0))
        zeros = jnp.zeros_like(jax.eval_shape(lambda: product(part(0))))
        return lax.fori_loop(0, count, lambda k, total: total + product(part(k)), zeros)

    total: Any = None
    for k in range(count):
        a = staging.to_host(part(k)).T
        syrk = get_blas_funcs("syrk", [a])
        total = syrk(1, a, beta=k > 0, c=total, trans=of_rows, overwrite_c=True)
    return total.T + np.triu(total, 1)


def _or_on_host(for_one: Callable[..., Any]) -> Callable[[Callable], Callable]:
    """Make a stage, for which `for_one` on each matrix may stand in."""

    def decorate(function: Callable) -> Callable:
        staged = staging.stage(function)

        @functools.wraps(function)
        def run(*stacks: Array) -> Any:
            if not is_on_host():
                return staged(*stacks)
            return staging.each(lambda one: for_one(*one), [*map(staging.to_host, stacks)])

        return run

    return decorate


def _call(name: str, matrix: np.ndarray, *arguments: Any) -> tuple[np.ndarray, Any]:
    answer, status = get_lapack_funcs(name, [matrix])(matrix.T, *arguments, lower=True)
    return answer.T, np.bool_(status != 0) | np.isnan(answer.flat[-1])


@_or_on_host(lambda matrix: _call("potrf", matrix))
def cholesky(matrices: Array) -> tuple[Array, Array]:
    """Upper triangular factors, and whether each has failed."""
    lower = lax.linalg.cholesky(matrices.mT, symmetrize_input=False)
    return lower.mT, jnp.isnan(lower[:, -1, -1])


@_or_on_host(lambda upper: _call("trtri", upper)[0])
def inverse(upper: Array) -> Array:
    identity = jnp.broadcast_to(jnp.eye(upper.shape[1], dtype=upper.dtype), upper.shape)
    return _triangular_solve(upper.mT, identity).mT


@_or_on_host(lambda upper, right: _call("potrs", upper, right)[0])
def solve(upper: Array, right: Array) -> Array:
    """(upperᵀ·upper)⁻¹·right."""
    half = _triangular_solve(upper.mT, right[..., None])
    return _triangular_solve(upper.mT, half, transpose_a=True)[..., 0]
