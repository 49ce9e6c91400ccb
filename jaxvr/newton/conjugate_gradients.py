"""Preconditioned conjugate gradients, for a Hessian that may be singular."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from jax import Array

from jaxvr import staging
from jaxvr.newton import vectors
from jaxvr.products import dot, einsum
from jaxvr.staging import light, select, xp

_PATIENCE, _MOST_DEFLATIONS = 4, 16
_MOST_REMEMBERED = 2**15  # Earlier directions may hold so many entries in all.


class Quadratic(NamedTuple):
    """The model gᵀs + sᵀHs/2. Slopes and curvatures are measured in the metric of `diagonal`."""

    product: Callable[[Array], Array]  # v ↦ Hv
    precondition: Callable[[Array], Array]  # r ↦ P⁻¹r, which may confine steps to a subspace
    diagonal: Array
    l2: Array  # H is at least this diagonal, whatever its products say.
    least_curvature: float  # A bound holds if no curvature is below this, unless it is null.
    null_curvature: float  # A smaller one cannot be told from rounding,
    least_slope: Array  # and nor can a smaller slope.
    noisy_curvature: float  # A smaller one may be the product's rounding, unless this is 0.


class Iterate(NamedTuple):
    step: Array
    gradient: Array  # This is g + Hs, as the recurrence has it.
    decrease: Array
    flattest: Array  # This is the least curvature along which the step has moved.
    error: Array
    deflated: Array  # A part of the gradient has been dropped as rounding,
    dropped: Array  # whose slopes add up to this,
    forgone: Array  # and would cost this much, as sᵀHs, where H is not surely flat.

    @staticmethod
    def first(gradient: Array) -> "Iterate":
        zero = xp.zeros((), gradient.dtype)
        step = staging.zeros(gradient.shape, zero.dtype)
        return Iterate(step, gradient, zero, zero + 1, zero, zero > 0, zero, zero)


class Solution(NamedTuple):
    kept: Iterate  # Any later steps had only rounding noise to go by, and made the error worse.
    products: Array
    blocked_by: Array  # This is the curvature that was too low to go on, or else NaN.
    energy: Array  # This is rᵀP⁻¹r, for the residual before the last product.
    direction: Array  # The last product was with this.


class _Directions(NamedTuple):
    """The first few directions and the latest, scaled so that dᵀHd = 1, and their images Hd.

    Rounding makes a short recurrence find the same directions again and again, which on a small
    and ill-conditioned problem takes many times as many products as it has coordinates.
    """

    vectors: Array
    images: Array
    held: Array


class _Carry(NamedTuple):
    solution: Solution
    last: Iterate
    directions: "_Directions"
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
        (kept, products, *_), last, known, deflations = carry
        smoothed = model.precondition(last.gradient)
        # A factor with a tiny ridge magnifies the null space until nothing else shows.
        plainly = functools.partial(_by_diagonal, last.gradient, smoothed, model.diagonal)
        smoothed = staging.cond(deflations >= _PATIENCE, plainly, smoothed)
        direction, energy, count = _conjugate(last.gradient, smoothed, known)
        image = model.product(direction)
        last, slope, curvature = _advance(last, direction, image, model.diagonal)
        known = _remember(known._replace(held=count), direction, image)
        last = _projected(last, known) if len(known.vectors) > 1 else last
        last, curved = measured(last), curvature > model.null_curvature
        if model.noisy_curvature:
            is_suspect = curved & (curvature < model.noisy_curvature) & (slope <= model.least_slope)
            repeated = functools.partial(_is_repeatable, model, direction, image)
            curved, products = staging.cond(is_suspect, repeated, curved), products + is_suspect
        kept = select(
            curved & ((slope > model.least_slope) | (last.error < kept.error)), last, kept
        )

        # A product errs by enough to make the curvature of a null direction a little negative.
        is_null = ~curved & (curvature > -(model.least_curvature**0.5))
        is_null &= (slope <= model.least_slope) & (deflations < _MOST_DEFLATIONS)
        seen = select(curvature > model.null_curvature, curvature, zero)
        scales = model.diagonal, model.l2, seen, model.least_curvature
        kept = staging.cond(is_null, lambda: measured(_deflate(kept, direction, *scales)), kept)
        last, count = select(is_null, (kept, 0 * known.held), (last, known.held))
        blocked_by = select(curved | is_null, zero + xp.nan, xp.fmin(curvature, zero))
        solution = Solution(kept, products + 1, blocked_by, energy, direction)
        return _Carry(solution, last, known._replace(held=count), deflations + is_null)

    start, zero = measured(start), xp.zeros_like(start.decrease)
    shape = max(1, min(start.step.size, _MOST_REMEMBERED // start.step.size)), *start.step.shape
    none = _Directions(
        staging.zeros(shape, zero.dtype), staging.zeros(shape, zero.dtype), xp.int32(0)
    )
    unstarted = Solution(start, zero, zero + xp.nan, zero + xp.inf, start.step)
    first = _Carry(unstarted, start, none, zero)
    return staging.while_loop(
        lambda carry: xp.isnan(carry.solution.blocked_by) & go_on(carry.solution), iterate, first
    ).solution


def _is_repeatable(model: Quadratic, direction: Array, image: Array) -> Array:
    """Whether a product that rounds differently shows the same curvature."""
    again = vectors.dot(direction, model.product(vectors.scaled(direction, 3))) / 3
    return xp.abs(again / vectors.dot(direction, image) - 1) < 0.1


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
def _by_diagonal(gradient: Array, smoothed: Array, diagonal: Array) -> Array:
    """Jacobi's step, in the coordinates that the preconditioner moves."""
    return xp.where(smoothed != 0, gradient / diagonal, 0)


@light
def _conjugate(gradient: Array, smoothed: Array, known: _Directions) -> tuple:
    """The next direction, rᵀP⁻¹r, and how many directions it is conjugate to."""
    energy = xp.abs(dot(gradient, smoothed))  # Rounding can flip its sign.
    direction, valid = -smoothed, xp.arange(len(known.vectors)) < known.held
    for _ in range(1 + (len(valid) > 1)):  # As in Gram and Schmidt's method, twice is enough.
        shares = xp.where(valid, einsum("ikd,kd->i", known.images, direction), 0)
        direction = direction - einsum("i,ikd->kd", shares, known.vectors)
    # Without rounding the slope would be the energy. Once it is far off, start again.
    sound = xp.abs(dot(gradient, direction) + energy) < 0.5 * energy
    return select(sound, direction, -smoothed), energy, known.held * sound


@light
def _remember(known: _Directions, direction: Array, image: Array) -> _Directions:
    curvature, slot = dot(direction, image), xp.minimum(known.held, len(known.vectors) - 1)
    scale = xp.where(curvature > 0, curvature**-0.5, 0)
    scaled = staging.write(known.vectors, slot, scale * direction)
    return _Directions(scaled, staging.write(known.images, slot, scale * image), known.held + 1)


@light
def _projected(now: Iterate, known: _Directions) -> Iterate:
    """The best iterate along the known directions, from which only rounding has led away."""
    valid = xp.arange(len(known.vectors)) < known.held
    slopes = xp.where(valid, einsum("ikd,kd->i", known.vectors, now.gradient), 0)
    return now._replace(
        step=now.step - einsum("i,ikd->kd", slopes, known.vectors),
        gradient=now.gradient - einsum("i,ikd->kd", slopes, known.images),
        decrease=now.decrease + dot(slopes, slopes) / 2,
    )


@light
def _advance(now: Iterate, direction: Array, image: Array, diagonal: Array) -> tuple:
    """The next iterate, and the slope and curvature along the way to it."""
    curvature, size = dot(direction, image), dot(direction, diagonal * direction)
    energy = -dot(now.gradient, direction)
    length = energy / curvature
    new = now._replace(
        step=now.step + length * direction,
        gradient=now.gradient + length * image,
        decrease=now.decrease + length * energy / 2,
        flattest=xp.fmin(now.flattest, curvature / size),
    )
    return new, xp.abs(energy) / xp.sqrt(size), curvature / size


@light
def _deflate(
    iterate: Iterate, null: Array, diagonal: Array, l2: Array, seen: Array, least: float
) -> Iterate:
    """`seen` is the curvature that a product showed, though perhaps only by its rounding."""
    slope, size = dot(null, iterate.gradient), dot(null, diagonal * null)
    curvature = xp.where(dot(null, l2 * null) > least * size, dot(null, l2 * null), seen * size)
    return iterate._replace(
        gradient=iterate.gradient - slope / size * diagonal * null,
        deflated=xp.ones((), bool),
        dropped=iterate.dropped + xp.abs(slope) / xp.sqrt(size),
        forgone=iterate.forgone + xp.where(curvature > 0, slope**2 / curvature, 0),
    )
