"""Proof that an objective is not convex, after which only a stationary point is promised.

A negative curvature is no proof. The products of a convex loss show one too, by rounding, wherever
its curvature has faded. So the proof is a value of f that lies above a chord.
"""

from jax import Array

from jaxvr import staging
from jaxvr.newton.objective import Objective, Point
from jaxvr.newton.vectors import add, scaled, squared_norm
from jaxvr.staging import select, xp

PASSES = 6
_CLEARLY = 16  # The value must exceed the chord by so many times what rounding explains.


def is_refuted(
    objective: Objective, point: Point, direction: Array, curvature: Array, diagonal: Array
) -> Array:
    """`curvature` is the negative one that `direction` showed, in the metric of the diagonal."""
    least = _CLEARLY * objective.margin(point, diagonal)
    length = xp.sqrt(8 * least / -curvature / squared_norm(direction, diagonal))

    # Near a valley's floor the curvature is too faint for that. A model that multiplies its
    # parameters has such valleys, and is plainly concave on the way from 0 to w.
    def value(k: Array) -> Array:
        near, on_the_way = add(point.w, direction, (k - 1) * length), scaled(point.w, (k - 3) / 4)
        return objective.evaluate(select(k < 3, near, on_the_way)).value

    left, middle, right = staging.each(value, xp.arange(PASSES, dtype=least.dtype)).reshape(2, 3).T
    excess = middle - (left + right) / 2
    return (excess[0] > least) | (excess[1] > least + 0.01 * xp.abs(left - right)[1])
