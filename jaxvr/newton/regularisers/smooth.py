"""The l2 term, and the interface that the other regularisers share.

Each bounds the gap from a subgradient r, since f* ≥ f(w) + rᵀ(w* − w) + (l2/2)‖w* − w‖².
"""

from typing import Any, NamedTuple

from jax import Array

from jaxvr.products import dot
from jaxvr.staging import light, xp
from jaxvr.tree import pytree


class Plane(NamedTuple):
    """Steps that keep the members' sum, because one of them, the pivot, makes up for the others."""

    members: Array
    pivot: Array

    @light
    def expand(self, step: Array) -> Array:
        others = xp.where(self.pivot, 0, step)
        return xp.where(self.pivot, -dot(self.members, others), others)

    @light
    def reduce(self, grad: Array) -> Array:
        return grad - self.members * xp.where(self.pivot, grad, 0).sum()


class Face(NamedTuple):
    """The coordinates in which f is smooth at a point, and its derivatives there."""

    gradient: Array  # It includes the penalty's, in the free coordinates.
    free: Any = None  # None stands for all.
    curvature: Any = None  # This bounds the diagonal of the penalty's Hessian.
    excess: Any = 0  # By this much the tangent plane may lie below the penalty at the point.
    plane: Any = None  # If there is one, the gradient and steps leave its pivot out.


@pytree
class Smooth:
    """(l2/2)‖w‖² alone."""

    l2: Array

    structure = "smooth"

    @property
    def unpenalised(self) -> Array:
        return self.l2 == 0

    @property
    def steepest(self) -> Any:
        """The most slope that a norm has in each coordinate."""
        return 0

    def value(self, w: Array) -> Any:
        """The part of the penalty that is not smooth."""
        return 0

    @light
    def total(self, w: Array) -> Array:
        return dot(self.l2 * w, w) / 2 + self.value(w)

    @light
    def by_output(self, w: Array) -> Array:
        """Each output's part of `total`, for a penalty that acts on each coordinate alone."""
        return (self.l2 * w * w).sum(axis=1) / 2

    @light
    def faint(self, w: Array, slope: Array, diagonal: Array) -> Array:
        """The part of `total` whose slopes are below this, in the metric of the diagonal."""
        least, size = slope * xp.sqrt(diagonal), xp.abs(w)
        of_norms = xp.where(self.steepest < least, self.steepest * size, 0)
        return (of_norms + xp.where(self.l2 * size < least, self.l2 * size**2 / 2, 0)).sum()

    @light
    def is_weak(self, diagonal: Array, eps: float, first: int) -> Array:
        """Whether any coordinate from `first` on has no penalty, or an l2 that rounding hides."""
        weak = self.unpenalised | ((self.l2 > 0) & (self.l2 < eps * diagonal))
        return (weak & (xp.arange(self.l2.shape[1]) >= first)[None]).any()

    def rise(self, old: Array, new: Array) -> Any:
        """The change in `value`."""
        return self.value(new) - self.value(old)

    def face(self, w: Array, grad: Array, diagonal: Any) -> Face:
        """`diagonal` is the Hessian's, or anything positive."""
        return Face(grad)

    def product(self, w: Array, face: Face, v: Array) -> Array | None:
        """The Hessian of `value` on the face, times v; None if it is 0."""
        return None

    def subgradient(self, w: Array, face: Face, step: Any, gradient: Array) -> tuple[Array, Any]:
        """A subgradient and its excess, from the quadratic model's gradient after a step."""
        return gradient, face.excess

    def least_subgradient(self, w: Array, grad: Array, diagonal: Any) -> tuple[Array, Any]:
        """A small subgradient of f at w, and its excess."""
        face = self.face(w, grad, diagonal)
        return self.subgradient(w, face, xp.zeros((), w.dtype), face.gradient)

    @light
    def first_order_gap(
        self, w: Array, grad: Array, diagonal: Any, room: Array
    ) -> tuple[Array, Array]:
        """That subgradient, and the bound on the gap that it gives by itself: a duality gap."""
        r, excess = self.least_subgradient(w, grad, diagonal)
        return r, self.gap_bound(w, r, self.l2, room) + excess

    def gap_bound(self, w: Array, r: Array, curvature: Array, room: Array) -> Array:
        """The most that f can fall, if its Hessian is at least diag(curvature).

        `room` is f minus a lower bound on the loss, and so bounds the penalty at the minimum.
        """
        return quadratic_gains(r, curvature).sum()


def quadratic_gains(r: Array, curvature: Array) -> Array:
    return xp.where(r == 0, 0, r * (r / curvature)) / 2
