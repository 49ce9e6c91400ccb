"""An epoch's direction with l1 or bounds: find a face, and step on it as if f were smooth."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax import Array

from jaxvr import staging
from jaxvr.newton import (
    active_set,
    faces,
    vectors,
    working_set,
)
from jaxvr.newton.active_set import Subproblem
from jaxvr.newton.epoch import Effort, Epoch, Proposal
from jaxvr.newton.line_search import Line
from jaxvr.newton.regularisers import Face, Plane
from jaxvr.newton.secants import Secants
from jaxvr.penalties import Pieces
from jaxvr.products import dot
from jaxvr.staging import light, select, xp

_EXACT_ROUNDS = 20  # An active-set method on the exact Hessian takes at most so many.


def piecewise(epoch: Epoch) -> Proposal:
    plan, P = epoch.plan, epoch.preconditioner
    if not (plan.deferred and plan.has_factors):
        return (_on_proximal_face if plan.is_factored else _on_opened_face)(epoch)

    # P is a diagonal until it is built, and each has its own way to the face.
    def by(propose: Callable[[Epoch], Proposal], part: Any) -> tuple:
        found = propose(epoch._replace(preconditioner=part))
        return found.line, found.fallback(), xp.asarray(found.uses_preconditioner)

    still = epoch.towards(epoch.point.w)
    found = staging.cond(P.built, lambda: by(_on_proximal_face, P.costly), (still, still, P.built))
    line, safe, uses_P = staging.cond(~P.built, lambda: by(_on_opened_face, P.cheap), found)
    return Proposal(line, lambda: safe, uses_preconditioner=uses_P)


def exact_piecewise(epoch: Epoch, effort: Effort) -> tuple[Line, Array]:
    end, products = by_active_set(epoch, effort, epoch.subproblem, None)
    return epoch.towards(end), products


def by_active_set(
    epoch: Epoch, effort: Effort, problem: Subproblem, plane: Plane | None
) -> tuple[Array, Array]:
    """The active-set method on the exact Hessian: its point, and the products taken."""
    shape = epoch.point.w.shape

    def solve(free: Array, right: Array) -> tuple[Array, Array]:
        face = Face(_shaped(right, shape), _shaped(free, shape), plane=plane)
        step, products = epoch.newton_step(face, effort)
        ascent = _shaped(vectors.scaled(step, -1), right.shape)
        return ascent, products / effort.budget + 1 / _EXACT_ROUNDS

    def times(v: Array) -> Array:
        if plane is None:
            return _shaped(epoch.hessian.product(_shaped(v, shape)), v.shape)
        image = epoch.hessian.product(plane.expand(_shaped(v, shape)))
        return _shaped(plane.reduce(image), v.shape)

    w, spent = active_set.minimise(_in_rows(problem, 1), times, solve)
    return _shaped(w, shape), spent * effort.budget


def _on_proximal_face(epoch: Epoch) -> Proposal:
    """With a factored P: smooth steps on the face of P's proximal Newton point."""
    plan, w, P = epoch.plan, epoch.point.w, epoch.preconditioner
    in_blocks = _in_rows(epoch.subproblem, len(P.matrix))
    safe = _shaped(active_set.minimise_dense(in_blocks, P.matrix, epoch.rounds), w.shape)
    if plan.is_newton and epoch.automatic and not plan.batches:
        line = epoch.towards(safe)
        return Proposal(line, lambda: line)

    face, grad, off_face = _face_of(safe, w, epoch.point.grad, epoch.regulariser.pieces)
    restricted = P.restrict(face.free, None)
    # What Newton's step on the face leaves of the way to `safe` is the jump onto the face.
    jump = _jump(safe, w, restricted.precondition(epoch.hessian, grad, face.free), off_face)
    if plan.batches and len(w) == 1:  # Here the secants were found to slow SVRG down.
        step, records = epoch.inner_steps(restricted, face.free, grad, jump)
    else:
        step, records = _corrected(
            epoch, epoch.secants.forget(off_face), restricted, face, grad, jump
        )

    # Where P is ill-conditioned, clipping undoes moves that cancel each other.
    clipped, way = _clipped(face, w, step, safe)
    end = _nearest_between(clipped, safe, w, step, P.product(way))
    return Proposal(epoch.towards(end), lambda: epoch.towards(safe), records)


def _on_opened_face(epoch: Epoch) -> Proposal:
    """With any other P: smooth steps on the point's own face.

    That opens where the gradient leads off a breakpoint, as in Andrew and Gao's OWL-QN (2007).
    While few coordinates are free, Newton's step on a working set is far better.
    """
    w, subproblem = epoch.point.w, epoch.subproblem
    end, few = w, xp.zeros((), bool)
    if epoch.automatic and epoch.plan.working_sets:
        sizes = epoch.plan.working_sets
        end, few = working_set.minimise(subproblem, epoch.hessian, sizes, 3 * epoch.rounds)

    def quasi_newton() -> tuple[Array, Any]:
        face, grad = _opened_face(subproblem)
        restricted = epoch.preconditioner.restrict(face.free, None)
        step, records = _corrected(epoch, epoch.secants, restricted, face, grad, None)
        return _clipped(face, w, step, w)[0], records

    if epoch.automatic and epoch.plan.working_sets:
        end, records = staging.cond(~few, lambda: quasi_newton()[0], end), None
    else:
        end, records = quasi_newton()
    return Proposal(
        epoch.towards(end), lambda: epoch.towards(_jacobi_point(subproblem)), records, 0, ~few
    )


def _corrected(
    epoch: Epoch, secants: Secants, P: Any, face: faces.Orthant, grad: Array, first: Array | None
) -> tuple[Array, Any]:
    """The inner steps on a face, corrected by the secants."""
    secants = secants.restrict(face.free)
    grad, alpha = secants.correct_gradient(grad)
    step, records = epoch.inner_steps(P, face.free, grad, first)
    return secants.correct_step(step, alpha), records


@functools.partial(light, static_argnums=1)
def _shaped(v: Array, shape: tuple[int, ...]) -> Array:
    return v.reshape(shape)


@functools.partial(light, static_argnums=1)
def _in_rows(problem: Subproblem, rows: int) -> Subproblem:
    shape = problem.start.shape
    return jax.tree.map(lambda a: xp.broadcast_to(a, shape).reshape(rows, -1), problem)


@light
def _face_of(end: Array, w: Array, grad: Array, pieces: Pieces) -> tuple:
    """The face of `end`, the gradient on it at w, and whether w lies off it."""
    face = faces.orthant(end, pieces)
    return face, xp.where(face.free, grad + face.slope, 0), (face.clip(w) != w).any()


@light
def _opened_face(problem: Subproblem) -> tuple[faces.Orthant, Array]:
    least = faces.least_subgradient(problem.grad, problem.start, problem.pieces)
    return faces.orthant(problem.start, problem.pieces, least), least


@light
def _jacobi_point(problem: Subproblem) -> Array:
    face, least = _opened_face(problem)
    return face.clip(problem.start - least / problem.diagonal)


@light
def _jump(safe: Array, w: Array, ascent: Array, off_face: Array) -> Array:
    return xp.where(off_face, safe - w + ascent, 0)


@light
def _clipped(face: faces.Orthant, w: Array, step: Array, other: Array) -> tuple[Array, Array]:
    """Where the step ends on the face, and the way from there to another point."""
    clipped = face.clip(w + step)
    return clipped, other - clipped


@light
def _nearest_between(start: Array, end: Array, w: Array, step: Array, image: Array) -> Array:
    """The point of a segment that is nearest to w + step in P's norm, given P·(end − start)."""
    share = dot(w + step - start, image) / dot(end - start, image)
    return select(share < 1, select(share > 0, start + share * (end - start), start), end)
