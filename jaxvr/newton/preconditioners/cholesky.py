"""The preconditioner for a moderate dimension: the Hessian itself, factored."""

import functools
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxvr import staging, tree
from jaxvr.newton import factoring, lapack
from jaxvr.newton.objective import Hessian
from jaxvr.newton.plan import Plan
from jaxvr.newton.preconditioners.base import Preconditioner
from jaxvr.newton.vectors import block_product, per_block, with_l2
from jaxvr.products import einsum
from jaxvr.sampling import Batch
from jaxvr.staging import light, stage, xp
from jaxvr.tree import pytree

_SINGLE_PRECISION_FROM = 100  # A smaller Gram matrix is quick enough to form in float64.


@pytree
class Cholesky(Preconditioner, in_stages=True):
    """P is block diagonal, and P⁻¹ = root·rootᵀ in each block.

    Both have the axes (block, output, dim, output, dim), where a block has one output or all.
    """

    diagonal: Array
    matrix: Array
    root: Array
    damped: Array  # The ridge outweighs the true curvature in some direction.
    precise: Array  # Products in float32 have proved too coarse.

    @classmethod
    def blank(cls, plan: Plan, n: int, shape: tuple[int, ...], dtype: Any) -> Self:
        outputs, dim = shape
        blocks, size = {"joint": (1, outputs), "each": (outputs, 1)}.get(plan.blocks, (1, 1))
        matrix, root = (staging.zeros((blocks, size, dim, size, dim), dtype) for _ in range(2))
        false = xp.zeros((), bool)
        return cls(xp.ones((blocks * size, dim), dtype), matrix, root, false, false)

    @property
    def is_exact(self) -> Array:
        return ~self.damped

    @property
    def is_light(self) -> bool:
        return staging.is_short(self.root)

    def refresh(self, hessian: Hessian, key: Array, slow: Array) -> tuple[Self, Any]:
        return self.factored(hessian, None)[0], self.diagonal.shape[1] * hessian.pass_cost

    def solve(self, hessian: Hessian, v: Array) -> Array:
        root = _square(self.root)
        vectors = v.reshape(len(root), -1, root.shape[1])
        half = einsum("bki,bij->bkj", vectors, root)
        return einsum("bkj,bij->bki", half, root).reshape(v.shape)

    def product(self, v: Array) -> Array:
        """Pv, unless the outputs share a block."""
        return block_product(self.matrix, v)

    def restrict(self, free: Array, added: Array | None) -> Self:
        blocks, rows = len(self.matrix), len(self.diagonal)
        # Outputs that share a block share their free coordinates too.
        free = (per_block(xp.asarray(free, np.float32), rows) > 0).reshape(blocks, -1)
        matrix = self.matrix if added is None else _plus(self.matrix, added)

        def invert(size: int) -> Array:
            part, chosen = factoring.free_blocks(matrix, free, size)
            root = factoring.inverse_root(part, np.finfo(part.dtype).eps)[0]
            return _in_place(root, chosen, free, self.root.shape)

        return tree.replace(self, root=factoring.by_free_count(free, invert, self.root))

    def colour(self, noise: Array, block: Array) -> Array:
        if self.root.shape[1] > 1:
            return super().colour(noise, block)
        return einsum("kj,ij->ki", noise, _square(self.root)[block])

    def factored(self, hessian: Hessian, batches: Batch | None) -> tuple[Self, Array]:
        """P from all rows or a batch for each block, and whether any coordinate went unseen."""
        dtype, (_, outputs, dim, *_) = self.diagonal.dtype, self.root.shape
        in_dtype = functools.partial(self._factored, hessian, batches)
        if dtype == np.float32 or dim < _SINGLE_PRECISION_FROM or outputs > 1 or hessian.pass_cost:
            return in_dtype(dtype)
        both = staging.cond(~self.precise, lambda: in_dtype(np.dtype("f4")), (self, self.damped))
        precise = self.precise | both[0].damped
        new, unseen = staging.cond(precise, lambda: in_dtype(dtype), both)
        return tree.replace(new, precise=precise), unseen

    def _factored(self, hessian: Hessian, batches: Batch | None, dtype: np.dtype) -> tuple:
        shape, eps = self.matrix.shape, self.diagonal.dtype.type(np.finfo(dtype).eps)
        in_stages = lapack.is_on_host() and shape[1] == 1 and hessian.is_large(batches)
        gram = (_gram if in_stages else _compiled_gram)(hessian, batches, shape[:2], dtype)
        seen = _diagonal(gram, self.diagonal.shape)
        filled, unseen = hessian.filled(seen, complete=batches is None)
        matrix, diagonal = _with_l2(gram, filled, hessian.l2)
        root, ridge, damped = factoring.inverse_root(matrix, 8 * eps)
        matrix, root = _in_blocks(matrix, root, ridge, shape)
        changes = {"diagonal": diagonal, "matrix": matrix, "root": root, "damped": damped.any()}
        return tree.replace(self, **changes), unseen


def gram_diagonal(hessian: Hessian) -> Array:
    """The diagonal of one output's Hessian, from the program that builds an exact P."""
    gram = _compiled_gram(hessian, None, (1, 1), hessian.l2.dtype)
    return with_l2(hessian.filled(_diagonal(gram, (1, -1)), complete=True)[0], hessian.l2)


def _gram(hessian: Any, batches: Batch | None, shape: tuple[int, ...], dtype: Any) -> Array:
    """The loss's Hessian, in so many blocks of so many outputs."""
    if shape[1] > 1:
        return hessian.submatrix(jnp.arange(shape[1] * hessian.l2.shape[1]))[None]
    inputs = per_block(hessian.curvatures(), shape[0]), batches
    return staging.each(lambda block: hessian.gram(*block, dtype), inputs)


_compiled_gram = stage(_gram, static_argnums=(2, 3))


@functools.partial(light, static_argnums=1)
def _diagonal(gram: Array, shape: tuple[int, ...]) -> Array:
    return xp.abs(factoring.diagonals(gram)).reshape(shape)


@light
def _with_l2(gram: Array, filled: Array, l2: Array) -> tuple[Array, Array]:
    diagonal = with_l2(filled, l2)
    on_diagonal = xp.eye(gram.shape[1], dtype=bool)[None]
    return xp.where(on_diagonal, diagonal.reshape(len(gram), 1, -1), gram), diagonal


@functools.partial(light, static_argnums=3)
def _in_blocks(matrix: Array, root: Array, ridge: Array, shape: tuple) -> tuple[Array, Array]:
    matrix = factoring.plus_diagonal(matrix, ridge[:, None] * factoring.diagonals(matrix))
    return matrix.reshape(shape), root.reshape(shape)


@functools.partial(light, static_argnums=3)
def _in_place(root: Array, chosen: Array, free: Array, shape: tuple) -> Array:
    """The root of the chosen coordinates, in the rows of the free ones."""
    whole, stack = _square(xp.zeros(shape, root.dtype)), xp.arange(len(root))[:, None]
    whole = staging.write(whole, (stack, chosen, slice(chosen.shape[1])), root)
    return (whole * free[:, :, None]).reshape(shape)


@light
def _plus(matrix: Array, added: Array) -> Array:
    added = per_block(added, matrix.shape[0] * matrix.shape[1]).reshape(len(matrix), -1)
    return factoring.plus_diagonal(_square(matrix), added)


def _square(blocks: Array) -> Array:
    size = blocks.shape[1] * blocks.shape[2]
    return blocks.reshape(len(blocks), size, size)
