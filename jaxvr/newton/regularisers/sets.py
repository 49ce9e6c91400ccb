"""A ball and a simplex. Each has one constraint beyond bounds, which a multiplier takes away."""

import numpy as np
from jax import Array

from jaxvr import staging
from jaxvr.newton.regularisers.piecewise import Piecewise
from jaxvr.newton.regularisers.proximal import Proximal
from jaxvr.newton.regularisers.smooth import Face, Plane, Smooth, quadratic_gains
from jaxvr.penalties import Pieces
from jaxvr.products import dot
from jaxvr.staging import light, xp
from jaxvr.tree import pytree

_RIM = 1e-3  # A point so near the edge may be on it, but for its rounding to float32.


@pytree
class Ball(Proximal):
    """‖w‖ ≤ size. For any μ ≥ 0, f + μ(‖w‖² − size²)/2 is a smooth lower bound on f."""

    size: Array
    members: Array  # This is 1 for each coordinate that the constraint sees, and else 0.

    structure = "ball"
    subgradient = Smooth.subgradient

    @light
    def multiplier(self, w: Array, grad: Array, diagonal: Array) -> Array:
        """The μ that leaves the least gradient; 0 if w is well inside."""
        normal = self.members * w
        best = -dot(grad, normal / diagonal) / dot(normal, normal / diagonal)
        on_edge = dot(normal, normal) > self.size**2 * (1 - _RIM)
        return xp.where(on_edge & (best > 0), best, 0 * self.size)

    @light
    def face(self, w: Array, grad: Array, diagonal: Array) -> Face:
        return self.face_for(self.multiplier(w, grad, diagonal), w, grad)

    @light
    def face_for(self, mu: Array, w: Array, grad: Array) -> Face:
        slack = xp.abs(self.size**2 - dot(w, self.members * w)) / 2
        return Face(grad + mu * self.members * w, w == w, mu * self.members, mu * slack)

    def gap_bound(self, w: Array, r: Array, curvature: Array, room: Array) -> Array:
        gains = quadratic_gains(r, curvature)
        across = 2 * self.size * xp.sqrt(dot(r, self.members * r))
        return xp.fmin(gains.sum(), across + xp.where(self.members > 0, 0, gains).sum())


@pytree
class Simplex(Proximal):
    """w ≥ 0 and Σw = size. Once one coordinate makes up the sum, only bounds are left."""

    size: Array
    members: Array

    structure = "simplex"

    @property
    def bounds(self) -> Piecewise:
        """The upper ones never bind, but they limit what a coordinate can gain."""
        zeros, free = 0 * self.members, self.members == 0
        lower, upper = xp.where(free, -np.inf, zeros), xp.where(free, np.inf, 2 * self.size)
        return Piecewise(self.l2, Pieces(zeros, lower, upper))

    @light
    def plane(self, w: Array, grad: Array, diagonal: Array) -> Plane:
        """The pivot will have much to give, and has a curvature that swamps no other's."""
        # On a diagonal Hessian the minimum would be max(0, level − μ)/diagonal.
        softness = self.members / diagonal
        levels = xp.where(self.members > 0, diagonal * w - grad, -np.inf)
        excess = xp.maximum(levels - self._multiplier(levels, softness), 0)
        scores = xp.where(excess.any(), excess * softness * xp.sqrt(softness), levels)
        return self._plane(scores)

    @light
    def plane_at(self, w: Array, diagonal: Array) -> Plane:
        """The same, where w is known to be near the minimum."""
        return self._plane(xp.where(self.members > 0, w / xp.sqrt(diagonal), -np.inf))

    @light
    def face(self, w: Array, grad: Array, diagonal: Array) -> Face:
        plane = self.plane(w, grad, diagonal)
        reduced, free, *_ = self.bounds.face(w, plane.reduce(grad), diagonal)
        excess = xp.abs((self.size - dot(self.members, w)) * xp.where(plane.pivot, grad, 0).sum())
        return Face(reduced, free & ~plane.pivot, None, excess, plane)

    @light
    def subgradient(
        self, w: Array, face: Face, step: Array, gradient: Array
    ) -> tuple[Array, Array]:
        return self.bounds.subgradient(w, face, step, gradient)

    def gap_bound(self, w: Array, r: Array, curvature: Array, room: Array) -> Array:
        return self.bounds.gap_bound(w, r, curvature, room)

    def metric(self, diagonal: Array) -> Array:
        return diagonal

    def prox(self, v: Array, steps: Array) -> Array:
        """The projection with a step for each coordinate, whatever their scales."""
        softness = self.members * steps
        levels = xp.where(self.members > 0, v / steps, -np.inf)
        # Levels can dwarf the simplex, and then one subtraction leaves only rounding.
        levels = staging.repeat(3, lambda old: old - self._multiplier(old, softness), levels)
        landed = softness * xp.maximum(levels, 0)
        return xp.where(self.members > 0, landed * (self.size / landed.sum()), v)

    def _multiplier(self, levels: Array, softness: Array) -> Array:
        """The μ at which Σ softness·max(0, level − μ) is the size."""
        order = xp.argsort(-levels.ravel())
        amounts = xp.where(softness > 0, softness * levels, 0).ravel()[order]
        return ((xp.cumsum(amounts) - self.size) / xp.cumsum(softness.ravel()[order])).max()

    def _plane(self, scores: Array) -> Plane:
        places = xp.arange(self.members.size).reshape(self.members.shape)
        return Plane(self.members, places == scores.argmax())
