"""The objective's quadratic model on a face, with what rounding can and cannot resolve in it."""

from jax import Array

from jaxvr.newton.conjugate_gradients import Quadratic
from jaxvr.newton.objective import Hessian, Objective, Point
from jaxvr.newton.preconditioners import Preconditioner
from jaxvr.newton.regularisers import Face
from jaxvr.staging import light, xp

_GRADIENT_ERROR = 16  # A sum over the rows is taken to be exact to so many roundings of one term.


def on_face(
    objective: Objective,
    point: Point,
    hessian: Hessian,
    preconditioner: Preconditioner,
    face: Face,
    diagonal: Array,
) -> Quadratic:
    """The model in the face's free coordinates. `diagonal` is the Hessian's."""
    if face.free is not None:
        preconditioner = preconditioner.restrict(face.free, face.curvature)

    def product(v: Array) -> Array:
        of_penalty = objective.regulariser.product(point.w, face, v)
        return hessian.product(v) if of_penalty is None else _add(hessian.product(v), of_penalty)

    return Quadratic(
        product,
        lambda r: preconditioner.precondition(hessian, r, face.free),
        objective.uncentred(diagonal, point),
        # Columns that differ by a smaller share than eps^0.8 count as the same.
        least_curvature=objective.eps**1.6,
        least_slope=_GRADIENT_ERROR * objective.eps * xp.sqrt(point.dispersion),
    )


def confined(quadratic: Quadratic, free: Array | None) -> Quadratic:
    """The model whose gradient stays 0 outside the free coordinates."""
    return quadratic._replace(product=lambda v: masked(free, quadratic.product(v)))


@light
def masked(free: Array | None, v: Array) -> Array:
    return v if free is None else xp.where(free, v, 0)


@light
def _add(x: Array, y: Array) -> Array:
    return x + y
