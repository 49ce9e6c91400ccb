"""The group lasso, which is smooth in each group that is not 0."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxvr.newton import faces
from jaxvr.newton.regularisers.piecewise import Piecewise, either_bound
from jaxvr.newton.regularisers.smooth import Face, Smooth, quadratic_gains
from jaxvr.products import dot
from jaxvr.staging import stage
from jaxvr.tree import pytree


@pytree
class Groups(Piecewise):
    """l1‖w‖₁ + Σ strength·‖w_g‖. What no group holds is in a last one, of strength 0."""

    labels: Array
    strengths: Array

    structure = "groups"
    least_subgradient = Smooth.least_subgradient

    @property
    def unpenalised(self) -> Array:
        return super().unpenalised & (self.strengths[self.labels] == 0)

    @property
    def steepest(self) -> Array:
        return self.pieces.l1 + self.strengths[self.labels]

    @stage
    def value(self, w: Array) -> Array:
        return super().value(w) + dot(self.strengths, jnp.sqrt(self._sums(w**2)))

    @stage
    def rise(self, old: Array, new: Array) -> Array:
        both = jnp.sqrt(self._sums(old**2)) + jnp.sqrt(self._sums(new**2))
        changes = _ratio(self._sums((new - old) * (new + old)), both)
        return super().rise(old, new) + dot(self.strengths, changes)

    @stage
    def face(self, w: Array, grad: Array, diagonal: Array) -> Face:
        strength, norm = self.strengths[self.labels], self._norms(w)
        curvature = _ratio(strength, norm)
        face = super().face(w, grad + curvature * w, diagonal)
        return Face(face.gradient, face.free & ((norm > 0) | (strength == 0)), curvature)

    @stage
    def product(self, w: Array, face: Face, v: Array) -> Array:
        unit = _ratio(w, self._norms(w))
        return face.curvature * (v - unit * self._sums(unit * v)[self.labels])

    @stage
    def subgradient(self, w: Array, face: Face, step: Any, gradient: Array) -> tuple[Array, Any]:
        strength, norm = self.strengths[self.labels], self._norms(w)
        r, _ = super().subgradient(w, face, step, gradient)
        r = jnp.where(norm > 0, r, r * jnp.maximum(0, 1 - _ratio(strength, self._norms(r))))

        # The step turns each group's subgradient along a tangent, which leaves the ball.
        turn = self.product(w, face, step + 0 * w)
        squares = _ratio(self._sums(turn**2), self.strengths**2)
        shrink = squares / (1 + squares + jnp.sqrt(1 + squares))  # It is 1 − 1/√(1 + squares).
        r -= shrink[self.labels] * (face.curvature * w + turn)
        return r, dot(self.strengths * shrink, jnp.sqrt(self._sums(w**2)))

    @stage
    def gap_bound(self, w: Array, r: Array, curvature: Array, room: Array) -> Array:
        ratio = _ratio(jnp.sqrt(self._sums(r**2)), self.strengths).max()
        gains, covered = quadratic_gains(r, curvature), self.strengths[self.labels] > 0
        by_groups = either_bound(gains, covered, jnp.abs(r * w), ratio, room)
        return jnp.fmin(by_groups, super().gap_bound(w, r, curvature, room))

    @stage
    def on_face(self, w: Array, step: Array) -> Array:
        """w + step, with 0 for each coordinate or group that passes through 0."""
        moved = faces.orthant(w, self.pieces).clip(w + step)
        reverses = (self._sums(moved * w) < 0) & (self.strengths > 0)
        return jnp.where(reverses[self.labels], 0, moved)

    @stage
    def along(self, w: Array, grad: Array, step: Array, image: Array) -> tuple[Array, Array]:
        """The model's minimum x from w to w + step, and (x − w)ᵀH(x − w). `image` is H·step."""

        def bisect(_: int, ends: Array) -> Array:
            x = w + (t := ends.mean()) * step
            slopes = self.pieces.l1 * jnp.sign(x)
            slopes += self.strengths[self.labels] * _ratio(x, self._norms(x))
            return ends.at[(dot(step, grad + t * image + slopes) >= 0).astype(int)].set(t)

        length = lax.fori_loop(0, 64, bisect, jnp.array([0, 1], w.dtype))[1]
        x = w + length * step
        x = jnp.where(jnp.abs(x) <= 8 * jnp.finfo(w.dtype).eps * jnp.abs(w), 0, x)
        return x, length**2 * dot(step, image)

    def metric(self, diagonal: Array) -> Array:
        """A diagonal, no less than this, whose inverse is a step that `prox` can take."""
        return diagonal

    def prox(self, v: Array, steps: Array) -> Array:
        """The proximal step with a length for each coordinate, whatever their scales."""
        thresholds = steps * self.pieces.l1
        v, poles = v - jnp.clip(v, -thresholds, thresholds), steps * self.strengths[self.labels]

        # A group's new norm η solves Σ v²/(η + pole)² = 1. As in a trust region, Newton's method
        # on the inverse square root of that sum rises to η from below.
        def improve(carry: tuple) -> tuple:
            norms, _, count = carry
            shifted = norms[self.labels] + poles
            terms = _ratio(v, shifted) ** 2
            total = self._sums(terms)
            rise = _ratio(total * (jnp.sqrt(total) - 1), self._sums(_ratio(terms, shifted)))
            rise = jnp.maximum(rise, 0)
            return norms + rise, (rise > jnp.finfo(v.dtype).eps ** 0.6 * norms).any(), count + 1

        start = (jnp.zeros_like(self.strengths), jnp.array(True), 0)
        norms = lax.while_loop(lambda c: c[1] & (c[2] < 100), improve, start)[0][self.labels]
        return jnp.where(poles > 0, v * _ratio(norms, norms + poles), v)

    def _sums(self, x: Array) -> Array:
        return jax.ops.segment_sum(x.ravel(), self.labels.ravel(), len(self.strengths))

    def _norms(self, x: Array) -> Array:
        return jnp.sqrt(self._sums(x**2))[self.labels]


def _ratio(x: Array, y: Array) -> Array:
    return jnp.where(y > 0, x / y, 0)
