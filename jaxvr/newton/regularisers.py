"""A problem's penalties in flat coordinates, with a class for each structure that they declare.

Each bounds the gap from a subgradient r, since f* ≥ f(w) + rᵀ(w* − w) + (l2/2)‖w* − w‖².
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxvr import staging, tree
from jaxvr.newton import faces
from jaxvr.newton.coordinates import Coordinates
from jaxvr.penalties import Box, GroupLasso, Pieces
from jaxvr.problems.regulariser import Regulariser
from jaxvr.products import dot
from jaxvr.staging import light, stage, xp
from jaxvr.tree import pytree


class Face(NamedTuple):
    """The coordinates in which f is smooth at a point, and its derivatives there."""

    gradient: Array  # It includes the penalty's, in the free coordinates.
    free: Any = None  # None stands for all.
    curvature: Any = None  # This bounds the diagonal of the penalty's Hessian.
    excess: Any = 0  # By this much the tangent plane may lie below the penalty at the point.


@pytree
class Smooth:
    """(l2/2)‖w‖² alone."""

    l2: Array

    structure = "smooth"

    @property
    def unpenalised(self) -> Array:
        return self.l2 == 0

    def value(self, w: Array) -> Any:
        """The part of the penalty that is not smooth."""
        return 0

    @light
    def total(self, w: Array) -> Array:
        return dot(self.l2 * w, w) / 2 + self.value(w)

    def rise(self, old: Array, new: Array) -> Any:
        """The change in `value`."""
        return self.value(new) - self.value(old)

    def face(self, w: Array, grad: Array) -> Face:
        return Face(grad)

    def product(self, w: Array, face: Face, v: Array) -> Array | None:
        """The Hessian of `value` on the face, times v; None if it is 0."""
        return None

    def subgradient(self, w: Array, face: Face, step: Any, gradient: Array) -> tuple[Array, Any]:
        """A subgradient and its excess, from the quadratic model's gradient after a step."""
        return gradient, face.excess

    def gap_bound(self, w: Array, r: Array, curvature: Array, room: Array) -> Array:
        """The most that f can fall, if its Hessian is at least diag(curvature).

        `room` is f minus a lower bound on the loss, and so bounds the penalty at the minimum.
        """
        return _quadratic_gains(r, curvature).sum()


@pytree
class Piecewise(Smooth):
    """l1‖w‖₁, within bounds."""

    pieces: Pieces

    structure = "piecewise"

    @property
    def unpenalised(self) -> Array:
        return (self.l2 == 0) & (self.pieces.l1 == 0)

    def value(self, w: Array) -> Array:
        return (self.pieces.l1 * xp.abs(w)).sum()

    def rise(self, old: Array, new: Array) -> Array:
        return (self.pieces.l1 * (xp.abs(new) - xp.abs(old))).sum()  # It keeps its digits.

    @light
    def face(self, w: Array, grad: Array) -> Face:
        own, snapped = faces.orthant(w, self.pieces), self._snapped(w)
        held = (snapped != w) & (faces.least_subgradient(grad, snapped, self.pieces) == 0)
        free = own.free & ~held
        return Face(xp.where(free, grad + own.slope, grad), free)

    @light
    def subgradient(self, w: Array, face: Face, step: Any, gradient: Array) -> tuple[Array, Any]:
        pinned = faces.least_subgradient(gradient, self._snapped(w), self.pieces)
        return xp.where(face.free, gradient, pinned), face.excess

    def gap_bound(self, w: Array, r: Array, curvature: Array, room: Array) -> Array:
        l1, lower, upper = self.pieces
        to_bound = xp.abs(r * xp.where(r > 0, w - lower, upper - w))
        gains = xp.fmin(_quadratic_gains(r, curvature), to_bound)
        ratio = xp.where(l1 > 0, xp.abs(r) / l1, 0).max()
        return _either_bound(gains, l1 > 0, xp.abs(r * w), ratio, room)

    def _snapped(self, w: Array) -> Array:
        """w on the breakpoints that it misses only by rounding, as a mean of iterates may."""
        (l1, lower, upper), eps = self.pieces, np.finfo(w.dtype).eps
        negligible = (l1 > 0) & (l1 * xp.abs(w) < eps * Piecewise.value(self, w))
        for bound in (lower, upper):
            w = xp.where(xp.abs(w - bound) <= 4 * eps * xp.abs(w) + eps**3, bound, w)
        return xp.where(negligible, 0, w)


@pytree
class Groups(Piecewise):
    """l1‖w‖₁ + Σ strength·‖w_g‖. What no group holds is in a last one, of strength 0."""

    labels: Array
    strengths: Array

    structure = "groups"

    @property
    def unpenalised(self) -> Array:
        return super().unpenalised & (self.strengths[self.labels] == 0)

    @stage
    def value(self, w: Array) -> Array:
        return super().value(w) + dot(self.strengths, jnp.sqrt(self._sums(w**2)))

    @stage
    def rise(self, old: Array, new: Array) -> Array:
        both = jnp.sqrt(self._sums(old**2)) + jnp.sqrt(self._sums(new**2))
        changes = _ratio(self._sums((new - old) * (new + old)), both)
        return super().rise(old, new) + dot(self.strengths, changes)

    @stage
    def face(self, w: Array, grad: Array) -> Face:
        strength, norm = self.strengths[self.labels], self._norms(w)
        curvature = _ratio(strength, norm)
        face = super().face(w, grad + curvature * w)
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
        gains, covered = _quadratic_gains(r, curvature), self.strengths[self.labels] > 0
        by_groups = _either_bound(gains, covered, jnp.abs(r * w), ratio, room)
        return jnp.fmin(by_groups, super().gap_bound(w, r, curvature, room))

    @stage
    def on_face(self, w: Array, step: Array) -> Array:
        """w + step, with 0 for each coordinate or group that passes through 0."""
        moved = faces.orthant(w, self.pieces).clip(w + step)
        reverses = (self._sums(moved * w) < 0) & (self.strengths > 0)
        return jnp.where(reverses[self.labels], 0, moved)

    @stage
    def along(self, w: Array, grad: Array, step: Array, image: Array) -> Array:
        """The minimum of a quadratic and this penalty, from w to w + step. `image` is H·step."""

        def bisect(_: int, ends: Array) -> Array:
            x = w + (t := ends.mean()) * step
            slopes = self.pieces.l1 * jnp.sign(x)
            slopes += self.strengths[self.labels] * _ratio(x, self._norms(x))
            return ends.at[(dot(step, grad + t * image + slopes) >= 0).astype(int)].set(t)

        length = lax.fori_loop(0, 64, bisect, jnp.array([0, 1], w.dtype))[1]
        x = w + length * step
        return jnp.where(jnp.abs(x) <= 8 * jnp.finfo(w.dtype).eps * jnp.abs(w), 0, x)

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


@pytree
class Proximal(Smooth):
    """A penalty of which only `value` and `prox` are known."""

    penalty: Any
    coordinates: Coordinates

    structure = "prox"

    @stage
    def value(self, w: Array) -> Array:
        return jnp.asarray(self.penalty.value(self.coordinates.penalised(w)), w.dtype)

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
    def face(self, w: Array, grad: Array) -> Face:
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
        part = self.coordinates.penalised(v)
        landed = self.penalty.prox(part, steps.ravel()[-1] if steps.ndim else steps)
        return self.coordinates.with_penalised(v, tree.cast_like(landed, part))


def flatten(regulariser: Regulariser, coordinates: Coordinates) -> Smooth:
    """The regulariser in these coordinates. Padding gets an l2 and bounds that keep it at 0."""
    l2, structure = coordinates.spread("l2", regulariser.l2, 0, 1), regulariser.structure
    if structure == "smooth":
        return staging.place(Smooth(l2))
    if structure == "prox":
        return staging.place(Proximal(l2, regulariser.penalty, coordinates))
    own, rest = regulariser.declared_pieces(), Pieces(0, -np.inf, np.inf)
    l1, lower, upper = map(coordinates.spread, Pieces._fields, own, rest, Pieces(0, 0, 0))
    if regulariser.l1 is not None:
        l1 = l1 + coordinates.spread("l1", regulariser.l1, 0, 0)
    flat = Piecewise(l2, Pieces(l1, lower, upper))
    if structure == "groups":
        flat = Groups(l2, flat.pieces, *_groups(regulariser.penalty, coordinates))
    is_ours = isinstance(regulariser.penalty, Box | GroupLasso | None)
    if staging.is_eager() and not is_ours and not _agree(flat, regulariser, coordinates):
        raise ValueError(
            "penalty's `pieces` or `partition` describes another function than its `value`. "
            "Groups are numbered from 0, and each has its own strength."
        )
    return staging.place(flat)


@light
def first_order_gap(regulariser: Smooth, w: Array, grad: Array, room: Array) -> tuple[Array, Array]:
    """A subgradient, and the bound on the gap that it gives by itself: a duality gap."""
    face = regulariser.face(w, grad)
    r, excess = regulariser.subgradient(w, face, xp.zeros_like(room), face.gradient)
    return r, regulariser.gap_bound(w, r, regulariser.l2, room) + excess


@stage
def _agree(flat: Piecewise, regulariser: Regulariser, coordinates: Coordinates) -> Array:
    """Whether the declared structure has the penalty's value, at one arbitrary point."""
    probe = jnp.cos(jnp.arange(math.prod(coordinates.shape), dtype=coordinates.dtype))
    w = jnp.clip(probe.reshape(coordinates.shape), flat.pieces.lower, flat.pieces.upper)
    given = tree.replace(regulariser, l2=0.0).value(coordinates.unstack(w))
    return jnp.isclose(flat.value(w), given, rtol=1e-3, atol=0)


@stage
def _groups(penalty: Any, coordinates: Coordinates) -> tuple[Array, Array]:
    places = jnp.full(coordinates.shape, -1.0, coordinates.dtype)
    labels, strengths = penalty.partition(coordinates.penalised(places))
    labels = coordinates.with_penalised(places, jax.tree.map(lambda a: a.astype(float), labels))
    strengths = jnp.append(jnp.asarray(strengths, coordinates.dtype), 0)
    return labels.astype(jnp.int32) % len(strengths), strengths


def _quadratic_gains(r: Array, curvature: Array) -> Array:
    return xp.where(r == 0, 0, r * (r / curvature)) / 2


def _either_bound(gains: Array, covered: Array, products: Array, ratio: Any, room: Any) -> Array:
    """Where a norm covers the coordinates, |rᵀw*| is at most `ratio` times the norm's value."""
    by_norm = xp.where(covered, products, gains).sum() + xp.where(ratio == 0, 0, ratio * room)
    return xp.fmin(gains.sum(), by_norm)


def _ratio(x: Array, y: Array) -> Array:
    return jnp.where(y > 0, x / y, 0)
