"""The preconditioner for large n and d: a diagonal, and a Nyström sketch of what is stiffest."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxvr import sampling, staging, tree
from jaxvr.newton.objective import Hessian
from jaxvr.newton.plan import Plan
from jaxvr.newton.preconditioners.base import Preconditioner
from jaxvr.newton.preconditioners.diagonal import measure_diagonal
from jaxvr.newton.vectors import per_block
from jaxvr.products import matmul
from jaxvr.staging import stage, xp
from jaxvr.tree import pytree

_POWER_STEPS = 2


@pytree
class Nystrom(Preconditioner, in_stages=True):
    """P = diag(scale)⁻¹·(I + factorᵀ·factor)·diag(scale)⁻¹, in O(rank·d) memory."""

    diagonal: Array
    scale: Array
    factor: Array
    shrink: Array  # With it, (I + factorᵀ·factor)^-½ = I − factorᵀ·shrink·factor.

    @classmethod
    def blank(cls, plan: Plan, n: int, shape: tuple[int, ...], dtype: Any) -> "Nystrom":
        dim, rank = shape[1], plan.rank or 0
        ones, shrink = xp.ones((1, dim), dtype), xp.zeros((rank, rank), dtype)
        return cls(ones, ones, staging.zeros((rank, dim), dtype), shrink)

    def refresh(self, hessian: Hessian, key: Array, slow: Array) -> tuple["Nystrom", Any]:
        of_loss, diagonal, passes = measure_diagonal(hessian, self.diagonal, key)
        new = tree.replace(self._sketched(hessian, of_loss, key), diagonal=diagonal)
        return new, passes + _POWER_STEPS * len(self.factor) * hessian.pass_cost

    def solve(self, hessian: Hessian, v: Array) -> Array:
        return self.scale * self._half(self._half(self.scale * v))

    def colour(self, noise: Array, block: Array) -> Array:
        return self.scale * self._half(noise)

    @stage
    def restrict(self, free: Array, added: Array | None) -> "Nystrom":
        ratio = 1 if added is None else lax.rsqrt(1 + self.scale**2 * per_block(added, 1))
        factor = jnp.where(free.any(axis=0, keepdims=True), ratio * self.factor, 0)
        return self._with(ratio * self.scale, factor)

    @stage
    def _sketched(self, hessian: Hessian, diagonal: Array, key: Array) -> "Nystrom":
        """Sketch the loss's Hessian, scaled to a unit diagonal."""
        eps, l2 = jnp.finfo(diagonal.dtype).eps, per_block(hessian.l2, 1)
        unit, curvatures = lax.rsqrt(diagonal + l2), hessian.curvatures().mean(axis=0)

        def power_step(_: int, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            test = jnp.linalg.qr(carry[1].T)[0].T
            return test, unit * hessian.times(curvatures, unit * test)

        signs = sampling.signs(key, self.factor.shape, diagonal.dtype)
        test, image = lax.fori_loop(0, _POWER_STEPS, power_step, (signs, signs))
        values, vectors = jnp.linalg.eigh(matmul(test, image.T))
        values = jnp.maximum(jnp.abs(values), 100 * eps * jnp.abs(values).max() + eps**2)
        factor = lax.rsqrt(values)[:, None] * matmul(vectors.T, image) / unit
        # What the sketch misses is no stiffer than the last direction that it caught.
        scale = lax.rsqrt(jnp.maximum(values.min(), eps**0.5) * diagonal + l2)
        return self._with(scale, scale * factor)

    def _with(self, scale: Array, factor: Array) -> "Nystrom":
        squares, vectors = jnp.linalg.eigh(matmul(factor, factor.T))
        root = jnp.sqrt(1 + jnp.maximum(squares, 0))
        shrink = matmul(vectors / (root * (1 + root))[None], vectors.T)
        return Nystrom(self.diagonal, scale, factor, shrink)

    def _half(self, vectors: Array) -> Array:
        return vectors - matmul(matmul(matmul(vectors, self.factor.T), self.shrink), self.factor)
