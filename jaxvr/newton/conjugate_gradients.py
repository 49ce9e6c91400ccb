"""Preconditioned conjugate gradients, for a Hessian that may be singular."""

from collections.abc import Callable
from typing import Any, NamedTuple

from jax import Array

from jaxvr import staging
from jaxvr.products import dot
from jaxvr.staging import light, select, xp

_MOST_DEFLATIONS = 8


class Quadratic(NamedTuple):
    """The model gᵀs + sᵀHs/2. Slopes and curvatures are measured in the metric of `diagonal`."""

    product: Callable[[Array], Array]  # v ↦ Hv
    precondition: Callable[[Array], Array]  # r ↦ P⁻¹r, which may confine steps to a subspace
    diagonal: Array
    least_curvature: float  # A smaller one cannot be told from rounding,
    least_slope: Array  # and nor can a smaller slope.


class Iterate(NamedTuple):
    step: Array
    gradient: Array  # This is g + Hs, as the recurrence has it.
    decrease: Array
    flattest: Array  # This is the least curvature along which the step has moved.
    error: Array

    @staticmethod
    def first(gradient: Array) -> "Iterate":
        zero = xp.zeros((), gradient.dtype)
        return Iterate(staging.zeros(gradient.shape, zero.dtype), gradient, zero, zero + 1, zero)


class Solution(NamedTuple):
    kept: Iterate  # Any later steps had only rounding noise to go by, and made the error worse.
    products: Array
    blocked_by: Array  # This is the curvature that was too low to go on, or else NaN.
    energy: Array  # This is rᵀP⁻¹r, for the residual before the last product.


class _Carry(NamedTuple):
    solution: Solution
    last: Iterate
    direction: Array
    deflations: Array


def minimise(
    model: Quadratic,
    start: Iterate,
    error: Callable[[Array], Array],
    go_on: Callable[[Solution], Any],
) -> Solution:
    """Descend from `start` while `go_on` says so. `error` measures the model's gradient.

    Rounding leaves a little of the gradient in the null space of a singular Hessian, and that makes
    the iterates diverge. So once a direction shows neither curvature nor slope, its part of the
    gradient is dropped, and the descent starts again.
    """

    def measured(iterate: Iterate) -> Iterate:
        return iterate._replace(error=error(iterate.gradient))

    def iterate(carry: _Carry) -> _Carry:
        (kept, products, _, energy), last, direction, deflations = carry
        smoothed = model.precondition(last.gradient)
        direction, energy = _conjugate(last.gradient, smoothed, direction, energy)
        image = model.product(direction)
        last, slope, curvature = _advance(last, direction, image, energy, model.diagonal)
        last, curved = measured(last), curvature > model.least_curvature
        kept = select(
            curved & ((slope > model.least_slope) | (last.error < kept.error)), last, kept
        )

        is_null = (xp.abs(curvature) <= model.least_curvature) & (slope <= model.least_slope)
        is_null &= deflations < _MOST_DEFLATIONS
        kept = staging.cond(
            is_null, lambda: measured(_deflate(kept, direction, model.diagonal)), kept
        )
        last, energy = select(is_null, (kept, zero + xp.inf), (last, energy))
        blocked_by = select(curved | is_null, zero + xp.nan, xp.fmin(curvature, zero))
        solution = Solution(kept, products + 1, blocked_by, energy)
        return _Carry(solution, last, direction, deflations + is_null)

    start, zero = measured(start), xp.zeros_like(start.decrease)
    first = _Carry(Solution(start, zero, zero + xp.nan, zero + xp.inf), start, start.step, zero)
    return staging.while_loop(
        lambda carry: xp.isnan(carry.solution.blocked_by) & go_on(carry.solution), iterate, first
    ).solution


def solve(model: Quadratic, gradient: Array, accuracy: Any, limit: Any) -> tuple[Solution, Array]:
    """Newton's step, and the share of the squared gradient that it leaves; `accuracy` will do."""

    def error(gradient: Array) -> Array:
        return squared_norm(gradient, model.diagonal)

    def go_on(solution: Solution) -> Array:
        return (solution.kept.error > accuracy * first) & (solution.products < limit)

    first = error(gradient)
    solution = minimise(model, Iterate.first(gradient), error, go_on)
    return solution, select(first > 0, solution.kept.error / first, first)


@light
def squared_norm(gradient: Array, diagonal: Array) -> Array:
    return dot(gradient, gradient / diagonal)


@light
def _conjugate(gradient: Array, smoothed: Array, direction: Array, old: Array) -> tuple:
    energy = xp.abs(dot(gradient, smoothed))  # Rounding can flip its sign.
    return energy / old * direction - smoothed, energy


@light
def _advance(now: Iterate, direction: Array, image: Array, energy: Array, diagonal: Array) -> tuple:
    """The next iterate, and the slope and curvature along the way to it."""
    curvature, size = dot(direction, image), dot(direction, diagonal * direction)
    length = energy / curvature
    new = Iterate(
        now.step + length * direction,
        now.gradient + length * image,
        now.decrease + length * energy / 2,
        xp.fmin(now.flattest, curvature / size),
        now.error,
    )
    return new, energy / xp.sqrt(size), curvature / size


@light
def _deflate(iterate: Iterate, null: Array, diagonal: Array) -> Iterate:
    share = dot(null, iterate.gradient) / dot(null, diagonal * null)
    return iterate._replace(gradient=iterate.gradient - share * diagonal * null)
