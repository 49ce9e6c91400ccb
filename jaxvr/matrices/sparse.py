"""A sparse data matrix, in a layout that suits XLA.

XLA gathers quickly and scatters slowly, and needs fixed shapes. So each row is cut into chunks of
a few entries: a product gathers within the chunks and scatters one number for each. Only a row's
last chunk is padded, however uneven the rows. A second copy, by columns, serves Xᵀa.
"""

import functools
import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax import Array, lax
from jax.experimental.sparse import BCOO, BCSR

from jaxvr import checks, hardware, tree
from jaxvr.hardware import pad
from jaxvr.matrices.base import Matrix, Rows
from jaxvr.matrices.merged import Merged, merge
from jaxvr.matrices.shifted import Shifted, find_origin
from jaxvr.sampling import take
from jaxvr.staging import is_traced, zeros_on_host
from jaxvr.tree import pytree, static

_CHUNK_COST = 3  # A chunk's scatter costs as much as so many entries.
_LEAST_PANEL = 2**18  # Fewer entries are not worth a thread.


@pytree
class Chunks:
    """Chunk c holds entries of line `owners[c]`; row i has the chunks from `starts[i]` on.

    A column's chunks need not be together, so there only the length of `starts` matters.
    """

    indices: Array
    values: Array
    owners: Array
    starts: Array

    def total(self, term: Callable[[Array, Array], Array]) -> Array:
        """For each line, the sum of `term(value, index)`, which must be 0 for a value of 0."""
        sums = _chunk_sums(term, self.values, self.indices)
        return _scatter(
            jnp.zeros((len(self.starts) - 1, *sums.shape[1:]), sums.dtype), self.owners, sums
        )

    def times(self, vector: Array) -> Array:
        return self.total(lambda values, indices: _outer(values, take(vector, indices)))


@pytree
class Sparse(Matrix):
    by_row: Chunks
    by_column: Chunks
    shape: tuple[int, int] = static()

    is_dense, origin = False, None

    @property
    def dtype(self) -> np.dtype:
        return self.by_row.values.dtype

    @property
    def entries(self) -> int:
        return 4 * self.by_row.values.size

    def with_entries(self, place: Callable[[Array], Array]) -> "Sparse":
        by_row, by_column = (
            Chunks(place(c.indices), place(c.values), place(c.owners), c.starts)
            for c in (self.by_row, self.by_column)
        )
        return Sparse(by_row, by_column, self.shape)

    def matvec(self, w: Array) -> Array:
        return self.by_row.times(w)

    def rmatvec(self, a: Array) -> Array:
        return self.by_column.times(a)

    def rows(self, rows: Array) -> "SparseRows":
        return SparseRows(self.by_row, rows, (len(rows), self.shape[1]))

    def to_dense(self) -> Array:
        chunks = self.by_row
        zeros = jnp.zeros(self.shape, self.dtype)
        return _scatter(zeros, (chunks.owners[:, None], chunks.indices), chunks.values)

    def row_squares(self) -> Array:
        return self.by_row.total(lambda values, _: values**2)

    def column_squares(self, weights: Array, centre: Array | None) -> Array:
        if centre is None:
            return self.by_column.total(lambda x, rows: take(weights, rows) * x * x)
        own = take(centre, self.by_column.owners)

        def terms(x: Array, rows: Array) -> Array:
            stored = jnp.where(x != 0, take(weights, rows), 0)
            return jnp.stack([stored * (x - own) ** 2, stored], axis=1)

        # Each zero adds its weight times centre². Only rounding leaves a full column any of that.
        (squares, stored), total = self.by_column.total(terms).T, weights.sum()
        zeros = jnp.where(total - stored > 8 * jnp.finfo(self.dtype).eps * total, total - stored, 0)
        return squares + zeros * centre**2


@pytree
class SparseRows(Rows):
    """Some rows of a sparse matrix. Their chunks are visited a tile of fixed size at a time."""

    chunks: Chunks
    rows: Array
    shape: tuple[int, int] = static()

    @property
    def dtype(self) -> np.dtype:
        return self.chunks.values.dtype

    def matvec(self, w: Array) -> Array:
        def visit(z: Array, slots: Array, indices: Array, values: Array) -> Array:
            return _scatter(
                z, slots, _chunk_sums(lambda x, j: _outer(x, take(w, j)), values, indices)
            )

        return self._fold(visit, (self.shape[0], *w.shape[1:]))

    def rmatvec(self, a: Array) -> Array:
        def visit(grad: Array, slots: Array, indices: Array, values: Array) -> Array:
            return _scatter(grad, indices, _outer(values, take(a, slots)[:, None]))

        return self._fold(visit, (self.shape[1], *a.shape[1:]))

    def to_dense(self) -> Array:
        def visit(dense: Array, slots: Array, indices: Array, values: Array) -> Array:
            return _scatter(dense, (slots[:, None], indices), values)

        return self._fold(visit, self.shape)

    def _fold(self, visit: Callable[..., Array], shape: tuple[int, ...]) -> Array:
        chunks, size = self.chunks, len(self.rows)
        stops = take(chunks.starts, self.rows + 1)
        ends = jnp.cumsum(stops - take(chunks.starts, self.rows))
        # Large enough that one tile nearly always holds the batch.
        tile = math.ceil(len(chunks.owners) / (len(chunks.starts) - 1) * (size + 2 * size**0.5))

        def visit_tile(carry: tuple[Array, Array]) -> tuple[Array, Array]:
            first, total = carry
            places = first + jnp.arange(tile, dtype=jnp.int32)
            marks = _scatter(
                jnp.zeros(tile + 1, jnp.int32), jnp.clip(ends[:-1] - first, 0, tile), 1
            )
            slots = jnp.cumsum(marks[:-1]) if size > 1 else jnp.zeros_like(places)
            found = jnp.minimum(places + take(stops - ends, slots), len(chunks.owners) - 1)
            values = jnp.where((places < ends[-1])[:, None], take(chunks.values, found), 0)
            return first + tile, visit(total, slots, take(chunks.indices, found), values)

        start = (jnp.int32(0), jnp.zeros(shape, self.dtype))
        return lax.while_loop(lambda carry: carry[0] < ends[-1], visit_tile, start)[1]


def is_sparse(X: Any) -> bool:
    return scipy.sparse.issparse(X) or isinstance(X, BCOO | BCSR)


def as_sparse(X: Any, weights: Any, may_merge: bool) -> tuple[Matrix, checks.Array]:
    """A copy of X, zero where it was not finite, and whether each row was finite."""
    dtype = checks.float_dtype(X.dtype)
    if not scipy.sparse.issparse(X):
        X = X.to_bcoo() if isinstance(X, BCSR) else X
        X = X.update_layout(n_batch=0, n_dense=0)
        if is_traced(X):
            return _from_traced(X.sum_duplicates(nse=X.nse).astype(dtype))
        data, indices = jax.device_get((X.data, X.indices))
        stored = (indices < np.array(X.shape)).all(axis=1)  # BCOO pads with indices out of range
        X = scipy.sparse.coo_array((data[stored].astype(dtype), tuple(indices[stored].T)), X.shape)

    if max(X.nnz, *X.shape) >= 2**31:
        raise ValueError(f"X has shape {X.shape} and {X.nnz:,} entries; each must be below 2³¹")
    checks.require_memory(
        "X, by rows and by columns,", 3 * X.nnz * (dtype.itemsize + 4) + 16 * sum(X.shape)
    )
    X = scipy.sparse.csr_array(X if X.dtype.itemsize > 4 else X.astype(dtype, copy=False))
    origin = None if is_traced(weights) else find_origin(X, weights, dtype)
    if origin is not None:  # Such a column has hardly any zeros, so this stores little more.
        ones, row = map(scipy.sparse.csr_array, (np.ones((X.shape[0], 1)), origin[None]))
        X = X - ones @ row
    with np.errstate(over="ignore"):
        X = X.astype(dtype, copy=False)
    X, basis = merge(X) if may_merge and origin is None else (X, None)
    with ThreadPoolExecutor(hardware.cores()) as pool:
        starts = _panels(X)
        rows, columns, finite = zip(
            *pool.map(functools.partial(_both_ways, X), starts, starts[1:]), strict=True
        )
        by_row, by_column = (
            _cut(rows, starts, [0] * len(rows), pool),
            _cut(columns, [0] * len(rows), starts, pool),
        )
    by_column = tree.replace(by_column, starts=by_column.starts[: X.shape[1] + 1])
    matrix: Matrix = Sparse(by_row, by_column, X.shape)
    matrix = matrix if basis is None else Merged(matrix, basis)
    matrix = matrix if origin is None else Shifted(matrix, cast(Array, origin))
    return jax.device_put(matrix), np.concatenate(finite)


def from_rows(X: scipy.sparse.csr_array) -> Sparse:
    """A matrix that is quick to build and slower to use: both layouts are in the rows' order."""
    size = (1 << max(6, (X.nnz - 1).bit_length()),)
    rows = np.repeat(np.arange(X.shape[0], dtype=np.int32), np.diff(X.indptr))
    rows, columns, data = (
        pad(a[: X.nnz], size) for a in (rows, X.indices.astype(np.int32), X.data)
    )
    by_row = Chunks(columns[:, None], data[:, None], rows, cast(Array, X.indptr.astype(np.int32)))
    unused: Any = zeros_on_host((X.shape[1] + 1,), np.int32)  # No one gathers columns.
    by_column = Chunks(rows[:, None], data[:, None], columns, unused)
    return Sparse(by_row, by_column, X.shape)


def _panels(X: scipy.sparse.csr_array) -> list[int]:
    """The bounds of panels of rows, one for each core if their columns stay long enough."""
    count = min(hardware.cores(), max(1, X.nnz // max(_LEAST_PANEL, 16 * X.shape[1])))
    inner = np.searchsorted(X.indptr, np.linspace(0, X.nnz, count + 1)[1:-1].astype(X.indptr.dtype))
    return sorted({0, *inner.tolist(), X.shape[0]})


def _both_ways(X: scipy.sparse.csr_array, start: int, stop: int) -> tuple:
    """A panel by rows and by columns, without repeats or NaN, and which of its rows were finite."""
    entries, rows = (
        slice(X.indptr[start], X.indptr[stop]),
        scipy.sparse.csr_array((stop - start, X.shape[1])),
    )
    # The constructor would copy these views.
    rows.data, rows.indices, rows.indptr = (
        X.data[entries],
        X.indices[entries],
        X.indptr[start : stop + 1] - entries.start,
    )
    columns, finite = rows.tocsc(), np.ones(stop - start, bool)  # The conversion sorts its copy.
    columns.sum_duplicates()
    if not np.isfinite(columns.data).all():
        spoilt = ~np.isfinite(columns.data)
        finite[columns.indices[spoilt]], columns.data[spoilt] = False, 0
    return rows if columns.nnz == rows.nnz and finite.all() else columns.tocsr(), columns, finite


def _cut(
    panels: Sequence, first_lines: Sequence[int], first_indices: Sequence[int], pool: Any
) -> Chunks:
    """The rows of CSR panels, or the columns of CSC ones, as chunks."""
    lengths = np.concatenate([np.diff(panel.indptr) for panel in panels])
    some = lengths[:: len(lengths) // 2**14 | 1]
    width = min((2, 4, 8), key=lambda w: (w + _CHUNK_COST) * int((-(-some // w)).sum()))
    starts = np.zeros(len(lengths) + 1, np.int32)
    np.cumsum(-(-lengths // width), out=starts[1:])
    # A few sizes for each power of two, so that similar matrices share a compilation.
    grain = 2 ** max(3, int(starts[-1]).bit_length() - 5)
    size = (int(starts[-1]) // grain + 1) * grain
    # XLA adopts these without a copy.
    owners = zeros_on_host((size,), np.int32)
    indices, values = (zeros_on_host((size, width), dtype) for dtype in (np.int32, panels[0].dtype))

    def fill(panel: Any, line: int, first_line: int, first_index: int) -> None:
        own, own_lengths = starts[line : line + len(panel.indptr)], np.diff(panel.indptr)
        chunks, counts = slice(own[0], own[-1]), np.diff(own)
        owners[chunks] = np.repeat(
            np.arange(first_line, first_line + len(counts), dtype=np.int32), counts
        )
        used = np.ones((own[-1] - own[0], width), bool)
        used[own[1:][counts > 0] - 1 - own[0]] = (
            np.arange(width) <= (own_lengths[counts > 0, None] - 1) % width
        )
        indices[chunks][used], values[chunks][used] = (
            panel.indices[: panel.nnz],
            panel.data[: panel.nnz],
        )
        if first_index:
            indices[chunks] += first_index

    lines = np.cumsum([0, *(len(panel.indptr) - 1 for panel in panels)])
    list(pool.map(fill, panels, lines, first_lines, first_indices))
    return Chunks(indices, values, owners, starts)  # type: ignore[arg-type]


def _from_traced(X: BCOO) -> tuple[Sparse, Array]:
    """Chunks of one entry, since the rows' lengths cannot be read."""
    stored = (X.indices < np.array(X.shape)[None]).all(axis=1)
    rows, columns = jnp.where(stored[:, None], X.indices, 0).astype(jnp.int32).T
    spoilt = stored & ~jnp.isfinite(X.data)
    data = jnp.where(stored & ~spoilt, X.data, 0)

    def cut(owners: Array, indices: Array, lines: int) -> Chunks:
        order = jnp.argsort(owners)
        starts = jnp.searchsorted(owners[order], jnp.arange(lines + 1)).astype(jnp.int32)
        return Chunks(indices[order, None], data[order, None], owners[order], starts)

    n, d = X.shape
    finite = jnp.ones(n, bool).at[rows].min(~spoilt)
    return Sparse(cut(rows, columns, n), cut(columns, rows, d), (n, d)), finite


def _chunk_sums(term: Callable[[Array, Array], Array], values: Array, indices: Array) -> Array:
    # Written out, the gathers and the sum make one kernel; as a reduction they make two slow ones.
    first, *rest = (term(values[:, k], indices[:, k]) for k in range(values.shape[1]))
    return sum(rest, first)


def _outer(values: Array, gathered: Array) -> Array:
    """values·gathered, where `gathered` may have a last axis of classes."""
    return values.reshape(values.shape + (1,) * (gathered.ndim - values.ndim)) * gathered


def _scatter(total: Array, where: Any, amounts: Any) -> Array:
    return total.at[where].add(amounts, mode="promise_in_bounds", wrap_negative_indices=False)
