"""The preconditioner for many rows: the factored Hessian of a sample of them.

A large sample is spread evenly over the rows. If it is small, or misses a column, or progress is
slow, rows are drawn by their leverage, which the preconditioner itself measures.
"""

import functools
from typing import Any, Self

import jax
from jax import Array

from jaxvr import sampling, staging, tree
from jaxvr.newton import leverage
from jaxvr.newton.objective import Hessian
from jaxvr.newton.plan import Plan
from jaxvr.newton.preconditioners.base import PROBES, Preconditioner
from jaxvr.newton.preconditioners.cholesky import Cholesky
from jaxvr.newton.vectors import per_block
from jaxvr.sampling import Batch
from jaxvr.staging import light, xp
from jaxvr.tree import pytree, static

_MOST_ROUNDS = 4


@pytree
class Sampled(Cholesky, in_stages=True):
    batches: Batch  # There is one for each block.
    leverages: Array
    has_leverages: Array
    rows: Array  # So many rows are not padding.
    starts_evenly: bool = static()
    keeps_sample: bool = static()

    @classmethod
    def blank(cls, plan: Plan, n: int, shape: tuple[int, ...], dtype: Any) -> Self:
        plain = Cholesky.blank(plan, n, shape, dtype)
        size = len(plain.matrix), plan.sample
        batches = Batch(xp.zeros(size, xp.int32), xp.zeros(size, dtype))
        leverages, evenly = staging.zeros((size[0], n), dtype), not plan.by_leverage
        own = batches, leverages, xp.zeros((), bool), xp.int32(plan.rows), evenly, plan.keeps_sample
        return cls(plain.diagonal, plain.matrix, plain.root, plain.damped, plain.precise, *own)

    @property
    def sample(self) -> Batch:
        return jax.tree.map(lambda stacked: stacked[0], staging.fetch(self.batches))

    def refresh(self, hessian: Hessian, key: Array, slow: Array) -> tuple[Self, Any]:
        size, dim = self.batches.rows.shape[1], self.diagonal.shape[1]

        def attempt(carry: tuple) -> tuple:
            old, passes, rounds, _ = carry
            evenly = even_sample(
                0 * key if self.keeps_sample else key,
                self.rows,
                self.leverages.shape,
                size,
                self.diagonal.dtype,
            )
            batches = staging.cond(
                old.has_leverages, lambda: old._by_leverage(hessian, key), evenly
            )
            new, unseen = old.factored(hessian, batches)

            def measure() -> tuple[Array, Array]:
                measured = Preconditioner.unit_leverages(new, hessian, key)
                return measured, _has_missed(hessian.curvatures(), measured, dim)

            # Leverage changes slowly with the curvature, and measuring it takes a pass.
            due = slow | (rounds > 0) | (~old.has_leverages & (unseen | (not self.starts_evenly)))
            leverages, missed = staging.cond(due, measure, (old.leverages, due & False))
            changes = {"leverages": leverages, "has_leverages": old.has_leverages | due}
            passes += (
                dim * size / self.leverages.shape[1] + (due + 0 * passes) * PROBES
            ) * hessian.pass_cost
            return tree.replace(new, batches=batches, **changes), passes, rounds + 1, missed

        zero = xp.zeros((), self.diagonal.dtype)
        start = (self, zero, zero, zero == 0)
        return staging.while_loop(lambda c: c[3] & (c[2] < _MOST_ROUNDS), attempt, start)[:2]

    def unit_leverages(self, hessian: Hessian, key: Array) -> Array:
        return staging.fetch(self.leverages)

    def _by_leverage(self, hessian: Hessian, key: Array) -> Batch:
        leverages, weights = staging.fetch((self.leverages, hessian.weights))
        return _draw(hessian.curvatures(), leverages, weights, key, self.batches.rows.shape[1])


def even_sample(key: Array, rows: Any, shape: tuple[int, ...], size: int, dtype: Any) -> Batch:
    """One stratified sample for all blocks. `shape` is their number, and the rows with padding."""
    drawn = xp.minimum((sampling.stratified(key, 1, size) * rows).astype(xp.int32), rows - 1)
    scale = xp.full((shape[0], size), rows / shape[1], dtype)
    return Batch(xp.broadcast_to(drawn, scale.shape), scale)


@functools.partial(light, static_argnums=4)
def _draw(curvatures: Array, leverages: Array, weights: Any, key: Array, size: int) -> Batch:
    def of_block(block: tuple[Array, Array]) -> Batch:
        batches = leverage.draw(block[0] * block[1], block[1], weights, key, shape=(1, size))
        return jax.tree.map(lambda stacked: stacked[0], batches)

    return staging.each(of_block, (per_block(curvatures, len(leverages)), leverages))


@light
def _has_missed(curvatures: Array, leverages: Array, dim: int) -> Array:
    """Leverage adds up to the dimension. Much more means that the sample missed key rows."""
    totals = (per_block(curvatures, len(leverages)) * leverages).sum(axis=1)
    return ~(totals < 3 * dim + 10).all()
