"""Coordinate descent on a quadratic model with l1 and bounds, to find its face cheaply.

A sweep costs a few hundredths of a factorisation, and puts most coordinates on the right side of
their breakpoints. The active-set method then finishes in a round or two.
"""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxvr import staging
from jaxvr.penalties import Pieces
from jaxvr.staging import stage

_WORK = 6e7  # The sweeps read about so many entries of the matrix,
_SWEEPS = 30, 300  # but their number lies in this range.
_SETTLED = 1e-9  # They stop once one gains this share of what the first did.


@stage
def minimise(matrices: Array, start: Array, grad: Array, pieces: Pieces) -> Array:
    """A point near the minimum of each row's model. Its gradient at `start` is `grad`."""
    count, size = start.shape
    most = min(max(int(_WORK / size**2), _SWEEPS[0]), _SWEEPS[1])

    def of_block(block: tuple) -> Array:
        matrix, w, grad, (l1, lower, upper) = block

        def step(j: Array, carry: tuple) -> tuple:
            w, grad, gain = carry
            curvature = matrix[j, j]
            free, threshold = w[j] - grad[j] / curvature, l1[j] / curvature
            new = jnp.clip(free - jnp.clip(free, -threshold, threshold), lower[j], upper[j])
            move = new - w[j]
            return w.at[j].set(new), grad + move * matrix[j], gain + curvature * move**2

        def sweep(carry: Any) -> tuple:
            w, grad, _, first, sweeps = carry
            w, grad, gain = lax.fori_loop(0, size, step, (w, grad, zero))
            return w, grad, gain, jnp.maximum(first, gain), sweeps + 1

        zero = jnp.zeros((), w.dtype)
        first = (w, grad, zero + 1, zero, 0)
        return lax.while_loop(lambda c: (c[2] > _SETTLED * c[3]) & (c[4] < most), sweep, first)[0]

    found = staging.each(of_block, (matrices.reshape(count, size, size), start, grad, pieces))
    return jnp.where(jnp.isfinite(found).all(axis=1, keepdims=True), found, start)
