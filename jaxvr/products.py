"""Matrix products that are at full precision on every device, and quick to compile."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.custom_batching import custom_vmap

from jaxvr import staging

_SUM_FROM = 2**12  # XLA hands a sum of so many entries to a library, and so compiles nothing.


def at_full_precision(function: Callable[..., Any], *arguments: Any) -> Any:
    """`function(*arguments)`, on whichever platform the program is lowered for.

    A GPU or TPU rounds float32 factors unless told not to. A CPU never does, and takes a far slower
    kernel if it is told.
    """

    def highest(*arguments: Any) -> Any:
        with jax.default_matmul_precision("highest"):
            return function(*arguments)

    return jax.lax.platform_dependent(*arguments, cpu=function, default=highest)


@jax.jit
def matmul(a: Array, b: Array) -> Array:
    return at_full_precision(jnp.matmul, a, b)


def einsum(subscripts: str, *operands: Any) -> Array:
    """In the eager mode numpy's own loops serve, since the threads of a BLAS fight XLA's."""
    if staging.is_eager():
        return np.einsum(subscripts, *operands)
    return at_full_precision(functools.partial(jnp.einsum, subscripts), *operands)


def dot(x: Any, y: Any) -> Array:
    """The inner product of two arrays of one shape."""
    return (x * y).sum() if staging.is_eager() else jnp.vdot(x, y, precision="highest")


def column_products(a: Array) -> Array:
    """aᵀ·a."""
    return at_full_precision(lambda a: jnp.tensordot(a, a, (0, 0)), a)


def row_products(a: Array) -> Array:
    """a·aᵀ. XLA has no symmetric product, so this mirrors the blocks below the diagonal."""
    if len(a) < 100:
        return matmul(a, a.T)
    parts = jnp.array_split(a, 2 + (len(a) >= 600))
    lower = [[matmul(p, q.T) for q in parts[: i + 1]] for i, p in enumerate(parts)]
    return jnp.block(
        [row + [below[i].T for below in lower[i + 1 :]] for i, row in enumerate(lower)]
    )


def matvec(matrix: Array, v: Array) -> Array:
    """matrix·v. As a sum it compiles sooner, but is slow for large matrices of some widths."""
    quick = matrix.size <= 2**20 or 32 <= matrix.shape[1] <= 256
    return (_row_sums if matrix.size >= _SUM_FROM and quick else matmul)(matrix, v)


def vecmat(v: Array, matrix: Array) -> Array:
    """v·matrix. A CPU adds up the rows of a tall matrix twice as fast as it multiplies by it."""
    quick = matrix.size <= 2**20 or matrix.shape[1] <= 256
    return (_column_sums if matrix.size >= _SUM_FROM and quick else matmul)(v, matrix)


def _as_sum(function: Callable[[Array, Array], Array]) -> Callable[[Array, Array], Array]:
    """Under `vmap` and differentiation a sum must be a product again, which lanes can share."""
    summed = custom_vmap(function)

    @summed.def_vmap
    def batched(size: int, is_batched: Any, a: Array, b: Array) -> tuple[Array, bool]:
        return jax.vmap(matmul, [0 if flag else None for flag in is_batched])(a, b), True

    product = jax.custom_jvp(lambda a, b: summed(a, b))
    product.defjvps(lambda da, _, a, b: matmul(da, b), lambda db, _, a, b: matmul(a, db))
    return product


_row_sums = _as_sum(lambda matrix, v: (matrix * v[None]).sum(axis=1))
_column_sums = _as_sum(lambda v, matrix: (v[:, None] * matrix).sum(axis=0))


def accurate_products(a: Array, b: Array) -> tuple[Array, Array]:
    """Each row's Σab, as an exact sum of leading digits and the rest (Ozaki's splitting)."""

    def leading(x: Array, size: Array) -> Array:
        shift = 2.0 ** (np.finfo(x.dtype).nmant // 2 + 2) * size
        return (x + shift) - shift

    a_high, b_high = leading(a, a), leading(b, b)
    products = a_high * b_high
    large = leading(products, staging.xp.abs(products).sum(axis=1, keepdims=True))
    small = (products - large) + a_high * (b - b_high) + (a - a_high) * b
    return large.sum(axis=1), small.sum(axis=1)
