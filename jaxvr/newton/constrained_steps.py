"""The minimum of a quadratic model in a ball, or on a simplex."""

from collections.abc import Callable

import numpy as np
from jax import Array

from jaxvr import staging
from jaxvr.newton import vectors
from jaxvr.newton.active_set import Subproblem
from jaxvr.newton.objective import Point
from jaxvr.newton.regularisers import Ball, Face, Plane, Simplex
from jaxvr.penalties import Pieces
from jaxvr.products import dot
from jaxvr.staging import light, select, xp

_MOST_ROUNDS = 12
_MOST_PRODUCTS = 2000  # No round starts once an epoch has taken so many.
_MOST_PIVOTS = 4
_NEGLIGIBLE = 0.01  # A step may give away this share of what it gains.


def in_ball(
    ball: Ball, point: Point, diagonal: Array, newton_step: Callable[[Face], tuple[Array, Array]]
) -> tuple[Array, Array]:
    """Moré and Sorensen's (1983) search for the multiplier; the point, and the products taken."""
    w, eps = point.w, np.finfo(point.w.dtype).eps

    def improve(carry: tuple) -> tuple:
        mu, _, products, rounds, _ = carry
        face = ball.face_for(mu, w, point.grad)
        step, some = newton_step(face)
        end, normal, norm = _reached(ball, w, step)
        # A point inside gives away this much, so a tiny multiplier need not be found exactly.
        loss = mu * xp.maximum(ball.size**2 - norm**2, 0) / 2
        gain = face.excess - vectors.dot(face.gradient, step) / 2 - loss
        settled = xp.abs(norm - ball.size) <= 16 * eps * ball.size
        settled |= (norm < ball.size) & (loss <= _NEGLIGIBLE * xp.maximum(gain, 0))
        change, more = staging.cond(
            ~settled, lambda: newton_step(face._replace(gradient=normal)), (0 * step, 0 * some)
        )
        new, end = _next_multiplier(ball, mu, end, normal, norm, change)
        harmless = _NEGLIGIBLE * gain / ball.size**2
        new = xp.maximum(new, harmless)
        settled |= xp.abs(new - mu) <= eps**0.5 * mu
        return new, end, products + some + more, rounds + 1, settled

    def go_on(carry: tuple) -> Array:
        *_, products, rounds, settled = carry
        return ~settled & (rounds < _MOST_ROUNDS) & (products < _MOST_PRODUCTS)

    mu = ball.multiplier(w, point.grad, diagonal)
    first = (mu, w, 0 * mu, 0 * mu, mu < 0)
    last = staging.while_loop(go_on, improve, first)
    return last[1], last[2]


def on_simplex(
    simplex: Simplex,
    point: Point,
    diagonal: Array,
    minimise: Callable[[Subproblem, Plane], tuple[Array, Array]],
    most_products: Array,
) -> tuple[Array, Array]:
    """Minimise within the bounds of all but the pivot, and go that way as far as it allows."""

    def attempt(carry: tuple) -> tuple:
        plane, _, products, pivots, _ = carry
        found, more = minimise(_without_pivot(simplex, plane, point, diagonal), plane)
        end, found, is_spent = _until_pivot_is_spent(simplex, plane, point.w, found)
        # A pivot that runs out is 0 at the minimum, so another must take its place.
        again = is_spent & (products + more < most_products)
        return simplex.plane_at(found, diagonal), end, products + more, pivots + 1, again

    zero = xp.zeros((), point.w.dtype)
    first = (simplex.plane(point.w, point.grad, diagonal), point.w, zero, zero, zero == 0)
    return staging.while_loop(lambda c: c[4] & (c[3] < _MOST_PIVOTS), attempt, first)[1:3]


@light
def _reached(ball: Ball, w: Array, step: Array) -> tuple[Array, Array, Array]:
    normal = ball.members * (w + step)
    return w + step, normal, xp.sqrt(dot(normal, normal))


@light
def _next_multiplier(
    ball: Ball, mu: Array, end: Array, normal: Array, norm: Array, change: Array
) -> tuple[Array, Array]:
    """Newton's step on 1/norm, and a point in the ball. `change` is the end's derivative in μ."""
    rise = (norm / ball.size - 1) * norm**2 / -dot(normal, change)
    rise = select(xp.isfinite(rise), rise, 0 * mu)
    # Following the derivative spares the stiff coordinates, which shrinking them all would not.
    end = select(xp.abs(norm / ball.size - 1) < 0.01, end + xp.maximum(rise, -mu) * change, end)
    norm = xp.sqrt(dot(end, ball.members * end))
    inside = xp.where(ball.members > 0, end * xp.minimum(1, ball.size / norm), end)
    return select(mu + rise > 0, mu + rise, mu / 1000), inside


@light
def _without_pivot(simplex: Simplex, plane: Plane, point: Point, diagonal: Array) -> Subproblem:
    l1, lower, upper = simplex.bounds.pieces
    pinned = (xp.where(plane.pivot, point.w, bound) for bound in (lower, upper))
    return Subproblem(point.w, plane.reduce(point.grad), Pieces(l1, *pinned), diagonal)


@light
def _until_pivot_is_spent(simplex: Simplex, plane: Plane, w: Array, found: Array) -> tuple:
    """The last point of the simplex on the way to `found`; the others' values there; if short."""
    taken, held = dot(simplex.members, found - w), xp.where(plane.pivot, w, 0).sum()
    end = xp.where(plane.pivot, 0, select(taken > held, w + held / taken * (found - w), found))
    rest = xp.maximum(simplex.size - dot(simplex.members, end), 0)
    end = xp.where(plane.pivot & (taken <= held), rest, end)
    return end, xp.where(plane.pivot, 0, found), taken > held
