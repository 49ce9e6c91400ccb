"""A matrix that is read a piece at a time. Each piece is an ordinary dense or sparse matrix.

Its products loop on the host, so a program that needs one runs operation by operation instead.
"""

import weakref
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax import Array

from jaxvr import checks, narrowing, staging
from jaxvr.matrices.base import Matrix
from jaxvr.matrices.dense import Dense
from jaxvr.matrices.shifted import Shifted, find_origin
from jaxvr.matrices.sparse import from_rows
from jaxvr.streams.reader import Piece, Reader
from jaxvr.streams.source import Stream
from jaxvr.tree import PyTree


class _Facts(NamedTuple):
    shape: tuple[int, ...]
    entries: int
    is_outline: bool  # If so, nothing is read: products are zeros of the right shape.


class _Handle:
    """A reader in a pytree's structure. Compiled programs neither keep it nor depend on it."""

    def __init__(self, reader: Reader | None, facts: _Facts) -> None:
        self.reader, self.facts = reader and weakref.ref(reader), facts

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Handle) and self.facts == other.facts

    def __hash__(self) -> int:
        return hash(self.facts)


@jax.tree_util.register_pytree_node_class
class Streamed(Matrix):
    """Its one leaf is a scalar, which carries the dtype and shows whether it is being traced."""

    is_dense, origin = False, None

    def __init__(self, reader: Any, facts: _Facts, like: Any) -> None:
        self.reader, self.facts, self.like = reader, facts, like

    @staticmethod
    def of(reader: Reader, dtype: Any) -> "Streamed":
        entries = reader.shape[0] * reader.width * (4 if reader.stream.is_sparse else 1)
        return Streamed(reader, _Facts(reader.shape, entries, False), np.zeros((), dtype))

    def tree_flatten(self) -> tuple[tuple, _Handle]:
        return (self.like,), _Handle(self.reader, self.facts)

    @classmethod
    def tree_unflatten(cls, handle: _Handle, leaves: tuple) -> "Streamed":
        return cls(handle.reader and handle.reader(), handle.facts, *leaves)

    shape = property(lambda self: self.facts.shape)  # type: ignore[assignment]
    entries = property(lambda self: self.facts.entries)  # type: ignore[assignment]
    dtype = property(lambda self: self.like.dtype)  # type: ignore[assignment]

    def matvec(self, w: Array) -> Array:
        return self._join(lambda X, _: _product(X, w, name="matvec"), w.shape[1:], w)

    def rmatvec(self, a: Array) -> Array:
        return self._sum(lambda X, piece: _product(X, piece.of(a), name="rmatvec"), a)

    def row_squares(self) -> Array:
        return self._join(lambda X, _: _product(X, name="row_squares"), ())

    def column_squares(self, weights: Array, centre: Array | None) -> Array:
        def of_piece(X: Matrix, piece: Piece) -> Array:
            return _product(X, piece.of(weights), centre, name="column_squares")

        return self._sum(of_piece, weights)

    def rows(self, rows: Array) -> Dense:
        return Dense(self.take(rows))

    def to_dense(self) -> Array:
        return self.take(jnp.arange(self.shape[0]))

    def take(self, rows: Array) -> Array:
        if not self.can_read(rows):
            return jnp.zeros((len(rows), *self.shape[1:]), self.dtype)
        return self.reader.take(np.asarray(rows), self.dtype)

    def with_entries(self, place: Callable[[Array], Array]) -> Self:
        raise ValueError("a stream is spread over processes, each with its own files, not devices")

    def can_read(self, *operands: Any) -> bool:
        """False for an outline. In a trace, this is what sends the work back to the host."""
        if not self.facts.is_outline and staging.is_traced((self.like, operands)):
            raise staging.NeedsHost(
                "a stream is read on the host, so it cannot be used under jit, vmap or grad"
            )
        return not self.facts.is_outline

    def _join(self, function: Callable, shape: tuple[int, ...], *operands: Any) -> Array:
        """The rows that the function gives for each piece, end to end."""
        if not self.can_read(*operands):
            return jnp.zeros((self.shape[0], *shape), self.dtype)
        joined = staging.zeros_on_host((self.reader.stream.shape[0], *shape), self.dtype)

        def visit(piece: Piece) -> None:
            rows = np.asarray(function(as_matrix(piece), piece))
            joined[piece.start - self.reader.first :][: piece.length] = rows[: piece.length]

        self.reader.for_each(visit, self.dtype)
        return jax.device_put(self.reader.joined(joined))

    def _sum(self, function: Callable, per_row: Array) -> Array:
        """The sum of what the function gives for each piece, which has a row for each column."""
        shape = (self.shape[1], *per_row.shape[1:])
        if not self.can_read(per_row):
            return jnp.zeros(shape, self.dtype)
        total = np.zeros(shape)

        def visit(piece: Piece) -> None:
            total[...] += np.asarray(function(as_matrix(piece), piece))

        self.reader.for_each(visit, self.dtype)
        return jax.device_put(self.reader.total(total).astype(self.dtype))


def as_matrix(piece: Piece) -> Matrix:
    return from_rows(piece.values) if scipy.sparse.issparse(piece.values) else Dense(piece.values)


def as_streamed(reader: Reader, weights: Any) -> Matrix:
    """A linear model's X. Its first block stands for all in choosing an origin."""
    stream: Stream = reader.stream
    dtype, block = checks.float_dtype(stream.dtype), stream.block(0)
    reader.counts = None if weights is None else staging.to_host(weights) != 0
    own = None if weights is None else reader.counts[reader.first :][: block.shape[0]]
    narrowing.require_preserved("X", block, dtype, own, narrowing.FEATURE_SHARE, stream.columns)
    found = find_origin(block, own, dtype)
    origin = reader.total(
        np.zeros(stream.shape[1], dtype) if found is None or reader.first else found
    )
    matrix = Streamed.of(reader, dtype)
    if not origin.any():
        return matrix
    reader.origin = origin
    return Shifted(matrix, jax.device_put(origin))


def streams_in(x: PyTree) -> list[Streamed]:
    return [leaf for leaf in jax.tree.leaves(x, is_streamed) if is_streamed(leaf)]


def outlined(x: PyTree) -> PyTree:
    """The pytree with streams that read nothing, for `jax.eval_shape`."""

    def outline(leaf: Any) -> Any:
        return (
            Streamed(None, leaf.facts._replace(is_outline=True), leaf.like)
            if is_streamed(leaf)
            else leaf
        )

    return jax.tree.map(outline, x, is_leaf=is_streamed) if streams_in(x) else x


def is_streamed(node: Any) -> bool:
    return isinstance(node, Streamed)


def _apply(X: Matrix, *operands: Any, name: str) -> Array:
    return getattr(X, name)(*operands)


_product = staging.program(_apply, static_argnames="name")
