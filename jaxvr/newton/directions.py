"""The line along which an epoch of the default method searches, for each kind of penalty."""

import functools

from jax import Array

from jaxvr import staging
from jaxvr.newton import (
    admm,
    constrained_steps,
    fista,
    vectors,
)
from jaxvr.newton.epoch import Effort, Epoch, Proposal
from jaxvr.newton.line_search import Line
from jaxvr.newton.piecewise_steps import by_active_set, exact_piecewise, piecewise
from jaxvr.newton.regularisers import Face
from jaxvr.staging import light, select, xp

_FISTA_WORK = 5e8  # FISTA on a factored P reads at most so many of its entries.
_GROUP_ROUNDS = 4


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
    minimise, simplex = functools.partial(by_active_set, epoch, effort), epoch.regulariser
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


@light
def _still_free(free: Array, w: Array, moved: Array) -> tuple[Array, Array]:
    """The free coordinates that a move does not bring to 0, and whether it brings any."""
    stopped = free & (moved == 0) & (w != 0)
    return free & ~stopped, stopped.any()
