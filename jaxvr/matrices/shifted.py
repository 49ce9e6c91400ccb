"""A matrix whose columns with a huge mean, such as times, are stored about an origin.

Otherwise rounding would swamp their variation, in the data and in every product.
"""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax import Array

from jaxvr.matrices.base import Matrix
from jaxvr.products import matmul
from jaxvr.tree import pytree

_SAMPLE, _LEAST_ROWS = 16, 8


@pytree
class Shifted(Matrix):
    """stored + origin."""

    stored: Any
    origin: Array

    shape = property(lambda self: self.stored.shape)  # type: ignore[assignment]
    dtype = property(lambda self: self.stored.dtype)  # type: ignore[assignment]
    entries = property(lambda self: self.stored.entries)  # type: ignore[assignment]
    is_dense = property(lambda self: self.stored.is_dense)  # type: ignore[assignment]

    @property
    def unshifted(self) -> Matrix:
        return self.stored

    def matvec(self, w: Array) -> Array:
        return self.stored.matvec(w) + matmul(self.origin, w)[None]

    def rmatvec(self, a: Array) -> Array:
        return self.stored.rmatvec(a) + jnp.multiply.outer(self.origin, a.sum(axis=0))

    def to_dense(self) -> Array:
        return self.stored.to_dense() + self.origin[None]

    def rows(self, rows: Array) -> "Shifted":
        return Shifted(self.stored.rows(rows), self.origin)

    def row_squares(self) -> Array:
        across = 2 * self.stored.matvec(self.origin) + matmul(self.origin, self.origin)
        return jnp.maximum(self.stored.row_squares() + across, 0)

    def column_squares(self, weights: Array, centre: Array | None) -> Array:
        return self.stored.column_squares(weights, (0 if centre is None else centre) - self.origin)

    def with_entries(self, place: Callable[[Array], Array]) -> "Shifted":
        return Shifted(self.stored.with_entries(place), self.origin)


def find_origin(X: Any, weights: np.ndarray | None, dtype: np.dtype) -> np.ndarray | None:
    """For an array or a CSR matrix, the mean of each column that needs an origin; else None."""
    counted = None if weights is None else np.flatnonzero(weights)
    n = X.shape[0] if counted is None else len(counted)
    if n < _LEAST_ROWS:
        return None
    rows = np.linspace(0, n - 1, min(n, _SAMPLE)).astype(int)
    sample = X[rows if counted is None else counted[rows]]
    columns: Any = slice(None)
    if scipy.sparse.issparse(X):
        columns = np.unique(sample.indices[: sample.indptr[1]])
        sample = sample[:, columns].toarray()
    with np.errstate(all="ignore"):
        changes = sample - sample[:1].astype(float)
        spread, mean = np.abs(changes).max(axis=0), sample[0] + changes.mean(axis=0)
        # An offset this large costs a quarter of the digits.
        is_far = (spread > 0) & (np.abs(mean) * np.finfo(dtype).eps ** 0.25 > spread / 2)
        is_far &= np.abs(mean) < np.finfo(dtype).max
    if not is_far.any():
        return None
    origin = np.zeros(X.shape[1], dtype)
    origin[columns] = np.where(is_far, mean, 0)
    return origin
