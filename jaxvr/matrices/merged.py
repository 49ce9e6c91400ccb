"""A sparse matrix without its empty columns, in which those that only one row has are merged.

In text with word pairs or hashed features, most columns are of these kinds. With one l2 for all
coefficients the solution lies in the span of the rows, so the smaller matrix has the same fit.
"""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax import Array

from jaxvr.matrices.base import Matrix
from jaxvr.sampling import take
from jaxvr.staging import OnDevice, stage
from jaxvr.tree import pytree, static

_LEAST_COLUMNS = 1000
_LONG_COLUMNS = 16  # With so many entries in the mean column, vectors are little of the work.
_MOST_KEPT = 0.7  # Merging pays if at most this share of the columns is left.


@pytree
class Basis(OnDevice):
    """A matrix Q with orthonormal columns. Row j has one entry, `shares[j]`, at `places[j]`."""

    places: Array
    shares: Array
    rank: int = static()

    @stage
    def project(self, w: Array) -> Array:
        """Qᵀw."""
        zeros = jnp.zeros((self.rank, *w.shape[1:]), w.dtype)
        return zeros.at[self.places].add(self._scaled(w), mode="promise_in_bounds")

    @stage
    def expand(self, u: Array) -> Array:
        """Qu."""
        return self._scaled(take(u, self.places))

    def _scaled(self, w: Array) -> Array:
        return self.shares.reshape(-1, *[1] * (w.ndim - 1)) * w


@pytree
class Merged(Matrix):
    """stored·Qᵀ."""

    stored: Any
    basis: Basis

    is_dense, origin = False, None
    dtype = property(lambda self: self.stored.dtype)  # type: ignore[assignment]
    entries = property(lambda self: self.stored.entries)  # type: ignore[assignment]

    @property
    def shape(self) -> tuple[int, int]:
        return self.stored.shape[0], len(self.basis.places)

    def matvec(self, w: Array) -> Array:
        return self.stored.matvec(self.basis.project(w))

    def rmatvec(self, a: Array) -> Array:
        return self.basis.expand(self.stored.rmatvec(a))

    def to_dense(self) -> Array:
        return self.basis.expand(self.stored.to_dense().T).T

    def rows(self, rows: Array) -> "Merged":
        return Merged(self.stored.rows(rows), self.basis)

    def row_squares(self) -> Array:
        return self.stored.row_squares()

    def column_squares(self, weights: Array, centre: Array | None) -> Array:
        """The centre must be a combination of the rows, as their mean is."""
        centre = None if centre is None else self.basis.project(centre)
        return self.basis.shares * self.basis.expand(self.stored.column_squares(weights, centre))

    def with_entries(self, place: Callable[[Array], Array]) -> "Merged":
        return Merged(self.stored.with_entries(place), self.basis)


def merge(X: scipy.sparse.csr_array) -> tuple[scipy.sparse.csr_array, Basis | None]:
    """The smaller matrix and Q; or X itself, if too few columns would go."""
    (n, d), columns, data = X.shape, X.indices[: X.nnz], X.data[: X.nnz]
    if d < _LEAST_COLUMNS or not 0 < X.nnz < _LONG_COLUMNS * d:
        return X, None
    counts = np.bincount(columns, minlength=d)
    lone, is_shared = np.flatnonzero((counts == 1)[columns]), counts > 1
    rows = np.repeat(np.arange(n, dtype=np.int32), np.diff(X.indptr))[lone]
    is_first = np.diff(rows, prepend=-1) > 0
    groups, kept = np.cumsum(is_first) - 1, int(is_shared.sum())
    if (size := kept + int(is_first.sum())) > _MOST_KEPT * d:
        return X, None

    places, shares = (
        np.maximum(np.cumsum(is_shared, dtype=np.int32) - 1, 0),
        is_shared.astype(X.dtype),
    )
    with np.errstate(all="ignore"):  # A row that is not finite stays so, and is found later.
        norms = np.sqrt(np.bincount(groups, data[lone].astype(float) ** 2))[groups]
        places[columns[lone]] = kept + groups
        shares[columns[lone]] = np.nan_to_num(data[lone] / norms, posinf=0, neginf=0)
        data = data.copy()
        data[lone] = np.where(is_first, norms, 0)
    merged = scipy.sparse.csr_array((data, places[columns], X.indptr.astype(np.int32)), (n, size))
    merged.eliminate_zeros()
    return merged, Basis(places, shares, size)  # type: ignore[arg-type]
