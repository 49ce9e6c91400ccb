"""Jacobi's preconditioner: the Hessian's diagonal."""

from typing import Any

from jax import Array

from jaxvr import staging
from jaxvr.newton.objective import Hessian
from jaxvr.newton.plan import Plan
from jaxvr.newton.preconditioners.base import Preconditioner
from jaxvr.newton.vectors import add, per_block, with_l2
from jaxvr.staging import light, xp
from jaxvr.tree import pytree


@pytree
class Diagonal(Preconditioner, in_stages=True):
    diagonal: Array

    is_light = True

    @classmethod
    def blank(cls, plan: Plan, n: int, shape: tuple[int, ...], dtype: Any) -> "Diagonal":
        return cls(xp.ones((shape[0] if plan.blocks == "each" else 1, shape[1]), dtype))

    def refresh(self, hessian: Hessian, key: Array, slow: Array) -> tuple["Diagonal", Any]:
        of_loss, diagonal, passes = measure_diagonal(hessian, self.diagonal, key)
        if len(self.diagonal) > 1:
            diagonal = _for_each_output(of_loss, hessian.curvatures(), hessian.l2)
        return Diagonal(diagonal), passes

    def solve(self, hessian: Hessian, v: Array) -> Array:
        return v / self.diagonal

    def restrict(self, free: Array, added: Array | None) -> "Diagonal":
        return self if added is None else Diagonal(add(staging.fetch(self.diagonal), added))


def measure_diagonal(hessian: Hessian, old: Array, key: Array) -> tuple[Array, Array, Any]:
    """The diagonal of the loss's Hessian, the same with l2, and the passes that it took."""
    of_loss, passes = hessian.diagonal(_without_l2(staging.fetch(old), hessian.l2), key)
    return of_loss, with_l2(of_loss, hessian.l2), passes


@light
def _for_each_output(of_loss: Array, curvatures: Array, l2: Array) -> Array:
    totals = curvatures.sum(axis=1, keepdims=True)
    return xp.fmax(totals / totals.mean(), 1e-6) * of_loss + l2


@light
def _without_l2(diagonal: Array, l2: Array) -> Array:
    return xp.maximum(per_block(diagonal - l2, 1), 0)
