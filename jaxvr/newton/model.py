"""The objective's quadratic model on a face, with what rounding can and cannot resolve in it."""

from jax import Array

from jaxvr.newton.conjugate_gradients import Quadratic
from jaxvr.newton.objective import Hessian, Objective, Point
from jaxvr.newton.preconditioners import Preconditioner
from jaxvr.newton.regularisers import Face, Plane
from jaxvr.newton.vectors import add, masked
from jaxvr.products import dot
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
    free = face.free if face.plane is None else face.free | face.plane.pivot
    if free is not None:
        preconditioner = preconditioner.restrict(free, face.curvature)

    def product(v: Array) -> Array:
        image, of_penalty = hessian.product(v), objective.regulariser.product(point.w, face, v)
        return image if of_penalty is None else add(image, of_penalty)

    # Outputs share a diagonal, beside which one's rounding can look like a curvature.
    is_sharp = objective.shape.outputs == 1 and not objective.is_single
    quadratic = Quadratic(
        product,
        lambda r: preconditioner.precondition(hessian, r, free),
        objective.uncentred(diagonal, point),
        objective.regulariser.l2,
        # Columns that differ by a smaller share than eps^0.8 count as the same.
        least_curvature=objective.eps**1.6,
        null_curvature=objective.eps ** (1.8 if is_sharp else 1.6),
        least_slope=_GRADIENT_ERROR * objective.eps * xp.sqrt(point.dispersion),
        # In a softmax of the user's own, a shift of all classes cancels only to rounding.
        noisy_curvature=16 * objective.eps * (objective.shape.layout == "general" and is_sharp),
    )
    return quadratic if face.plane is None else _in_plane(quadratic, face.plane)


def confined(quadratic: Quadratic, free: Array | None) -> Quadratic:
    """The model whose gradient stays 0 outside the free coordinates."""
    return quadratic._replace(product=lambda v: masked(free, quadratic.product(v)))


def _in_plane(whole: Quadratic, plane: Plane) -> Quadratic:
    across = whole.precondition(plane.members)
    return whole._replace(
        product=lambda v: plane.reduce(whole.product(plane.expand(v))),
        precondition=lambda r: _projected(plane, whole.precondition(r), across),
    )


@light
def _projected(plane: Plane, step: Array, across: Array) -> Array:
    """The nearest step in P's norm that keeps the sum, from `across` = P⁻¹·members."""
    share = dot(plane.members, step) / dot(plane.members, across)
    return xp.where(plane.pivot, 0, step - share * across)
