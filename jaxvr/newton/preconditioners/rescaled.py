"""One factored block that all outputs share, fitted to each output's own curvature and l2."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxvr import staging
from jaxvr.newton.objective import Hessian
from jaxvr.newton.preconditioners.base import Preconditioner
from jaxvr.newton.preconditioners.cholesky import Cholesky
from jaxvr.products import column_products, matmul
from jaxvr.staging import stage, xp
from jaxvr.tree import pytree


@pytree
class Rescaled(Preconditioner, in_stages=True):
    """The shared block is G + l2, and an output's is c·G + λ·l2. One basis makes all diagonal.

    In that basis l2 is diag(shares) and G is I − diag(shares).
    """

    shared: Cholesky
    basis: Array
    shares: Array
    curvatures: Array  # This is c, for each output.
    mean_l2: Array

    @staticmethod
    def around(shared: Any, outputs: int) -> "Rescaled":
        (_, dim), dtype = shared.diagonal.shape, shared.diagonal.dtype
        zeros = staging.zeros((dim, dim), dtype), xp.zeros(dim, dtype)
        return Rescaled(shared, *zeros, xp.ones(outputs, dtype), xp.ones((), dtype))

    @classmethod
    def blank(cls, *_: Any) -> "Rescaled":
        raise TypeError("Rescaled is made around another preconditioner")

    @property
    def diagonal(self) -> Array:  # type: ignore[override]
        return self.shared.diagonal

    def refresh(self, hessian: Hessian, key: Array, slow: Array) -> tuple["Rescaled", Any]:
        shared, passes = self.shared.refresh(hessian, key, slow)
        return Rescaled(shared, *_diagonalised(shared.root, hessian)), passes

    def solve(self, hessian: Hessian, v: Array) -> Array:
        strengths = jnp.where(self.mean_l2 > 0, hessian.l2.mean(axis=1) / self.mean_l2, 1)
        values = jnp.outer(self.curvatures, 1 - self.shares) + jnp.outer(strengths, self.shares)
        return matmul(matmul(v, self.basis) / jnp.maximum(values, 1e-6), self.basis.T)

    def unit_leverages(self, hessian: Hessian, key: Array) -> Array:
        return self.shared.unit_leverages(hessian, key)


@stage
def _diagonalised(root: Array, hessian: Hessian) -> tuple[Array, ...]:
    root, l2 = root.reshape(root.shape[2], -1), hessian.l2.mean(axis=0)
    shares, vectors = jnp.linalg.eigh(column_products(jnp.sqrt(l2)[:, None] * root))
    totals = hessian.curvatures().sum(axis=1)
    curvatures = jnp.where(totals.any(), totals / totals.mean(), 1)
    return matmul(root, vectors), jnp.clip(shares, 0, 1), curvatures, l2.mean()
