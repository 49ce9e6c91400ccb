"""Constraints: bounds, or any convex set that has a projection."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from jaxvr import checks, constants, staging, tree
from jaxvr.tree import PyTree, pytree, static

# The default method has better steps for these of optax's sets than a projection alone allows.
_SHAPES = {"projection_l2_ball": "ball", "projection_simplex": "simplex"}
_BOUNDS: dict[str, Callable[..., tuple]] = {
    "projection_box": lambda lower, upper: (lower, upper),
    "projection_hypercube": lambda scale=1: (0, scale),
    "projection_linf_ball": lambda scale=1: (-scale, scale),
    "projection_non_negative": lambda: (0, np.inf),
}


class Pieces(NamedTuple):
    """A penalty that acts on each parameter alone: l1·|w|, within lower ≤ w ≤ upper."""

    l1: PyTree = 0.0
    lower: PyTree = -np.inf
    upper: PyTree = np.inf


def box(lower: Any = -np.inf, upper: Any = np.inf) -> "Box":
    """The constraint lower ≤ w ≤ upper. Each bound is a number, an array or a prefix of w.

    Examples:
      >>> unit = jaxvr.penalties.box(0, 1)
      >>> problem = jaxvr.least_squares([[1, 0], [0, 1]], [3, -2], penalty=unit)
      >>> print(jaxvr.solve(problem).params.coef)
      [1. 0.]
    """

    def as_bound(name: str, bound: Any) -> PyTree:
        bound = checks.map_arrays(lambda leaf: checks.as_array(name, leaf) * 1.0, bound)
        if not staging.is_traced(bound) and any(np.isnan(b).any() for b in jax.tree.leaves(bound)):
            raise ValueError(f"{name} must not be NaN; use ±inf for no bound")
        return bound

    lower = as_bound("lower", -np.inf if lower is None else lower)
    upper = as_bound("upper", np.inf if upper is None else upper)
    comparable = jax.tree_util.all_leaves([lower, upper]) and not staging.is_traced((lower, upper))
    # How a vector lines up with a matrix depends on the problem, which checks such a pair itself.
    if (
        comparable
        and {np.ndim(lower), np.ndim(upper)} != {1, 2}
        and np.any(np.asarray(lower) > np.asarray(upper))
    ):
        raise ValueError(f"lower must not exceed upper, but they are {lower} and {upper}")
    return Box(lower, upper)


def non_negative() -> "Box":
    """The constraint w ≥ 0."""
    return box(lower=0.0)


def constraint(projection: Callable[..., PyTree], *arguments: Any) -> "Box | Constraint":
    """The constraint that w lies in a convex set, given by `projection(w, *arguments)`.

    The balls, boxes and simplex of `optax.projections` will do. On a set that is not convex, such
    as a sphere, a solve finds a stationary point. The arguments are traced, so new values do not
    recompile.

    Examples:
      >>> simplex = jaxvr.penalties.constraint(optax.projections.projection_simplex)
      >>> problem = jaxvr.least_squares([[1, 0], [0, 1]], [1, 0.5], penalty=simplex)
      >>> print(jaxvr.solve(problem).params.coef.round(2))
      [0.75 0.25]
    """
    if not callable(projection):
        raise TypeError(f"projection must be a function, not {type(projection).__name__}")
    is_optaxs = any(projection is known for known in vars(optax.projections).values())
    name = projection.__name__ if is_optaxs else ""
    # optax and `box` line an array of bounds up with the parameters in different ways.
    if name in _BOUNDS and all(np.ndim(leaf) == 0 for leaf in jax.tree.leaves(arguments)):
        return box(*_BOUNDS[name](*arguments))
    return Constraint(arguments, constants.as_pytree(projection), _SHAPES.get(name, "prox"))


@pytree
class Box:
    lower: PyTree
    upper: PyTree

    built_in = True  # So what it declares needs no check.
    is_set = True

    def pieces(self) -> Pieces:
        return Pieces(lower=self.lower, upper=self.upper)

    def value(self, w: PyTree) -> Array:
        return _indicator(w, self.prox(w, 1.0))

    def prox(self, w: PyTree, step: Any) -> PyTree:
        bounds = checks.spread("lower", self.lower, w), checks.spread("upper", self.upper, w)
        return tree.cast_like(jax.tree.map(jnp.clip, w, *bounds), w)


@pytree
class Constraint:
    arguments: tuple
    projection: Callable[..., PyTree]
    structure: str = static()  # It is "ball", "simplex", or "prox" for a set of unknown shape.

    is_set = True

    @property
    def size(self) -> Any:
        """A ball's radius, or a simplex's sum."""
        return self.arguments[0] if self.arguments else 1.0

    def value(self, w: PyTree) -> Array:
        return _indicator(w, self.prox(w, 1.0))

    def prox(self, w: PyTree, step: Any) -> PyTree:
        # Every point of a sphere is nearest to its centre, where a projection divides 0 by 0.
        found, some = (self.projection(v, *self.arguments) for v in (w, optax.tree.ones_like(w)))
        is_undefined = jnp.isnan(tree.norm(found)) & jnp.isfinite(tree.norm(w))
        return tree.cast_like(tree.where(is_undefined, some, found), w)


def _indicator(w: PyTree, projected: PyTree) -> Array:
    """0 if w is its own projection, to within rounding, and infinity if not."""
    distance = tree.norm(tree.subtract(w, projected))
    eps = max(float(jnp.finfo(leaf.dtype).eps) for leaf in jax.tree.leaves(projected))
    return jnp.where(distance > eps**0.5 * tree.norm(w), jnp.inf, 0).astype(distance.dtype)
