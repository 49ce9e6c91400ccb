"""The part of the objective that does not depend on the data."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from jaxvr import checks, constants, staging, tree
from jaxvr.penalties import Pieces
from jaxvr.penalties.sets import Constraint
from jaxvr.problems.linear_params import LinearParams
from jaxvr.products import at_full_precision
from jaxvr.tree import PyTree, Scalar, pytree


@pytree
class Regulariser:
    """(l2/2)‖w‖² + l1‖w‖₁ + penalty(w). The strengths are prefixes of the parameters' pytree.

    A linear model's intercept is never penalised, so there w is just `coef`.
    """

    l2: PyTree
    l1: PyTree | None = None
    penalty: Any = None

    @property
    def is_smooth(self) -> bool:
        return self.l1 is None and self.penalty is None

    @property
    def is_isotropic(self) -> bool:
        """Whether rotating a linear model's coefficients leaves the penalty as it is."""
        return self.is_smooth and jnp.shape(self.l2)[:1] in ((), (1,))

    @property
    def is_constraint(self) -> bool:
        """Whether the penalty declares that it is 0 in a set and infinite outside."""
        return getattr(self.penalty, "is_set", False)

    @property
    def structure(self) -> str:
        """What is known of all that is not smooth: see `Plan.step`."""
        if self.penalty is None or hasattr(self.penalty, "pieces"):
            return "smooth" if self.is_smooth else "piecewise"
        if hasattr(self.penalty, "partition"):
            return "groups"
        return self.penalty.structure if isinstance(self.penalty, Constraint) else "prox"

    def summary(self) -> list[str]:
        def show(strength: PyTree) -> str:
            readable = getattr(strength, "shape", None) == () and not staging.is_traced(strength)
            return f"{float(strength):.3g}" if readable else "…"

        parts = [
            f"{name}={show(x)}" for name, x in (("l2", self.l2), ("l1", self.l1)) if x is not None
        ]
        penalty = getattr(self.penalty, "wrapped", self.penalty)
        return parts + [f"penalty={type(penalty).__name__}"] * (penalty is not None)

    def l2_like(self, params: PyTree) -> PyTree:
        """The l2 strength of every parameter."""
        return _with_rest(params, checks.spread("l2", self.l2, _penalised(params)), 0)

    def l2_product(self, v: PyTree) -> PyTree:
        """l2·v: the l2 term's gradient at v, and its Hessian times v."""
        return jax.tree.map(jnp.multiply, self.l2_like(v), tree.widen(v))

    def declared_pieces(self) -> Pieces:
        """The penalty's own l1 and bounds, as prefixes of the penalised parameters."""
        return Pieces(*self.penalty.pieces()) if hasattr(self.penalty, "pieces") else Pieces()

    def pieces(self, params: PyTree) -> Pieces:
        """The whole l1 strength, and the bounds, of every parameter."""
        w = _penalised(params)
        l1, lower, upper = map(checks.spread, Pieces._fields, self.declared_pieces(), [w] * 3)
        l1 = l1 if self.l1 is None else tree.add(l1, checks.spread("l1", self.l1, w))
        return Pieces(*map(_with_rest, [params] * 3, (l1, lower, upper), Pieces()))

    def value(self, params: PyTree) -> jax.Array:
        w, value = _penalised(params), tree.dot(params, self.l2_product(params)) / 2
        if self.l1 is not None:
            value += tree.dot(checks.spread("l1", self.l1, w), jax.tree.map(jnp.abs, w))
        if self.penalty is not None:
            value += jnp.asarray(penalty_value(self.penalty, w), value.dtype)
        return value

    def prox(self, params: PyTree, step: Scalar) -> PyTree:
        if self.is_smooth:
            return params
        w = _penalised(params)
        if self.l1 is not None:
            thresholds = tree.scale(step, checks.spread("l1", self.l1, w))
            w = jax.tree.map(lambda w, t: (w - jnp.clip(w, -t, t)).astype(w.dtype), w, thresholds)
        if self.penalty is not None:
            w = penalty_prox(self.penalty, w, step)
        return params._replace(coef=w) if isinstance(params, LinearParams) else w

    def feasible(self, params: PyTree) -> PyTree:
        """The nearest point that meets the constraints, if there are any."""
        return params if self.penalty is None else _projected(self, params)


def as_regulariser(l2: Any, l1: Any, penalty: Any) -> Regulariser:
    l2 = checks.map_arrays(functools.partial(checks.as_strength, "l2"), l2)
    l1 = checks.map_arrays(functools.partial(checks.as_strength, "l1"), 0.0 if l1 is None else l1)
    if not staging.is_traced(l1) and not any(leaf.any() for leaf in jax.tree.leaves(l1)):
        l1 = None
    if penalty is not None and not (hasattr(penalty, "value") and hasattr(penalty, "prox")):
        raise TypeError(
            f"penalty must have `value` and `prox`, as jaxvr.penalties do; got {penalty!r}"
        )
    regulariser = Regulariser(l2, l1, constants.as_pytree(penalty))
    if l1 is not None and regulariser.structure not in ("piecewise", "groups"):
        raise ValueError(
            "l1 combines only with box, group_lasso and penalties that declare the same structure, "
            "for which the two proximal steps compose. Put the l1 term in the penalty's own "
            "`value` and `prox`."
        )
    return regulariser


def penalty_value(penalty: Any, w: PyTree) -> jax.Array:
    return checks.returned("the penalty's value", at_full_precision(penalty.value, w), 0.0)


def penalty_prox(penalty: Any, w: PyTree, step: Scalar) -> PyTree:
    landed = at_full_precision(penalty.prox, w, step)
    return tree.cast_like(checks.returned("the penalty's prox", landed, w), w)


@staging.stage
def _projected(regulariser: Regulariser, params: PyTree) -> PyTree:
    return regulariser.prox(params, 1e-30)


def _penalised(params: PyTree) -> PyTree:
    return params.coef if isinstance(params, LinearParams) else params


def _with_rest(params: PyTree, part: PyTree, fill: float) -> PyTree:
    """`part` for the penalised parameters and `fill` for the others."""
    if not isinstance(params, LinearParams):
        return part
    return params._replace(coef=part, intercept=jnp.full_like(params.intercept, fill))
