"""Bounds on the gap f − f*: the one test of convergence, whatever the method.

For any step s, move each example's gradient as the Hessian says that s would. That gives a point of
the dual problem, which costs at most sᵀHs, as a Kullback–Leibler divergence is at most a χ² one.
What is left of the gradient is then bounded through the penalty. Conjugate gradients only look for
a good s, so the bound does not rest on the preconditioner.
"""

import functools
from typing import Any, NamedTuple

from jax import Array

from jaxvr import staging
from jaxvr.newton import conjugate_gradients, convexity, model
from jaxvr.newton.conjugate_gradients import Iterate, Quadratic, Solution
from jaxvr.newton.objective import Hessian, Objective, Point
from jaxvr.newton.preconditioners import Preconditioner
from jaxvr.newton.regularisers import Face, Smooth
from jaxvr.newton.vectors import masked, scaled, squared_norm
from jaxvr.products import dot
from jaxvr.staging import light, select, xp

MOST_PRODUCTS = 2000
_MOST_RELAXATIONS = 6
_MOST_PHASES = 6
_FAR_OUT = 28  # At such a margin an example's loss is about 1e-11.


class Gap(NamedTuple):
    """f − f* is at most `upper`, and is about `lower` or more."""

    lower: Array
    upper: Array
    passes: Array
    blind: Array  # The data has directions that its precision cannot resolve, so no bound holds.
    coarse: Array  # The bound rests on what float32 says of a flat or concave direction.

    @staticmethod
    def unknown(zero: Array) -> "Gap":
        return Gap(zero, zero + xp.inf, zero, zero > 0, zero > 0)


class Request(NamedTuple):
    """Show that the gap is at most `target`, or give up; if `tight`, measure it all the same."""

    target: Array
    tight: Array
    products: Any = MOST_PRODUCTS  # So many may be spent on it.


def certify(
    objective: Objective, point: Point, preconditioner: Preconditioner, request: Request
) -> Gap:
    """The bound from the Hessian of all the rows."""

    def attempt(carry: tuple) -> tuple:
        relaxed, old, count, _ = carry
        dropped, hessian = xp.abs(point.value - relaxed.value), objective.hessian(relaxed)
        less = request._replace(target=request.target - dropped)
        known = objective, relaxed, hessian, preconditioner
        gap, rows, escapes = _bound(*known, less, None, count == 0)
        # An example on its way to infinity lends H a curvature that will not last, and so can hide
        # any gap. Then bound the gap of the problem without it, and add what it still costs.
        relaxed = staging.cond(escapes, lambda: objective.evaluate(point.w, rows), relaxed)
        upper = select(escapes, zero + xp.inf, gap.upper + dropped)
        passes, coarse = old.passes + gap.passes + escapes, old.coarse | gap.coarse
        gap = Gap(gap.lower + dropped, upper, passes, gap.blind, coarse)
        return relaxed, gap, count + 1, escapes

    zero = xp.zeros_like(point.value)
    start = (point, Gap.unknown(zero), zero, zero == 0)
    return staging.while_loop(lambda c: c[3] & (c[2] < _MOST_RELAXATIONS), attempt, start)[1]


def certify_by_sample(
    objective: Objective, point: Point, preconditioner: Preconditioner, request: Request
) -> Gap:
    """The bound from moving only the gradients of P's sample, which reads no other rows.

    Each of them must move for all that it stands for, so this is that many times too large.
    """
    batch = preconditioner.sample
    assert batch is not None
    inflation = _inflation(batch.rows, batch.shares(objective.n))
    hessian = objective.sample(point, batch)
    gap, _, escapes = _bound(objective, point, hessian, preconditioner, request, inflation, False)
    upper = select(escapes | gap.coarse, gap.upper + xp.inf, gap.upper)
    return gap._replace(upper=upper, passes=gap.passes * (len(batch.rows) / objective.sizes[0]))


def rounding_gap(objective: Objective, point: Point, diagonal: Array) -> Array:
    """What rounding the predictions and the intercept may add to the gap, unseen by a gradient."""
    squares = squared_norm(point.w, objective.uncentred(diagonal, point))
    error = objective.coordinates.intercept_error(point.w)
    return objective.eps**2 / 24 * squares + point.curvature * error**2 / 2


def add_gaps(x: Array, y: Array) -> Array:
    """The gap from two errors in the parameters, each of which alone would leave one of these."""
    return (xp.sqrt(x) + xp.sqrt(y)) ** 2


def _bound(
    objective: Objective,
    point: Point,
    hessian: Hessian,
    preconditioner: Preconditioner,
    request: Request,
    inflation: Array | None,
    may_fade: Any,
) -> tuple[Gap, Any, Array]:
    """The gap; the memory of a point without the examples that escape; and if any does."""
    diagonal, spent = objective.current_diagonal(hessian, staging.fetch(preconditioner.diagonal))
    face = objective.regulariser.face(point.w, point.grad, diagonal)
    quadratic = model.on_face(objective, point, hessian, preconditioner, face, diagonal)
    solution, remainder = _newton_step(objective, point, quadratic, face, request)
    step, _, decrease, flattest, _, deflated, _, forgone = solution.kept
    # A slope that was dropped as rounding may have been a penalty's, if that is as faint.
    faint = functools.partial(
        objective.regulariser.faint, point.w, quadratic.least_slope, quadratic.diagonal
    )
    remainder += forgone + staging.cond(deflated, faint, xp.zeros_like(remainder))
    step = step if face.plane is None else face.plane.expand(step)

    # A negative curvature stops conjugate gradients short of any bound.
    concave = _is_concave(objective, solution)
    left = functools.partial(_left_if_concave, objective, point, solution, face, quadratic.diagonal)
    spent = spent + concave * (not objective.is_convex) * xp.full_like(decrease, convexity.PASSES)
    remainder = staging.cond(concave, left, remainder)
    promising = ~concave & (request.tight | (2 * decrease + remainder <= request.target))
    # The gradient's own rounding error counts for most along the flattest direction.
    rounding = objective.eps**2 / 16 * point.dispersion / flattest
    # Examples that are far out already leave curvatures too faint to resolve. A step along w
    # itself drives just those to infinity.
    fades = may_fade & (flattest < objective.eps) & (not objective.is_single)
    fades &= ~concave & (request.tight | (2 * decrease <= request.target))
    fades &= ~(add_gaps(2 * decrease + remainder, rounding) <= request.target)
    probe = staging.cond(fades, lambda: scaled(point.w, 1 / _FAR_OUT), step)
    cost, rows, escapes, passes = staging.cond(
        fades | (promising & xp.isfinite(remainder)),
        lambda: objective.dual_point(hessian, probe, inflation),
        (2 * decrease, hessian.rows, promising & False, 0 * decrease),
    )
    escapes |= fades
    upper = (
        xp.maximum(cost + squared_norm(step, objective.regulariser.l2), 2 * decrease) + remainder
    )
    upper = add_gaps(upper, rounding)
    upper = select(xp.isnan(upper), decrease + xp.inf, upper)
    gap = Gap.unknown(0 * decrease)._replace(
        lower=decrease, upper=upper, passes=spent + solution.products + passes
    )
    if objective.is_single:
        known = objective, point, preconditioner, diagonal
        gap = _in_float32(gap, *known, solution, quadratic.least_slope, request.target)
    return gap, rows, escapes


def _in_float32(
    gap: Gap,
    objective: Objective,
    point: Point,
    preconditioner: Preconditioner,
    diagonal: Array,
    solution: Solution,
    least_slope: Array,
    target: Array,
) -> Gap:
    """The gap, with what float32 may have hidden from it."""
    # Once directions this flat appear, float32 gives flatter ones no gradient at all.
    blind = (solution.kept.flattest < objective.eps) | objective.is_blurred(point, diagonal)
    upper, deflated = select(blind, gap.lower + xp.inf, gap.upper), solution.kept.deflated
    # Conjugate gradients can pass such a direction by, so only a factor shows that there is none.
    is_doubtful = deflated | ~xp.asarray(preconditioner.is_exact)
    coarse = staging.cond(is_doubtful, lambda: objective.has_weak_l2(diagonal), is_doubtful)
    # A slope that was dropped may have been worth this much against l2.
    hidden = deflated * _gain_against(objective.regulariser.l2, diagonal, least_slope)
    # Without l2 it may last as far again as w has come, as for a class of very little weight.
    hidden += solution.kept.dropped * xp.sqrt(squared_norm(point.w, diagonal))
    whole = add_gaps(upper, hidden)
    doubted = deflated & (upper <= target) & (whole > target)
    coarse |= doubted | _is_concave(objective, solution)
    return gap._replace(upper=select(deflated & ~doubted, whole, upper), blind=blind, coarse=coarse)


def _newton_step(
    objective: Objective, point: Point, quadratic: Quadratic, face: Face, request: Request
) -> tuple[Solution, Array]:
    """Newton's step as far as it is needed, and a bound on what more could be gained.

    Nothing but the least curvature bounds a gradient in a coordinate without a penalty, such as an
    intercept. So every other phase steps in those alone, until only rounding is left.
    """
    regulariser, room = objective.regulariser, objective.room(point.value)
    target, tight, limit = request

    def allowed(iterate: Iterate) -> Array:
        return xp.maximum(target - 2.2 * iterate.decrease, tight * iterate.decrease)

    def hopeful(iterate: Iterate) -> Array:
        return tight | (allowed(iterate) > 0)

    def phase(carry: tuple) -> tuple:
        old, _, count = carry
        unpenalised_only = count % 2 == 1
        free, curvature = _phase(
            regulariser, face.free, quadratic.diagonal, quadratic.least_curvature, count
        )
        most = limit + unpenalised_only * 2 * min(len(point.w), 8) - old.products

        def go_on(new: Solution) -> Array:
            share = select(unpenalised_only, 0.2, 0.6)
            enough = new.kept.error <= share * allowed(new.kept)
            return ~enough & hopeful(new.kept) & (new.products < most)

        def precondition(r: Array) -> Array:
            r = masked(free, r)
            if not objective.shape.separate:
                return masked(free, quadratic.precondition(r))
            # Where each output has one such coordinate, the diagonal is their whole Hessian.
            lone = unpenalised_only & (free.sum(axis=1) <= 1).all()
            by_diagonal = r / quadratic.diagonal
            return staging.cond(~lone, lambda: masked(free, quadratic.precondition(r)), by_diagonal)

        new = conjugate_gradients.minimise(
            quadratic._replace(precondition=precondition),
            old.kept,
            lambda r: _error(regulariser, point.w, r, free, curvature, room),
            go_on,
        )
        remainder = staging.cond(
            unpenalised_only,
            lambda: _remainder(regulariser, point.w, face, new.kept, curvature, room),
            zero + xp.inf,
        )
        return new._replace(products=old.products + new.products), remainder, count + 1

    def go_on(carry: tuple) -> Array:
        solution, remainder, count = carry
        again = (count % 2 == 1) | ((solution.products < limit) & (count < _MOST_PHASES))
        undecided = hopeful(solution.kept) & ~(remainder <= allowed(solution.kept))
        return undecided & again & ~_is_concave(objective, solution)

    zero = xp.zeros_like(point.value)
    first = Solution(Iterate.first(face.gradient), zero, zero + xp.nan, zero, face.gradient)
    return staging.while_loop(go_on, phase, (first, zero + xp.inf, zero))[:2]


def _is_concave(objective: Objective, solution: Solution) -> Array:
    return solution.blocked_by < -(objective.eps**0.8)


def _left_if_concave(
    objective: Objective, point: Point, solution: Solution, face: Face, diagonal: Array
) -> Array:
    """A measure of the gradient if f is shown not to be convex, and otherwise all of f."""
    stationary = solution.energy * objective.eps**-0.25
    everything = xp.maximum(stationary, point.magnitude)
    if objective.is_convex:
        return everything
    direction = solution.direction if face.plane is None else face.plane.expand(solution.direction)
    is_refuted = convexity.is_refuted(objective, point, direction, solution.blocked_by, diagonal)
    return select(is_refuted, stationary, everything)


@light
def _phase(regulariser: Smooth, free: Any, diagonal: Array, least: float, count: Array) -> tuple:
    """The coordinates that a phase moves, and the curvature by which it measures their gradient."""
    unpenalised, unpenalised_only = regulariser.unpenalised, count % 2 == 1
    moving = unpenalised | ~unpenalised_only
    share = xp.where(unpenalised & ~unpenalised_only, 0.01 * 0.1**count, least)
    curvature = xp.maximum(regulariser.l2, share.astype(diagonal.dtype) * diagonal)
    return moving if free is None else moving & free, curvature


@light
def _error(regulariser: Smooth, w: Array, r: Array, free: Array, *bounds: Array) -> Array:
    return regulariser.gap_bound(w, xp.where(free, r, 0), *bounds)


@light
def _remainder(regulariser: Smooth, w: Array, face: Face, at: Iterate, *bounds: Array) -> Array:
    r, excess = regulariser.subgradient(w, face, at.step, at.gradient)
    return regulariser.gap_bound(w, r, *bounds) + xp.abs(dot(r, at.step)) + excess


@light
def _gain_against(l2: Array, diagonal: Array, slope: Array) -> Array:
    """The most that a slope in the diagonal's metric can gain, where there is any l2."""
    return slope**2 / 2 * xp.where(l2 > 0, diagonal / l2, 0).max()


@light
def _inflation(rows: Array, shares: Array) -> Array:
    """How many rows each of a sorted sample stands for, together with its repeats."""
    repeats = xp.searchsorted(rows, rows, side="right") - xp.searchsorted(rows, rows)
    return shares * repeats.astype(shares.dtype)
