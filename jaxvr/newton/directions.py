"""The line along which an epoch of the default method searches, for each kind of penalty."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jax import Array

from jaxvr import staging
from jaxvr.newton import (
    active_set,
    admm,
    conjugate_gradients,
    constrained_steps,
    faces,
    fista,
    model,
    vectors,
    working_set,
)
from jaxvr.newton.active_set import Subproblem
from jaxvr.newton.line_search import Line, ray, segment
from jaxvr.newton.objective import Hessian, Objective, Point
from jaxvr.newton.plan import Plan
from jaxvr.newton.regularisers import Face, Plane
from jaxvr.newton.secants import Secants
from jaxvr.penalties import Pieces
from jaxvr.products import dot
from jaxvr.staging import light, select, xp

_FISTA_WORK = 5e8  # FISTA on a factored P reads at most so many of its entries.
_EXACT_ROUNDS = 20  # An active-set method on the exact Hessian takes at most so many.
_GROUP_ROUNDS = 4


class Effort(NamedTuple):
    """How hard conjugate gradients try."""

    accuracy: Array  # They may leave this share of the squared gradient,
    products: Array  # and take at most so many products.

    @property
    def budget(self) -> Array:
        """A step that runs them several times may take so many products in all."""
        return 4 * self.products


class Epoch(NamedTuple):
    """What a direction is found from."""

    objective: Objective
    plan: Plan
    point: Point
    hessian: Hessian
    preconditioner: Any
    secants: Secants
    # From P, the free coordinates, the full gradient and a first move: the last move, and records.
    inner_steps: Callable[[Any, Array | None, Array, Array | None], tuple[Array, Any]]
    rounds: Array  # An active-set method takes so many costly ones, and the next epoch goes on.
    automatic: bool  # The user has not set the steps' size.

    @property
    def regulariser(self) -> Any:
        return self.objective.regulariser

    @property
    def diagonal(self) -> Array:
        return staging.fetch(self.preconditioner.diagonal)

    @property
    def subproblem(self) -> Subproblem:
        return Subproblem(self.point.w, self.point.grad, self.regulariser.pieces, self.diagonal)

    def along(self, direction: Array) -> Line:
        return ray(self.regulariser, self.point.w, self.point.grad, direction)

    def towards(self, end: Array) -> Line:
        return segment(self.regulariser, self.point.w, self.point.grad, end)

    def newton_step(self, face: Face, effort: Effort) -> tuple[Array, Array]:
        """The exact Hessian's step on a face by conjugate gradients, and the products taken."""
        on_face = model.on_face(
            self.objective, self.point, self.hessian, self.preconditioner, face, self.diagonal
        )
        confined = model.confined(on_face, face.free)
        gradient = vectors.masked(face.free, face.gradient)
        solution, _ = conjugate_gradients.solve(confined, gradient, *effort)
        return solution.kept.step, solution.products


class Proposal(NamedTuple):
    line: Line
    fallback: Callable[[], Line]  # This one surely descends.
    records: Any = None
    passes: Any = 0
    uses_preconditioner: Any = True  # If so, a new one may cure slow progress.


def smooth(epoch: Epoch) -> Proposal:
    """With l2 alone: the inner steps, corrected by the secants."""
    grad, alpha = epoch.secants.correct_gradient(epoch.point.grad)
    step, records = epoch.inner_steps(epoch.preconditioner, None, grad, None)

    def fallback() -> Line:
        ascent = epoch.preconditioner.precondition(epoch.hessian, epoch.point.grad, None)
        return epoch.along(vectors.scaled(ascent, -1))

    return Proposal(epoch.along(epoch.secants.correct_step(step, alpha)), fallback, records)


def exact_smooth(epoch: Epoch, effort: Effort) -> tuple[Line, Array]:
    step, products = epoch.newton_step(Face(epoch.point.grad), effort)
    return epoch.along(step), products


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
    end, products = _by_active_set(epoch, effort, epoch.subproblem, None)
    return epoch.towards(end), products


def by_prox(epoch: Epoch) -> Proposal:
    """With groups or any other penalty: the proximal Newton point, by FISTA."""
    point, whole = epoch.point, epoch.plan.is_factored and epoch.plan.is_whole
    matrix, limit = epoch.hessian, 200
    if whole:
        matrix = epoch.preconditioner
        limit = int(min(20_000, max(limit, _FISTA_WORK / point.w.size**2)))
    end, products = fista.minimise(
        matrix, epoch.regulariser, point.w, point.grad, epoch.diagonal, limit
    )
    line = epoch.towards(end)
    return Proposal(line, lambda: line, passes=0 if whole else products)


def exact_groups(epoch: Epoch, effort: Effort) -> tuple[Line, Array]:
    """Newton's step in the groups that are not 0, where their norms are smooth."""
    w, grad, regulariser = epoch.point.w, epoch.point.grad, epoch.regulariser
    face = regulariser.face(w, grad, epoch.diagonal)

    def attempt(carry: tuple) -> tuple:
        best, least, free, products, count, _ = carry
        step, more = epoch.newton_step(face._replace(free=free), effort)
        # Stopping groups at 0 finds them quickly, but may undo moves that cancel each other.
        stopped = epoch.towards(regulariser.on_face(w, step))
        end, curvature = regulariser.along(w, grad, step, epoch.hessian.product(step))
        straight, image = epoch.towards(end), epoch.hessian.product(stopped.direction)
        for line, curved in (stopped, vectors.dot(stopped.direction, image)), (straight, curvature):
            change = line.slope + curved / 2
            best, least = select(change < least, (line, change), (best, least))

        # Those that reach 0 almost at once spoil the step for the rest, which try again alone.
        free, has_shrunk = _still_free(free, w, regulariser.on_face(w, vectors.scaled(step, 0.1)))
        is_spoilt = has_shrunk & (least > 0.02 * vectors.dot(face.gradient, step))
        return best, least, free, products + more + 2, count + 1, is_spoilt

    zero = xp.zeros((), w.dtype)
    first = (epoch.towards(w), zero, face.free, zero, zero, zero == 0)
    last = staging.while_loop(lambda c: c[5] & (c[4] < _GROUP_ROUNDS), attempt, first)
    return last[0], last[3]


def exact_prox(epoch: Epoch, effort: Effort) -> tuple[Line, Array]:
    step = functools.partial(epoch.newton_step, effort=effort)
    most = xp.minimum(effort.budget, 600)
    end, products = admm.minimise(epoch.regulariser, epoch.point, epoch.hessian, step, most)
    return epoch.towards(end), products


def exact_ball(epoch: Epoch, effort: Effort) -> tuple[Line, Array]:
    step = functools.partial(epoch.newton_step, effort=effort)
    end, products = constrained_steps.in_ball(epoch.regulariser, epoch.point, epoch.diagonal, step)
    return epoch.towards(end), products


def exact_simplex(epoch: Epoch, effort: Effort) -> tuple[Line, Array]:
    minimise, simplex = functools.partial(_by_active_set, epoch, effort), epoch.regulariser
    end, products = constrained_steps.on_simplex(
        simplex, epoch.point, epoch.diagonal, minimise, effort.budget
    )
    return epoch.towards(end), products


def propose(epoch: Epoch) -> Proposal:
    return {"smooth": smooth, "piecewise": piecewise}.get(epoch.plan.step, by_prox)(epoch)


EXACT = {
    "smooth": exact_smooth,
    "piecewise": exact_piecewise,
    "groups": exact_groups,
    "ball": exact_ball,
    "simplex": exact_simplex,
    "prox": exact_prox,
}


def _by_active_set(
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
def _still_free(free: Array, w: Array, moved: Array) -> tuple[Array, Array]:
    """The free coordinates that a move does not bring to 0, and whether it brings any."""
    stopped = free & (moved == 0) & (w != 0)
    return free & ~stopped, stopped.any()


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
