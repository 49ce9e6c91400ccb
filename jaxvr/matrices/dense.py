"""A dense data matrix: the products that a linear model needs, and nothing that copies it."""

import functools
import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxvr import checks, hardware, products
from jaxvr.matrices.base import Matrix
from jaxvr.matrices.shifted import Shifted, find_origin
from jaxvr.products import matmul
from jaxvr.sampling import take
from jaxvr.staging import is_traced, program
from jaxvr.tree import pytree

_BLOCK = 2**16  # entries copied and checked at a time, while they are in cache
_BLOCKS_A_TASK = 16
_SUMMED_AT_ONCE = 32  # XLA splits a longer sum into further kernels


@pytree
class Dense(Matrix):
    values: Array

    is_dense, origin = True, None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    @property
    def dtype(self) -> np.dtype:
        return self.values.dtype

    @property
    def entries(self) -> int:
        return self.values.size

    def matvec(self, w: Array) -> Array:
        return products.matvec(self.values, w) if w.ndim == 1 else matmul(self.values, w)

    def rmatvec(self, a: Array) -> Array:
        return products.vecmat(a, self.values) if a.ndim == 1 else matmul(a.T, self.values).T

    def with_entries(self, place: Callable[[Array], Array]) -> "Dense":
        return Dense(place(self.values))

    def rows(self, rows: Array) -> "DenseRows":
        return DenseRows(take(self.values, rows))

    def to_dense(self) -> Array:
        return self.values

    def row_squares(self) -> Array:
        return (self.values**2).sum(axis=1)

    def column_squares(self, weights: Array, centre: Array | None) -> Array:
        # Otherwise XLA may hoist the centred matrix out of a loop, and so keep a copy of X.
        weights, centre = jax.lax.optimization_barrier((weights, centre))
        centred = self.values if centre is None else self.values - centre[None]
        return (weights[:, None] * centred * centred).sum(axis=0)


@pytree
class DenseRows(Dense):
    """A batch. In a loop of small steps, XLA's own products are quicker than a library's sums."""

    def matvec(self, w: Array) -> Array:
        if self.shape[0] == 1 and w.ndim == 1 and 0 < len(w) <= _SUMMED_AT_ONCE**2:
            # At batch size 1 each kernel counts, and adding slices makes this product a single one.
            terms = jnp.pad(self.values[0] * w, (0, -len(w) % _SUMMED_AT_ONCE))
            return functools.reduce(jnp.add, terms.reshape(-1, _SUMMED_AT_ONCE)).sum()[None]
        return matmul(self.values, w)

    def rmatvec(self, a: Array) -> Array:
        return matmul(a.T, self.values).T


def as_dense(X: checks.Array, weights: checks.Array | None) -> tuple[Matrix, checks.Array]:
    """One copy of X, and whether each row was finite. Rows that may be ignored are made so."""
    dtype, on_host = checks.float_dtype(X.dtype), not isinstance(X, jax.Array)
    origin = find_origin(X, weights, dtype) if on_host and not is_traced(weights) else None
    values, finite = to_device("X", X, dtype, origin=origin)
    if not on_host and weights is not None and (is_traced(finite) or not finite.all()):
        values = jnp.where(jnp.isfinite(values), values, 0)
    matrix = Dense(values)
    return matrix if origin is None else Shifted(matrix, jax.device_put(origin)), finite


def to_device(
    name: str,
    array: checks.Array,
    dtype: Any,
    shape: tuple[int, ...] | None = None,
    origin: Any = None,
) -> tuple[Array, checks.Array]:
    """The array on the device, and whether each row is finite.

    A host array's NaNs become 0. It is moved by `origin`, and padded with zeros to `shape`.
    """
    if isinstance(array, jax.Array):
        array = array.astype(dtype)
        return array, _finite_rows(array)

    # numpy's allocator gets huge pages, which makes this several times faster than `device_put`.
    size = math.prod(shape or array.shape) * dtype.itemsize
    checks.require_memory(f"A {dtype} copy of {name}", size, checks.STREAM_IT.format(name))
    padded = hardware.aligned_array(shape or array.shape, dtype, np.zeros if shape else np.empty)
    copy = padded[tuple(map(slice, array.shape))]
    n, finite = len(array), np.ones(len(array), bool)
    step = max(1, _BLOCK * n // max(1, array.size))

    def fill(first: int) -> None:
        for start in range(first, min(n, first + _BLOCKS_A_TASK * step), step):
            block = copy[start : start + step]
            with np.errstate(over="ignore"):
                rows = array[start : start + step]
                block[...] = rows if origin is None else rows - origin
            if not (ok := np.isfinite(block)).all():
                finite[start : start + step] = checks.finite_rows(block)
                block[~ok] = 0

    tasks = range(0, n, _BLOCKS_A_TASK * step)
    with ThreadPoolExecutor(4) as pool:
        list((pool.map if len(tasks) > 1 else map)(fill, tasks))
    return jax.device_put(padded), finite


@program
def _finite_rows(array: Array) -> Array:
    # 0 × ∞ is NaN. Unlike `isfinite`, this leaves no array of flags as large as the data.
    return (0 * array).sum(axis=tuple(range(1, array.ndim))) == 0
