"""Parameters as one array of shape (outputs, dim), on which the Newton machinery works."""

import itertools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxvr import checks
from jaxvr.matrices.merged import Basis
from jaxvr.problems.linear_params import LinearParams, linear_params
from jaxvr.products import accurate_products
from jaxvr.staging import light, xp
from jaxvr.tree import PyTree, pytree, replace, static

_NEIGHBOURS = np.arange(1, 66) // 2 * (-1) ** np.arange(65)  # These are 0, −1, 1, −2, 2, …


@pytree
class PytreeCoordinates:
    """The leaves of any pytree, end to end in one row."""

    structure: Any = static()
    leaves: tuple[jax.ShapeDtypeStruct, ...] = static()

    first = 0  # No coordinate is known to be an intercept.

    @staticmethod
    def of(params: PyTree) -> "PytreeCoordinates":
        leaves, structure = jax.tree.flatten(params)
        return PytreeCoordinates(
            structure, tuple(jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) for leaf in leaves)
        )

    @property
    def shape(self) -> tuple[int, int]:
        return 1, sum(math.prod(leaf.shape) for leaf in self.leaves)

    @property
    def dtype(self) -> np.dtype:
        return jnp.result_type(jnp.float32, *self.leaves)

    @light
    def stack(self, x: PyTree) -> Array:
        parts = [xp.ravel(leaf).astype(self.dtype) for leaf in jax.tree.leaves(x)]
        return xp.concatenate(parts)[None]

    @light
    def unstack(self, vector: Array) -> PyTree:
        """The pytree, in at least float32."""
        ends = itertools.accumulate((math.prod(leaf.shape) for leaf in self.leaves), initial=0)
        return self.structure.unflatten(
            vector[0, start:end].reshape(leaf.shape).astype(jnp.promote_types(leaf.dtype, "f4"))
            for leaf, (start, end) in zip(self.leaves, itertools.pairwise(ends), strict=True)
        )

    @light
    def to_params(self, w: Array) -> PyTree:
        parts = zip(jax.tree.leaves(self.unstack(w)), self.leaves, strict=True)
        return self.structure.unflatten(part.astype(leaf.dtype) for part, leaf in parts)

    from_params = from_gradient = stack
    to_gradient = to_step = penalised = unstack

    def with_penalised(self, vector: Array, part: PyTree) -> Array:
        return self.stack(part)

    def spread(self, name: str, prefix: PyTree, rest: float, padding: float) -> Array:
        """A strength or a bound for each coordinate."""
        return self.stack(checks.spread(name, prefix, self.structure.unflatten(self.leaves)))

    def intercept_error(self, w: Array) -> Any:
        return 0


@pytree
class LinearCoordinates:
    """A row for each output: the intercept if it is fitted, the coefficients, and any padding.

    The intercept is that of the centred columns, b′ = b + (origin + centre)·coef. Otherwise a
    column with a large mean would be nearly collinear with it.
    """

    centre: Array | None  # It is None if there is no intercept.
    origin: Array | None  # This much was subtracted from the columns when X was stored.
    d: int = static()
    width: int = static()  # This counts the padding too.
    outputs: tuple[int, ...] = static()
    dtype: np.dtype = static()
    constrained: bool = static()
    basis: Basis | None = None  # If X's columns were merged, this maps the d merged ones back.

    @property
    def first(self) -> int:
        """The place of the first coefficient."""
        return int(self.centre is not None)

    @property
    def shape(self) -> tuple[int, int]:
        return math.prod(self.outputs), self.first + self.width

    @light
    def stack(self, x: LinearParams) -> Array:
        coef = x.coef[: self.d] if self.basis is None else self.basis.project(x.coef)
        return self._join(xp.reshape(x.intercept, (-1, 1)), coef, 0)

    @light
    def unstack(self, vector: Array) -> LinearParams:
        intercept = vector[:, 0] if self.first else xp.zeros(len(vector), vector.dtype)
        coef = self.penalised(vector)
        coef = coef if self.basis is None else self.basis.expand(coef)
        return linear_params(coef, intercept.reshape(self.outputs), self.outputs)

    def penalised(self, vector: Array) -> Array:
        return vector[:, self.first : self.first + self.d].T.reshape(self.d, *self.outputs)

    def with_penalised(self, vector: Array, coef: Array) -> Array:
        return self._join(vector[:, :1], coef, 0)

    @light
    def from_params(self, params: LinearParams) -> Array:
        w = self.stack(params)
        return self._with_intercept(w, self._centred_intercept(w)) if self.first else w

    @light
    def to_step(self, step: Array) -> LinearParams:
        if self.first:
            large, small = self._shift(step)
            step = self._with_intercept(step, (step[:, 0] - small) - large)
        return self.unstack(step)

    @light
    def to_params(self, w: Array) -> LinearParams:
        """`to_step`, with the last digits chosen so that a huge intercept rounds the least."""
        if self.origin is not None and not self.constrained:
            shifts = xp.abs(w[:, 1:] * self.origin[None])
            is_largest = xp.arange(-1, self.width)[None] == shifts.argmax(axis=1)[:, None]
            factors = (1 + np.finfo(self.dtype).eps * _NEIGHBOURS).astype(self.dtype)
            largest = xp.where(is_largest, w, 0).sum(axis=1)
            trials = factors[:, None] * largest[None]
            changes = (trials - largest[None]) * self.origin[shifts.argmax(axis=1)][None]
            large, small = (part[None] for part in self._shift(w))
            rest = w[None, :, 0] - small - changes
            best = xp.abs(((rest - large).astype(self.dtype) + large) - rest).argmin(axis=0)
            w = xp.where(is_largest, (xp.asarray(factors)[best] * largest)[:, None], w)
        return self.to_step(w)

    @light
    def intercept_error(self, w: Array) -> Any:
        """The most by which `to_params` may round the centred intercept."""
        if not self.first:
            return 0
        merged = replace(self, basis=None)
        params = merged.stack(merged.to_params(w))
        error = xp.abs(self._centred_intercept(params) - w[:, 0])
        # That difference has its own rounding, though far less of it from the origin.
        sizes = xp.abs(self._widened(self.centre))
        eps = float(np.finfo(sizes.dtype).eps)
        sizes = sizes if self.origin is None else sizes + 16 * eps**0.5 * xp.abs(self.origin)
        terms = (xp.abs(w[:, 1:]) * sizes[None]).sum(axis=1)
        return (error + eps / 2 * terms).max().astype(self.dtype)

    @light
    def from_gradient(self, grad: LinearParams) -> Array:
        return self._shear(self.stack(grad), -1)

    @light
    def to_gradient(self, grad: Array) -> LinearParams:
        return self.unstack(self._shear(grad, 1))

    def spread(self, name: str, strength: Any, rest: float, padding: float) -> Array:
        """A strength or a bound for each coordinate, in one row if the outputs all share it."""
        shape = (self.d, *np.shape(strength)[1:])
        coef = checks.spread(name, strength, jax.ShapeDtypeStruct(shape, self.dtype))
        return self._join(xp.full((math.prod(shape[1:]), 1), rest, self.dtype), coef, padding)

    def _join(self, intercept: Array, coef: Array, padding: float) -> Array:
        rows = coef.reshape(self.d, len(intercept)).T
        fill = xp.full((len(rows), self.width - self.d), padding, rows.dtype)
        return xp.concatenate([intercept.astype(rows.dtype)] * self.first + [rows, fill], axis=1)

    def _widened(self, x: Any) -> Array:
        """x in the widest floats that there are, if an origin has to cancel."""
        return x if self.origin is None else xp.asarray(x, float)

    def _shift(self, w: Array) -> tuple[Any, Array]:
        """(origin + centre)·coef, as a large part that is free of rounding and a small one."""
        coef = self._widened(w[:, 1:])
        of_centre = (coef * self._widened(self.centre)[None]).sum(axis=1)
        if self.origin is None:
            return 0, of_centre
        large, small = accurate_products(coef, self._widened(self.origin)[None])
        return large, small + of_centre

    def _centred_intercept(self, params: Array) -> Array:
        large, small = self._shift(params)
        return (params[:, 0] + large) + small

    def _with_intercept(self, w: Array, intercept: Array) -> Array:
        return xp.concatenate([intercept[:, None].astype(w.dtype), w[:, 1:]], axis=1)

    def _shear(self, grad: Array, sign: int) -> Array:
        if not self.first:
            return grad
        means = self._widened(self.centre) + (0 if self.origin is None else self.origin)
        coef = grad[:, 1:] + sign * grad[:, :1] * means[None]
        return xp.concatenate([grad[:, :1], coef.astype(grad.dtype)], axis=1)


Coordinates = PytreeCoordinates | LinearCoordinates
