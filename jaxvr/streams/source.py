"""Where a stream's blocks come from."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import scipy.sparse

from jaxvr import checks, frames

_PIECE = 2**21  # So many entries stay in a processor's cache from one product to the next.


def stream(source: Any, block_rows: int | None = None) -> "Stream":
    """Data that is too large to hold. It stands wherever X, or a leaf of a finite sum's data, does.

    Args:
      source: anything with a `shape` and row slices, such as a memmap or an h5py or zarr array. Or
        a sequence of dense or sparse blocks of rows, or of functions that load them; those are
        each called once now, to count the rows.
      block_rows: the rows to slice at a time; by default about two million entries' worth, in
        whole chunks if the source has `chunks`.

    Examples:
      >>> X = jaxvr.stream([[[1.0], [2.0]], lambda: [[3.0]]])
      >>> print(X, f"{jaxvr.solve(jaxvr.least_squares(X, [2, 4, 6])).params.coef[0]:.2f}")
      Stream(3 × 1, float64, 2 blocks) 2.00
    """
    block_rows = checks.as_count("block_rows", block_rows)
    if isinstance(source, Stream):
        return source
    shape: Any = getattr(source, "shape", ())
    if len(shape) and hasattr(source, "__getitem__"):
        source = source.tocsr() if scipy.sparse.issparse(source) else source
        chunk = (getattr(source, "chunks", None) or [1])[0]
        chunk = chunk if isinstance(chunk, int) else 1
        step = block_rows or -(-piece_rows(_width(source)) // chunk) * chunk
        parts = [slice(start, min(start + step, shape[0])) for start in range(0, shape[0], step)]
        loaders = [functools.partial(operator.getitem, source, part) for part in parts]
        return Stream(loaders, [part.stop - part.start for part in parts])
    if isinstance(source, str | bytes) or not isinstance(source, Sequence):
        raise TypeError(
            "source must have a shape and row slices, or be a list of blocks or of functions that "
            f"load them, since it is read many times; got {type(source).__name__}"
        )
    return Stream([part if callable(part) else (lambda part=part: part) for part in source], None)  # type: ignore[misc]


def piece_rows(width: int) -> int:
    """The rows of this width that are multiplied at a time: a power of two."""
    return 2 ** max(0, (_PIECE // max(1, width)).bit_length() - 1)


class Stream:
    """What `stream` returns. It has a `shape` and a `dtype`, and counts its `bytes_read`."""

    def __init__(self, loaders: Sequence[Callable[[], Any]], lengths: list[int] | None) -> None:
        if not loaders:
            raise ValueError("source has no rows")
        self.loaders, self.bytes_read, self.starts = loaders, 0, [0]
        self.columns: frames.Columns = None
        first = self._load(0)
        self.row_shape, self.dtype = first.shape[1:], first.dtype
        self.is_sparse = scipy.sparse.issparse(first)
        self.width = _width(first)
        for k in range(len(loaders)):
            length = lengths[k] if lengths else (self.block(k) if k else first).shape[0]
            self.starts.append(self.starts[-1] + length)
        self.shape = (self.starts[-1], *self.row_shape)

    def __repr__(self) -> str:
        shape = " × ".join(f"{size:,}" for size in self.shape)
        return f"Stream({shape}, {self.dtype}, {len(self.loaders):,} blocks)"

    def __array__(self, *_: Any, **__: Any) -> np.ndarray:
        raise TypeError("a stream can stand only for X, or for a leaf of a finite sum's data")

    def block(self, k: int) -> Any:
        """Block k, as an array or a CSR matrix."""
        block = self._load(k)
        if block.shape[1:] != self.row_shape:
            raise ValueError(
                f"The stream has rows of shape {self.row_shape}, but {self.where(k)} they have "
                f"shape {block.shape[1:]}"
            )
        if k + 1 < len(self.starts) and block.shape[0] != self.starts[k + 1] - self.starts[k]:
            raise ValueError(
                f"The stream has changed {self.where(k)}: it now has {block.shape[0]} rows there, "
                f"not {self.starts[k + 1] - self.starts[k]}"
            )
        if block.dtype.itemsize > self.dtype.itemsize or block.dtype.kind == "f" != self.dtype.kind:
            raise ValueError(
                f"The stream is {self.dtype}, but {self.where(k)} it is {block.dtype}, which that "
                "cannot hold. Give all the blocks one dtype."
            )
        return block

    def where(self, k: int, row: Any = None) -> str:
        if row is None:
            return f"in block {k} (from row {self.starts[k]})"
        return f"in block {k}, row {row} (row {self.starts[k] + row} of all)"

    def _load(self, k: int) -> Any:
        try:
            block = self.loaders[k]()
        except Exception as error:
            raise OSError(f"Reading the stream failed {self.where(k)}: {error!r}") from error
        if frames.is_frame(block):
            self.columns = self.columns or frames.labels(block)
            if frames.positions(f"block {k}", frames.labels(block), self.columns) is not None:
                block = block[list(self.columns or ())]
            block = frames.as_matrix(f"block {k}", block)
        if scipy.sparse.issparse(block):
            block = scipy.sparse.csr_array(block)
            self.bytes_read += block.data.nbytes + block.indices.nbytes
            return block
        if not (block := np.asarray(checks.as_array(f"block {k}", block))).ndim:
            raise ValueError(f"block {k} must be an array of rows, not the number {block}")
        self.bytes_read += block.nbytes
        return block


def _width(rows: Any) -> int:
    """The number of entries that a row stores, on average."""
    if hasattr(rows, "nnz"):
        return -(-rows.nnz // max(1, rows.shape[0]))
    return math.prod(rows.shape[1:])
