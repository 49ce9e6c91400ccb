"""Proximal Newton steps for a sparse solution, on the few coordinates that matter now.

The working set holds the free coordinates and those nearest to leaving a breakpoint, as in Johnson
and Guestrin's Blitz (2015). Its exact Hessian is cheap, however many columns there are in all.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxvr import staging
from jaxvr.newton import active_set, faces, vectors
from jaxvr.newton.active_set import Subproblem
from jaxvr.newton.linear_hessian import LinearHessian
from jaxvr.staging import light, stage, xp

_FULL = 0.8  # Free coordinates may fill this share of a set, which leaves room for more.


def minimise(
    whole: Subproblem, hessian: Any, sizes: tuple[int, ...], rounds: Array
) -> tuple[Array, Array]:
    """The proximal Newton point, and whether few enough coordinates are free to find one."""
    urgency, needed = _urgency(whole)

    def on_set(size: int) -> Array:
        chosen, matrix = _submatrix(hessian, urgency, whole.diagonal, size)
        part = _gather(whole, chosen)
        found = active_set.minimise_dense(part, matrix, rounds)
        return _scatter(whole.start, chosen, found)

    return staging.by_size(needed, sizes, on_set, whole.start), needed <= sizes[-1]


@light
def _urgency(whole: Subproblem) -> tuple[Array, Array]:
    """How much each coordinate needs to be in the set, and the size of set that is needed."""
    least, most = faces.subgradients(whole.start, whole.pieces)
    violation = xp.maximum(least + whole.grad, -whole.grad - most) / xp.sqrt(whole.diagonal)
    largest = xp.where(xp.isfinite(violation), xp.abs(violation), 0).max() + 1e-30
    urgency = xp.where(least == most, xp.inf, violation / largest)
    needed = (least == most).sum() / _FULL
    return urgency.ravel().astype(xp.float32), needed  # top_k prefers float32.


@functools.partial(stage, static_argnums=3)
def _submatrix(hessian: LinearHessian, urgency: Array, diagonal: Array, size: int) -> tuple:
    chosen, shape = lax.top_k(urgency, size)[1], (len(urgency) // diagonal.shape[1], -1)
    l2, diagonal = (
        jnp.broadcast_to(a, urgency.reshape(shape).shape) for a in (hessian.l2, diagonal)
    )
    matrix, eps = hessian.submatrix(chosen), jnp.finfo(l2.dtype).eps
    ridge = 4 * size**0.5 * eps * (jnp.diag(matrix) + eps**0.5 * diagonal.ravel()[chosen])
    # A constant column is left with the rounding of its mean, which must not pass for data.
    of_means = vectors.of_means(hessian.curvatures().sum() / len(l2), hessian.design.centre)
    least = 100 * eps * jnp.broadcast_to(of_means, l2.shape).ravel()[chosen]
    ridge = jnp.maximum(ridge, least - jnp.diag(matrix))
    return chosen, (matrix + jnp.diag(l2.ravel()[chosen] + ridge))[None]


@light
def _gather(whole: Subproblem, chosen: Array) -> Subproblem:
    return jax.tree.map(
        lambda a: xp.broadcast_to(a, whole.start.shape).ravel()[chosen][None], whole
    )


@light
def _scatter(w: Array, chosen: Array, found: Array) -> Array:
    return staging.write(w.flatten(), chosen, found[0]).reshape(w.shape)
