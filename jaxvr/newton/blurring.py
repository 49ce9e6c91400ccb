"""Columns that vary only in their last few bits, as Unix times do in float32.

Beside an intercept, or any columns that add up to a constant, that variation can carry a gain which
no product with the data resolves. The gap then has no bound.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxvr.staging import stage

_SHARE = float(np.finfo(np.float32).eps) ** 0.65


@stage
def in_matrix(model: Any) -> Array:
    """Whether a linear model has such a column. It may vary in a few rows, so all are read."""
    X, counts = model.X, model.row_weights(model.X.dtype) > 0
    first = X.rows(_first_row(counts)).to_dense()[0]
    return _is_blurred(X.column_squares((counts / counts.sum()).astype(X.dtype), first), first)


@stage
def in_data(problem: Any, w: Array) -> Array:
    """The same for a finite sum. `w` shows the size of its parameters."""

    def singles(rows: Array) -> list[Array]:
        return [a for a in jax.tree.leaves(problem.examples(rows)) if a.dtype == np.float32]

    def squares(rows: Array, weights: Array) -> list[Array]:
        changes = (a - first for a, first in zip(singles(rows), firsts, strict=True))
        return [
            (a**2).sum(0, where=(weights > 0).reshape(-1, *[1] * (a.ndim - 1))) for a in changes
        ]

    counts = problem.row_weights(w.dtype) > 0
    firsts = singles(_first_row(counts))
    means = (total / counts.sum() for total in problem.over_chunks(squares, w)[0])
    return jnp.array([_is_blurred(a, b[0]) for a, b in zip(means, firsts, strict=True)]).any()


def _first_row(counts: Array) -> Array:
    return jnp.argmax(counts).astype(jnp.int32)[None]


def _is_blurred(mean_squares: Array, first: Array) -> Array:
    """Whether any column is nearly constant, by its mean squared distance from its first entry."""
    return ((mean_squares > 0) & (jnp.sqrt(mean_squares) < _SHARE * jnp.abs(first))).any()
