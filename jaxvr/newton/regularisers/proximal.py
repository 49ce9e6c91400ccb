"""Any other penalty, through its proximal step."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxvr import tree
from jaxvr.newton.coordinates import Coordinates
from jaxvr.newton.regularisers.smooth import Face, Smooth
from jaxvr.problems.regulariser import penalty_prox, penalty_value
from jaxvr.products import dot
from jaxvr.staging import light, stage
from jaxvr.tree import pytree


@pytree
class Proximal(Smooth):
    """A penalty of which only `value` and `prox` are known."""

    penalty: Any
    coordinates: Coordinates

    structure = "prox"

    @stage
    def value(self, w: Array) -> Array:
        return jnp.asarray(penalty_value(self.penalty, self.coordinates.penalised(w)), w.dtype)

    @stage
    def covered(self, w: Array) -> Array:
        """Whether the penalty sees each coordinate."""
        ones = self.coordinates.penalised(jnp.ones_like(w))
        return self.coordinates.with_penalised(jnp.zeros_like(w), ones) > 0

    @stage
    def split(self, v: Array, step: Array) -> tuple[Array, Array]:
        """Where the proximal step from v lands, and a subgradient there."""
        landed = self.prox(v, step)
        return landed, (v - landed) / step

    @stage
    def tangent(self, w: Array, grad: Array) -> tuple[Array, Array]:
        """The slope of a plane below the penalty, and how far below it is at w."""
        step = 0.1 * self._unit_step(w, grad)
        landed, slope = self.split(w - step * grad, step)
        return slope, jnp.maximum(dot(slope, landed - w) - self.rise(w, landed), 0)

    @stage
    def face(self, w: Array, grad: Array, diagonal: Array) -> Face:
        # A plane leaves f free to fall along the Hessian's null space. In a bounded set Frank and
        # Wolfe's gap does not, but it is small only very near the minimum.
        (slope, excess), covered = self.tangent(w, grad), self.covered(w)
        size, eps = dot(jnp.abs(slope), jnp.abs(w)), jnp.finfo(w.dtype).eps
        held = covered & (self._linear_gap(w, grad) < max(30 * eps, 1e-8) * size)
        gradient = jnp.where(held, grad, grad + slope)
        return Face(gradient, ~held, excess=excess)

    @light
    def product(self, w: Array, face: Face, v: Array) -> Array | None:
        return None if face.curvature is None else face.curvature * v

    @stage
    def subgradient(self, w: Array, face: Face, step: Any, gradient: Array) -> tuple[Array, Any]:
        excess = jnp.where(face.free.all(), face.excess, self._linear_gap(w, gradient))
        return jnp.where(face.free, gradient, 0), excess

    def _unit_step(self, w: Array, grad: Array) -> Array:
        step = tree.norm(self.coordinates.penalised(w))
        step /= tree.norm(self.coordinates.penalised(grad))
        return jnp.where((step > 0) & jnp.isfinite(step), step, 1).astype(w.dtype)

    def _linear_gap(self, w: Array, grad: Array) -> Array:
        """The most that the penalty plus a linear function can fall, by an all but endless step."""
        eps, grad = jnp.finfo(w.dtype).eps, jnp.where(self.covered(w), grad, 0)
        step = self._unit_step(w, grad) / eps**2
        landed = self.prox(w - step * grad, step)
        gap = dot(grad, w - landed) - self.rise(w, landed)
        gap = jnp.abs(gap) + 2 * eps * dot(jnp.abs(grad), jnp.abs(w))
        return jnp.where(jnp.isnan(gap), jnp.inf, gap)

    def metric(self, diagonal: Array) -> Array:
        part = self.coordinates.penalised(diagonal)
        largest = jax.tree.reduce(jnp.maximum, jax.tree.map(jnp.max, part))
        pooled = jax.tree.map(lambda leaf: jnp.full_like(leaf, largest), part)
        return self.coordinates.with_penalised(diagonal, pooled)

    def prox(self, v: Array, steps: Array) -> Array:
        step = steps.ravel()[-1] if steps.ndim else steps
        landed = penalty_prox(self.penalty, self.coordinates.penalised(v), step)
        return self.coordinates.with_penalised(v, landed)
