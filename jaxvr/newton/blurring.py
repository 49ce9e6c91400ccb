"""Columns that vary only in their last few bits, as Unix times do in float32.

Beside an intercept, or any columns that add up to a constant, that variation can carry a gain which
no product with the data resolves. The gap then has no bound.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxvr.matrices import Matrix
from jaxvr.staging import stage

_ROWS = 16
_SHARE = float(np.finfo(np.float32).eps) ** 0.65


@stage
def in_matrix(X: Matrix, n: Any) -> Array:
    """Rows after the first n are padding."""
    return _is_blurred(X.rows(_some_rows(n)).to_dense())


@stage
def in_data(problem: Any) -> Array:
    leaves = jax.tree.leaves(problem.examples(_some_rows(problem.n)))
    return jnp.array([_is_blurred(a) for a in leaves if a.dtype == np.float32]).any()


def _some_rows(n: Any) -> Array:
    return jnp.minimum(jnp.arange(_ROWS) * -(-n // _ROWS), n - 1).astype(jnp.int32)


def _is_blurred(rows: Array) -> Array:
    """Whether any column is nearly constant, but not exactly so."""
    spread = jnp.abs(rows - rows[:1]).max(axis=0)
    return ((spread > 0) & (spread < _SHARE * jnp.abs(rows[0]))).any()
