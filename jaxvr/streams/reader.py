"""One problem's reading of a stream: in order, a block ahead, and checked every time."""

import collections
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

_REMEMBERED = 2**27  # Rows that were gathered are kept for next time, up to so many bytes.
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
        self._kept: collections.deque = collections.deque()
        self._latest: list[Piece] = []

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

    def take(self, rows: np.ndarray, dtype: Any) -> np.ndarray:
        """Any rows, densely. Those that are not at hand cost a reading of their blocks."""
        checks.require_memory(
            f"{len(rows):,} rows of {self.name}",
            len(rows) * np.prod(self.shape[1:]) * dtype.itemsize,
        )
        taken = hardware.aligned_array((len(rows), *self.shape[1:]), dtype, np.zeros)
        own = (rows >= self.first) & (rows < self.first + self.stream.shape[0])
        missing = own.copy()

        def fill(places: np.ndarray, values: Any) -> None:
            taken[places] = values.toarray() if scipy.sparse.issparse(values) else values
            missing[places] = False

        def from_piece(piece: Piece) -> None:
            places = np.flatnonzero(
                missing & (rows >= piece.start) & (rows < piece.start + piece.length)
            )
            fill(places, piece.values[rows[places] - piece.start])

        for numbers, values in (part for part in self._kept if part[1].dtype == dtype):
            at = np.minimum(np.searchsorted(numbers, rows), len(numbers) - 1)
            fill(places := np.flatnonzero(missing & (numbers[at] == rows)), values[at[places]])
        for piece in (piece for piece in self._latest if piece.values.dtype == dtype):
            from_piece(piece)
        if missing.any():
            blocks = np.searchsorted(self.stream.starts, rows[missing] - self.first, "right") - 1
            self.for_each(from_piece, dtype, np.unique(blocks).tolist())
        self._keep(rows, own, taken)
        return self.total(taken)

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

    def _keep(self, rows: np.ndarray, own: np.ndarray, taken: np.ndarray) -> None:
        """Remember a scattered sample, since the next Hessian is likely to use it again."""
        numbers, places = np.unique(rows[own], return_index=True)
        if not len(numbers) or numbers[-1] - numbers[0] < 2 * len(numbers) - 2:
            return
        known = (np.isin(numbers, part[0]) for part in self._kept if part[1].dtype == taken.dtype)
        if (new := ~sum(known, np.zeros(len(numbers), bool))).any():
            self._kept.append((numbers[new], taken[np.flatnonzero(own)[places[new]]]))
        while sum(values.nbytes for _, values in self._kept) > _REMEMBERED:
            self._kept.popleft()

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
        if self.origin is not None:
            ones = scipy.sparse.csr_array(np.ones((rows.shape[0], 1)))
            rows = rows - (
                ones @ scipy.sparse.csr_array(self.origin[None]) if sparse else self.origin
            )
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
        known = self._fingerprints.setdefault((piece.start, values.dtype), prints)
        if (changed := ~np.isclose(prints, known, 1e-14, 0, equal_nan=True)).any():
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
