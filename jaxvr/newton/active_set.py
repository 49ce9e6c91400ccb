"""The minimum of a quadratic model with l1 and bounds, by a descending active-set method.

Its cost does not depend on the conditioning, which is what defeats coordinate descent and FISTA.
Each row of the arrays is a separate problem.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from jax import Array

from jaxvr import hardware, staging
from jaxvr.newton import coordinate_descent, faces, factoring, vectors
from jaxvr.penalties import Pieces
from jaxvr.staging import light, select, xp

_COSTLY = 250  # With so many free coordinates a round costs about as much as an epoch.
_DESCEND_FROM = 80  # A smaller problem's rounds take less time than compiling a way round them.
_BACKTRACK = 0.6
_SHORTEST = 1e-3


class Subproblem(NamedTuple):
    """gᵀΔ + ΔᵀMΔ/2 + penalty(start + Δ), for a positive definite M."""

    start: Array
    grad: Array
    pieces: Pieces
    diagonal: Array


class _Round(NamedTuple):
    w: Array
    grad: Array
    opened: Array  # These are at a breakpoint, and may leave it in the next round.
    spent: Array
    done: Array


class _Trial(NamedTuple):
    w: Array
    image: Array
    change: Array


def minimise_dense(problem: Subproblem, matrices: Any, rounds: Any) -> Array:
    """`minimise`, for an M that can be factored, in so many `rounds` if they are costly."""
    size, times = problem.start.shape[1], functools.partial(vectors.block_product, matrices)
    # An accelerator would launch kernels for each coordinate.
    if size >= _DESCEND_FROM and not hardware.on_accelerator():
        near = coordinate_descent.minimise(matrices, *problem[:3])
        grad = vectors.add(problem.grad, times(vectors.add(near, problem.start, -1)))
        problem = problem._replace(start=near, grad=grad)

    def solve(free: Array, right: Array) -> tuple[Array, Array]:
        count = xp.maximum(free.sum(axis=1).max(), size / 4)
        share = xp.maximum(xp.minimum(count / _COSTLY, 1) ** 3 / rounds, 1 / (20 * size))
        return factoring.solve_free(matrices, free, right), share.astype(right.dtype)

    return minimise(problem, times, solve)[0]


def minimise(
    problem: Subproblem,
    times: Callable[[Array], Array],
    solve: Callable[[Array, Array], tuple[Array, Array]],
) -> tuple[Array, Array]:
    """The minimiser, or the point reached when the budget is spent; and the share that was.

    Each round takes Newton's step on one face. If that leaves the face, the round stops at a good
    clipped point on the way. Otherwise the next also frees the most violated coordinates.

    Args:
      problem: all but the matrix.
      times: v ↦ Mv.
      solve: (free, r) ↦ M⁻¹r in the free coordinates, and the share of the budget that it took.
    """

    def descend(now: _Round) -> _Round:
        face, reduced = _face(problem, now)
        step, spent = solve(face.free, reduced)
        step, edge, room, reach = _ratio_test(now.w, step, face)

        def trial(length: Array) -> _Trial:
            w, move = _clipped(now.w, step, edge, room, length)
            image = times(move)
            return _Trial(w, image, vectors.model_change(move, reduced, image))

        def backtrack(carry: tuple) -> tuple:
            best, length, improved = carry
            new = trial(xp.maximum(length, reach))
            lower = new.change < best.change
            length = xp.where(improved & ~lower, 0, _BACKTRACK * length)
            return select(lower, new, best), length, improved | lower

        # Those just freed that would go the wrong way are pinned again before anything moves.
        start = (trial(reach), (reach > 0).astype(reach.dtype), reach < 0)
        best = staging.while_loop(
            lambda carry: (carry[1] > xp.maximum(reach, _SHORTEST)).any(), backtrack, start
        )[0]
        return _next(problem, now, best, room, reach, spent)

    start, zero = problem.start, xp.zeros((), problem.start.dtype)
    first = _Round(
        start, problem.grad, _most_violated(problem, start, problem.grad), zero, zero > 0
    )
    last = staging.while_loop(lambda now: ~now.done & (now.spent < 1), descend, first)
    return last.w, last.spent


def _violation(problem: Subproblem, w: Array, grad: Array) -> Array:
    """The least subgradient, where it is more than rounding."""
    least = faces.least_subgradient(grad, w, problem.pieces)
    noise = 8 * np.finfo(w.dtype).eps * (xp.abs(problem.grad) + problem.pieces.l1)
    return xp.where(xp.abs(least) > noise, least, 0)


@light
def _most_violated(problem: Subproblem, w: Array, grad: Array) -> Array:
    # Freeing too many at once gives most of them the wrong sign.
    free, size = faces.orthant(w, problem.pieces).free, w.shape[1]
    sizes = xp.where(free, 0, xp.abs(_violation(problem, w, grad)) / xp.sqrt(problem.diagonal))
    count = xp.minimum(size, xp.maximum(size // 16 + 4, free.sum(axis=1, keepdims=True) // 2))
    least = xp.take_along_axis(xp.sort(sizes, axis=1), size - count, axis=1)
    return (sizes >= least) & (sizes > 0)


@light
def _face(problem: Subproblem, now: _Round) -> tuple[faces.Orthant, Array]:
    opening = xp.where(now.opened, _violation(problem, now.w, now.grad), 0)
    face = faces.orthant(now.w, problem.pieces, opening)
    return face, xp.where(face.free, now.grad + face.slope, 0)


@light
def _ratio_test(w: Array, ascent: Array, face: faces.Orthant) -> tuple:
    """The step, the edge that each coordinate heads for, how far that is, and the nearest."""
    step = xp.where(xp.isfinite(ascent).all(axis=1, keepdims=True), -ascent, 0)
    edge = xp.where(step > 0, face.upper, face.lower)
    room = xp.where(step != 0, (edge - w) / step, xp.inf)
    return step, edge, room, xp.minimum(room.min(axis=1), 1)


@light
def _clipped(w: Array, step: Array, edge: Array, room: Array, length: Array) -> tuple[Array, Array]:
    new = xp.where(length[:, None] >= room, edge, w + length[:, None] * step)
    return new, new - w


@light
def _next(
    problem: Subproblem, old: _Round, best: _Trial, room: Array, reach: Array, spent: Array
) -> _Round:
    grad, solved, blocked = old.grad + best.image, (reach >= 1)[:, None], (reach <= 0)[:, None]
    opened = xp.where(
        solved, _most_violated(problem, best.w, grad), old.opened & (room > 0) & blocked
    )
    return _Round(best.w, grad, opened, old.spent + spent, solved.all() & ~opened.any())
