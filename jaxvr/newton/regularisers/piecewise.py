"""l1 and bounds, which are linear between their breakpoints."""

from typing import Any

import numpy as np
from jax import Array

from jaxvr.newton import faces
from jaxvr.newton.regularisers.smooth import Face, Smooth, quadratic_gains
from jaxvr.penalties import Pieces
from jaxvr.staging import light, xp
from jaxvr.tree import pytree


@pytree
class Piecewise(Smooth):
    """l1‖w‖₁, within bounds."""

    pieces: Pieces

    structure = "piecewise"

    @property
    def unpenalised(self) -> Array:
        return (self.l2 == 0) & (self.pieces.l1 == 0)

    @property
    def steepest(self) -> Array:
        return self.pieces.l1

    def value(self, w: Array) -> Array:
        return (self.pieces.l1 * xp.abs(w)).sum()

    @light
    def by_output(self, w: Array) -> Array:
        return super().by_output(w) + (self.pieces.l1 * xp.abs(w)).sum(axis=1)

    def rise(self, old: Array, new: Array) -> Array:
        return (self.pieces.l1 * (xp.abs(new) - xp.abs(old))).sum()  # It keeps its digits.

    @light
    def face(self, w: Array, grad: Array, diagonal: Array) -> Face:
        own, snapped = faces.orthant(w, self.pieces), self._snapped(w)
        held = (snapped != w) & (faces.least_subgradient(grad, snapped, self.pieces) == 0)
        # Where Newton's step would pass a bound, the distance to that bound limits the gain.
        slope = grad + own.slope
        held |= xp.abs(slope) > diagonal * self._to_bound(w, slope)
        free = own.free & ~held
        return Face(xp.where(free, slope, grad), free)

    @light
    def subgradient(self, w: Array, face: Face, step: Any, gradient: Array) -> tuple[Array, Any]:
        pinned = faces.least_subgradient(gradient, self._snapped(w), self.pieces)
        return xp.where(face.free, gradient, pinned), face.excess

    def least_subgradient(self, w: Array, grad: Array, diagonal: Any) -> tuple[Array, Any]:
        return faces.least_subgradient(grad, self._snapped(w), self.pieces), 0

    def gap_bound(self, w: Array, r: Array, curvature: Array, room: Array) -> Array:
        l1 = self.pieces.l1
        gains = xp.fmin(quadratic_gains(r, curvature), xp.abs(r * self._to_bound(w, r)))
        ratio = xp.where(l1 > 0, xp.abs(r) / l1, 0).max()
        return either_bound(gains, l1 > 0, xp.abs(r * w), ratio, room)

    def _to_bound(self, w: Array, slope: Array) -> Array:
        """How far each coordinate can go downhill."""
        return xp.where(slope > 0, w - self.pieces.lower, self.pieces.upper - w)

    def _snapped(self, w: Array) -> Array:
        """w on the breakpoints that it misses only by rounding, as a mean of iterates may."""
        (l1, lower, upper), eps = self.pieces, np.finfo(w.dtype).eps
        terms, slack = l1 * xp.abs(w), 4 * eps * xp.abs(w) + eps**3
        negligible = (terms > 0) & (terms < eps * terms.sum())
        for bound in (lower, upper):
            w = xp.where(xp.abs(w - bound) <= slack, bound, w)
        return xp.where(negligible, 0, w)


def either_bound(gains: Array, covered: Array, products: Array, ratio: Any, room: Any) -> Array:
    """Where a norm covers the coordinates, |rᵀw*| is at most `ratio` times the norm's value."""
    by_norm = xp.where(covered, products, gains).sum() + xp.where(ratio == 0, 0, ratio * room)
    return xp.fmin(gains.sum(), by_norm)
