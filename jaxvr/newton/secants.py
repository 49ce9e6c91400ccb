"""A limited-memory BFGS correction to any approximate Newton step."""

import functools
import math
from typing import Any

import numpy as np
from jax import Array

from jaxvr import staging, tree
from jaxvr.checks import require_memory
from jaxvr.products import dot, einsum
from jaxvr.staging import OnDevice, light, xp
from jaxvr.tree import pytree

SLOTS = 8
_SINGLE_PRECISION_FROM = 2**15  # With so many parameters, reading the pairs is much of an epoch.


@pytree
class Secants(OnDevice):
    """Recent moves s and changes in gradient y, scaled so that sᵀy = 1, in a ring of slots.

    This is the compact form of Byrd, Nocedal and Schnabel (1994). R holds sᵢᵀyⱼ for i no later
    than j. It is triangular in order of age, so its inverse gains and loses a pair in O(slots²).
    """

    moves: Array
    changes: Array
    r_inverse: Array
    count: Array

    @staticmethod
    def empty(shape: tuple[int, ...], dtype: Any) -> "Secants":
        size = math.prod(shape)
        require_memory(f"Solving for {size:,} parameters", (2 * SLOTS + 16) * size * dtype.itemsize)
        dtype = dtype if size < _SINGLE_PRECISION_FROM else np.float32
        moves, changes = (staging.zeros((SLOTS, *shape), dtype) for _ in range(2))
        return Secants(moves, changes, xp.zeros((SLOTS, SLOTS), dtype), xp.int32(0))

    @light
    def correct_gradient(self, grad: Array) -> tuple[Array, Array]:
        """The gradient for an approximate Newton step to use, and what `correct_step` needs."""
        alpha = einsum("ij,j->i", self.r_inverse, _products(self.moves, grad))
        return grad - einsum("i,ikd->kd", alpha, self.changes), alpha

    @light
    def correct_step(self, step: Array, alpha: Array) -> Array:
        beta = einsum("i,ij->j", alpha + _products(self.changes, step), self.r_inverse)
        return step - einsum("i,ikd->kd", beta, self.moves)

    @light
    def restrict(self, free: Array) -> "Secants":
        """The pairs as the free coordinates alone see them."""
        moves = self.moves * free[None].astype(self.moves.dtype)
        products = einsum("ikd,jkd->ij", moves, self.changes)
        # A pair that lay mostly off the face says little about it.
        kept = (xp.diag(self.r_inverse) != 0) & (xp.diag(products) > 0.3)
        age, identity = (xp.arange(SLOTS) - self.count) % SLOTS, xp.eye(SLOTS, dtype=moves.dtype)
        # With sᵀy no longer 1, scaling s and y alike restores it.
        unit = xp.where(kept, xp.diag(products) ** -0.5, 0)
        power = xp.where(age[:, None] < age[None], -unit[:, None] * products * unit[None], 0)
        # R = I − power, which is nilpotent, so the geometric series for its inverse is finite.
        inverse = identity + power
        for _ in range(int(math.log2(SLOTS)) - 1):
            power = einsum("ij,jk->ik", power, power)
            inverse = einsum("ij,jk->ik", inverse, identity + power)
        scale = unit[:, None, None]
        return Secants(scale * moves, scale * self.changes, inverse * kept[None], self.count)

    def forget(self, condition: Any) -> "Secants":
        return tree.replace(self, r_inverse=xp.where(condition, 0, self.r_inverse))

    def remember(self, old: tuple[Array, Array], new: tuple[Array, Array]) -> "Secants":
        """Add the move between two pairs of a point and its gradient, in place."""
        return _written(self, *self._next_pair(old, new))

    @light
    def _next_pair(self, old: tuple[Array, Array], new: tuple[Array, Array]) -> tuple:
        move, change = new[0] - old[0], new[1] - old[1]
        curvature = dot(move, change)
        usable = (curvature > 0) & xp.isfinite(curvature)
        move, change = (
            xp.where(usable, v / xp.sqrt(curvature), 0).astype(self.moves.dtype)
            for v in (move, change)
        )
        is_new = xp.arange(SLOTS) == self.count % SLOTS
        kept = xp.where(is_new[:, None] | is_new[None], 0, self.r_inverse)
        column = is_new - einsum("ij,j->i", kept, _products(self.moves, change))
        r_inverse = xp.where(usable, kept + column[:, None] * is_new[None], 0)
        return move, change, r_inverse


@functools.partial(light, donate_argnums=0)
def _written(old: Secants, move: Array, change: Array, r_inverse: Array) -> Secants:
    """This is a stage of its own, since XLA copies an array that it both reads and writes."""
    slot = old.count % SLOTS
    moves, changes = staging.write(old.moves, slot, move), staging.write(old.changes, slot, change)
    return Secants(moves, changes, r_inverse, old.count + 1)


def _products(pairs: Array, v: Array) -> Array:
    return einsum("ikd,kd->i", pairs, v.astype(pairs.dtype))
