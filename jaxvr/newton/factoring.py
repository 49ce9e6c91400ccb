"""Cholesky factors, whole or in part, of matrices that rounding may have left indefinite."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from jax import Array

from jaxvr import staging
from jaxvr.newton import lapack
from jaxvr.staging import light, xp

_COMPACT_FROM = 300  # A smaller matrix is as quick to factor whole as in part.
_SHARES = (0.25, 0.6)  # A part may hold these shares of the coordinates.


class Factor(NamedTuple):
    """upperᵀ·upper = scale·matrix·scale + ridge·I, where the scale gives a unit diagonal."""

    upper: Array
    scale: Array
    ridge: Array


def factor(matrices: Array, ridge: Any) -> Factor:
    """The ridge is raised, for each matrix, until there is a factor."""

    def attempt(ridge: Array) -> tuple[Factor, Array]:
        scaled, scale = _scaled(matrices, ridge)
        upper, failed = lapack.cholesky(scaled)
        return Factor(upper, scale, ridge), failed & (ridge < 1e12)

    def retry(carry: tuple[Factor, Array]) -> tuple[Factor, Array]:
        return attempt(xp.where(carry[1], 10 * carry[0].ridge, carry[0].ridge))

    first = attempt(xp.full(len(matrices), ridge, matrices.dtype))
    return staging.while_loop(lambda carry: carry[1].any(), retry, first)[0]


def inverse_root(matrices: Array, ridge: Any) -> tuple[Array, Array, Array]:
    """R with RRᵀ about the inverse; the ridge; and whether that outweighs any true curvature."""
    upper, scale, ridge = factor(matrices, ridge)
    root, damped = _unscaled(lapack.inverse(upper), scale, ridge)
    return root, ridge, damped


def solve_free(matrices: Array, free: Array, right: Array) -> Array:
    """M⁻¹·right in each matrix's free coordinates, for a `right` that is 0 in the others."""

    def solve(size: int) -> Array:
        blocks, chosen = free_blocks(matrices, free, size)
        upper, scale, _ = factor(blocks, np.finfo(right.dtype).eps)
        rows = xp.arange(len(chosen))[:, None]
        solution = scale * lapack.solve(upper, scale * right[rows, chosen])
        return staging.write(xp.zeros_like(right), (rows, chosen), solution)

    return by_free_count(free, solve, right)


def by_free_count(free: Array, function: Callable[[int], Any], like: Any) -> Any:
    """`function(size)` for a small size of block that holds the free coordinates of every row."""
    dim = free.shape[1]
    if dim < _COMPACT_FROM:
        return function(dim)
    sizes = [*(round(share * dim) for share in _SHARES), dim]
    return staging.by_size(free.sum(axis=1).max(), sizes, function, like)


def free_blocks(matrices: Array, free: Array, size: int) -> tuple[Array, Array]:
    """Blocks with all the free coordinates and the identity elsewhere, and their coordinates."""
    last = ~free & (size < free.shape[1])  # A whole matrix needs no reordering.
    chosen = xp.argsort(last, axis=1, stable=True)[:, :size].astype(xp.int32)
    return _blocks(matrices, chosen, xp.take_along_axis(free, chosen, axis=1)), chosen


def diagonals(matrices: Array) -> Array:
    return xp.diagonal(matrices, axis1=1, axis2=2)


def plus_diagonal(matrices: Array, added: Array) -> Array:
    return matrices + xp.eye(matrices.shape[1], dtype=matrices.dtype)[None] * added[:, None]


@light
def _blocks(matrices: Array, chosen: Array, free: Array) -> Array:
    blocks = matrices.reshape(len(chosen), -1, int((matrices.size // len(chosen)) ** 0.5))
    if chosen.shape[1] < blocks.shape[1]:
        blocks = blocks[xp.arange(len(chosen))[:, None, None], chosen[:, :, None], chosen[:, None]]
    return plus_diagonal(xp.where(free[:, :, None] & free[:, None], blocks, 0), ~free)


@light
def _scaled(matrices: Array, ridge: Array) -> tuple[Array, Array]:
    scale = 1 / xp.sqrt(diagonals(matrices))
    return plus_diagonal(scale[:, :, None] * matrices * scale[:, None], ridge[:, None]), scale


@light
def _unscaled(root: Array, scale: Array, ridge: Array) -> tuple[Array, Array]:
    return scale[:, :, None] * root, ~(ridge * (root**2).sum(axis=2).max(axis=1) < 0.01)
