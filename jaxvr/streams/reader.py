"""One problem's reading of a stream: in order, a block ahead, and checked every time."""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax.experimental import multihost_utils

from jaxvr import checks, hardware, products, staging
from jaxvr.streams.source import Stream, piece_rows

_PAGE = 4096


class Piece(NamedTuple):
    """Consecutive rows of one block. Zeros pad them to a power of two, so that few shapes occur."""

    start: int
    length: int
    values: Any

    @property
    def rows(self) -> np.ndarray:
        """Each row's number among all. The padding repeats the last."""
        return self.start + np.minimum(
            np.arange(self.values.shape[0], dtype=np.int32), self.length - 1
        )

    def of(self, array: Any) -> np.ndarray:
        """These rows of an array that has one for each of all the rows, padded with zeros."""
        return hardware.pad(np.asarray(array)[self.start :][: self.length], self.values.shape[:1])


class Reader:
    """With several processes each has its own rows, which follow those of the one before."""

    def __init__(self, name: str, stream: Stream) -> None:
        self.name, self.stream = name, stream
        shapes = self._of_each(np.array(stream.shape))
        if (shapes[:, 1:] != stream.shape[1:]).any():
            raise ValueError(
                f"{name} must have the same columns in every process: {shapes.tolist()}"
            )
        self.lengths = shapes[:, 0].tolist()
        self.first = sum(self.lengths[: jax.process_index()])
        self.shape = (sum(self.lengths), *stream.shape[1:])
        self.width = int(self._of_each(np.array(stream.width)).max())
        self.origin: Any = None  # This is subtracted from each row.
        self.counts: Any = None  # If it is given, only these rows need be finite.
        self._fingerprints: dict[tuple, np.ndarray] = {}
        self._sample: tuple[Any, Any] = None, None  # The next Hessian is likely to use these rows.
        self._latest: list[Piece] = []
        self._lone: list[Piece] = []  # A finite sum reads one row in place of all that weigh 0.

    def for_each(
        self, visit: Callable[[Piece], None], dtype: Any, blocks: Sequence[int] | None = None
    ) -> None:
        """Visit the pieces of this process's blocks, while a thread reads the next block."""
        blocks = range(len(self.stream.loaders)) if blocks is None else blocks
        with ThreadPoolExecutor(1) as pool, jax.disable_jit(False):
            ahead = pool.submit(self._pieces, blocks[0], dtype)
            for place, k in enumerate(blocks):
                pieces = ahead.result()
                if place + 1 < len(blocks):
                    ahead = pool.submit(self._pieces, blocks[place + 1], dtype)
                self._latest = [self._checked(k, piece) for piece in pieces]
                for piece in self._latest:
                    visit(piece)

    def take(self, rows: np.ndarray, dtype: Any) -> jax.Array:
        """Any rows, densely. Those that are not at hand cost a reading of their blocks."""
        known, sample = self._sample
        if np.array_equal(known, rows) and sample.dtype == dtype:
            return sample
        shape = (len(rows), *self.shape[1:])
        checks.require_memory(
            f"{len(rows):,} rows of {self.name}", math.prod(shape) * dtype.itemsize
        )
        taken = hardware.aligned_array(shape, dtype, np.zeros)
        missing = (rows >= self.first) & (rows < self.first + self.stream.shape[0])

        def from_piece(piece: Piece) -> None:
            places = np.flatnonzero(
                missing & (rows >= piece.start) & (rows < piece.start + piece.length)
            )
            values, missing[places] = piece.values[rows[places] - piece.start], False
            taken[places] = values.toarray() if scipy.sparse.issparse(values) else values

        for piece in (*self._latest, *self._lone):
            if piece.values.dtype == dtype:
                from_piece(piece)
        blocks = (
            np.searchsorted(self.stream.starts, wanted := rows[missing] - self.first, "right") - 1
        )
        if is_scattered := len(np.unique(blocks)) > 2:
            self._sample, sample = (None, None), None
        if len(wanted):
            place = missing.argmax()
            self.for_each(from_piece, dtype, np.unique(blocks).tolist())
            if wanted.min() == wanted.max():
                self._lone = [Piece(int(rows[place]), 1, taken[[place]])]
        gathered = jax.device_put(self.total(taken))
        if self.total(np.array(is_scattered)):
            self._sample = rows, gathered
        return gathered

    def joined(self, own: Any) -> np.ndarray:
        """Every process's rows of an array, from this one's."""
        if len(self.lengths) == 1:
            return own
        parts = self._of_each(hardware.pad(own, (max(self.lengths),)))
        return np.concatenate([part[:n] for part, n in zip(parts, self.lengths, strict=True)])

    def total(self, own: Any) -> Any:
        """The sum of an array over the processes."""
        return own if len(self.lengths) == 1 else self._of_each(own).sum(axis=0)

    def _of_each(self, own: Any) -> np.ndarray:
        if jax.process_count() == 1:
            return np.asarray(own)[None]
        with jax.disable_jit(False):
            return multihost_utils.process_allgather(np.asarray(own))

    def _pieces(self, k: int, dtype: Any) -> list[Piece]:
        block, step = self.stream.block(k), piece_rows(self.stream.width)
        first = self.first + self.stream.starts[k]
        parts = ((start, block[start : start + step]) for start in range(0, block.shape[0], step))
        return [
            Piece(first + start, part.shape[0], self._prepared(part, dtype))
            for start, part in parts
        ]

    def _prepared(self, rows: Any, dtype: Any) -> Any:
        shape = (1 << max(6, (rows.shape[0] - 1).bit_length()), *rows.shape[1:])
        shape = (min(shape[0], piece_rows(self.stream.width)), *shape[1:])
        if sparse := scipy.sparse.issparse(rows):
            rows.sum_duplicates()
        if self.origin is not None and sparse:
            ones = scipy.sparse.csr_array(np.ones((rows.shape[0], 1)))
            rows = rows - ones @ scipy.sparse.csr_array(self.origin[None])
        elif self.origin is not None:
            rows = rows - self.origin
        with np.errstate(over="ignore"):
            rows = rows.astype(dtype, copy=False)
        if sparse:
            rows.resize(shape)
            return rows
        if rows.shape != shape or not rows.flags.c_contiguous:
            return hardware.pad(rows, shape)
        rows.reshape(-1).view(np.uint8)[::_PAGE].sum()  # A memmap is read only when it is touched.
        return rows

    def _checked(self, k: int, piece: Piece) -> Piece:
        """The piece, once it is known to be finite and the same as it was."""
        values, before = piece.values, piece.start - self.first - self.stream.starts[k]
        if not np.isfinite(prints := _fingerprints(values)).all():
            values = values.copy()
            entries = values.data if scipy.sparse.issparse(values) else values
            spoilt = ~np.isfinite(_fingerprints(values * 0)[: piece.length])
            spoilt &= True if self.counts is None else self.counts[piece.start :][: piece.length]
            if spoilt.any():
                where = self.stream.where(k, before + spoilt.argmax())
                raise ValueError(
                    f"{self.name} has NaN or infinity {where}. Fill it in, or leave the row out "
                    "with a weight of 0."
                )
            entries[~np.isfinite(entries)] = 0
            prints = _fingerprints(values)
        words = prints.view(np.uint32).reshape(len(prints), -1)
        prints = words[:, 0] + words[:, -1] // 2
        if (
            changed := prints != self._fingerprints.setdefault((piece.start, values.dtype), prints)
        ).any():
            where = self.stream.where(k, before + changed.argmax())
            raise ValueError(f"{self.name} has changed since it was first read, {where}")
        return piece._replace(values=values)


def _fingerprints(values: Any) -> np.ndarray:
    """A number for each row that nearly any change to the row would change."""
    if scipy.sparse.issparse(values):
        return values @ (np.cos(np.arange(values.shape[1])) + 2)
    return np.asarray(_probed(values))


@staging.program
def _probed(values: jax.Array) -> jax.Array:
    rows = values.reshape(len(values), -1).astype(jnp.promote_types(values.dtype, "f4"))
    return products.matvec(rows, jnp.cos(jnp.arange(rows.shape[1], dtype=rows.dtype)) + 2)
