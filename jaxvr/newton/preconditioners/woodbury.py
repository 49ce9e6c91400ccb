"""The preconditioner for far fewer rows than columns: the exact Hessian, by Woodbury's identity."""

from typing import Any

import numpy as np
from jax import Array

from jaxvr import staging
from jaxvr.newton import factoring, lapack
from jaxvr.newton.linear_hessian import LinearHessian
from jaxvr.newton.plan import Plan
from jaxvr.newton.preconditioners.base import Preconditioner
from jaxvr.newton.preconditioners.diagonal import measure_diagonal
from jaxvr.newton.vectors import of_means, per_block
from jaxvr.products import matmul
from jaxvr.staging import light, stage, xp
from jaxvr.tree import pytree


@pytree
class Woodbury(Preconditioner, in_stages=True):
    """P = BᵀB + D for B = √curvatures·X, so P⁻¹ = D⁻¹ − D⁻¹Bᵀ(I + BD⁻¹Bᵀ)⁻¹BD⁻¹."""

    diagonal: Array
    ridge: Array  # This is D: l2, or just enough that the subtraction keeps some digits.
    kernel: Array  # This is XD⁻¹Xᵀ, which outlasts changes in the rows' curvatures.
    root: Array  # Its square is √curvatures·(I + BD⁻¹Bᵀ)⁻¹·√curvatures.
    damped: Array
    has_kernel: Array

    @classmethod
    def blank(cls, plan: Plan, n: int, shape: tuple[int, ...], dtype: Any) -> "Woodbury":
        ones, false = xp.ones((1, shape[1]), dtype), xp.zeros((), bool)
        kernel, root = (staging.zeros((n, n), dtype) for _ in range(2))
        return cls(ones, ones, kernel, root, false, false)

    @property
    def is_exact(self) -> Array:
        return ~self.damped

    def refresh(self, hessian: LinearHessian, key: Array, slow: Array) -> tuple["Woodbury", int]:
        of_loss, diagonal, _ = measure_diagonal(hessian, self.diagonal, key)
        old, centre = staging.fetch(((self.ridge, self.kernel), hessian.design.centre))
        ridge, outdated, damped = _ridge(of_loss, centre, hessian.l2, old[0])
        outdated |= ~self.has_kernel
        ridge, kernel = staging.cond(outdated, lambda: (ridge, _kernel(hessian, ridge)), old)
        scale = _scale(hessian.curvatures())
        root, *_ = factoring.inverse_root(_capacitance(kernel, scale), np.finfo(scale.dtype).eps)
        return Woodbury(diagonal, ridge, kernel, _scaled(root, scale), damped, outdated | True), 0

    def solve(self, hessian: LinearHessian, v: Array) -> Array:
        rows = matmul(self.root.T, hessian.design.matvec(v / self.ridge))
        return (v - hessian.design.rmatvec(matmul(self.root, rows))) / self.ridge


def _kernel(hessian: LinearHessian, ridge: Array) -> Array:
    in_stages = lapack.is_on_host() and hessian.is_large(None)
    return staging.place(hessian.kernel(ridge)) if in_stages else _compiled_kernel(hessian, ridge)


_compiled_kernel = stage(LinearHessian.kernel)


@light
def _scale(curvatures: Array) -> Array:
    return xp.sqrt(per_block(curvatures, 1))


@light
def _capacitance(kernel: Array, scale: Array) -> Array:
    return factoring.plus_diagonal((scale.T * kernel * scale)[None], xp.ones_like(scale))


@light
def _scaled(root: Array, scale: Array) -> Array:
    return scale.T * root[0]


@light
def _ridge(diagonal: Array, centre: Any, l2: Array, old: Array) -> tuple[Array, Array, Array]:
    """D, whether the old one is far from it, and whether it is well above l2."""
    # The Hessian's norm is at most its trace, and the subtraction errs by eps times that.
    l2, least = per_block(l2, 1), 30 * float(np.finfo(diagonal.dtype).eps) * diagonal.shape[1]
    # A product with a column errs in proportion to its mean, too.
    diagonal = xp.sqrt(diagonal) * xp.sqrt(diagonal + of_means(diagonal[:, :1], centre))
    ridge = xp.maximum(l2, least * diagonal)
    return ridge, ~(xp.abs(xp.log2(ridge / old)) < 2).all(), (ridge > 4 * l2).sum() > 1
