"""The group lasso."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxvr import checks, staging, tree
from jaxvr.tree import PyTree, Scalar, pytree, static


def group_lasso(strength: Any, groups: Any = None) -> "GroupLasso":
    """strength·Σ_g ‖w_g‖₂, which sets whole groups of coefficients to zero (Yuan and Lin, 2006).

    Args:
      strength: a number, or one for each group in the sorted order of their labels.
      groups: a label for each row of w. By default each row is a group: for `multinomial` that
        drops a feature from all classes at once.
    """
    strength = checks.as_strength("strength", strength)
    if groups is None:
        return GroupLasso(strength, None, None)
    if staging.is_traced(groups):
        raise TypeError("groups sets the shapes of the compiled program, so it cannot be traced")
    if any(np.ndim(label) for label in groups):
        raise ValueError("groups must hold one label for each coefficient, such as [0, 0, 1, 1, 2]")
    labels, numbers = np.unique(np.asarray(groups), return_inverse=True)
    if strength.shape not in ((), labels.shape):
        raise ValueError(f"strength must be a number or one for each of the {len(labels)} groups")
    return GroupLasso(strength, numbers.astype(np.int32), len(labels))


@pytree
class GroupLasso:
    strength: Any
    groups: Any
    count: int | None = static()

    built_in = True  # So what it declares needs no check.

    def value(self, w: PyTree) -> Array:
        norms = (jnp.sqrt(self._sums(leaf**2)) for leaf in jax.tree.leaves(tree.widen(w)))
        return sum(
            (jnp.sum(self.strength * norm).astype(norm.dtype) for norm in norms),
            jnp.zeros((), jnp.float32),
        )

    def prox(self, w: PyTree, step: Scalar) -> PyTree:
        def shrink(leaf: Array) -> Array:
            squares = self._sums(leaf**2)
            norms = jnp.sqrt(jnp.where(squares > 0, squares, 1))
            share = step * self._spread(self.strength / norms, leaf)
            return (leaf * jnp.maximum(0, 1 - share)).astype(leaf.dtype)

        return jax.tree.map(shrink, w)

    def partition(self, w: PyTree) -> tuple[PyTree, Array]:
        """The number of each parameter's group, and the groups' strengths."""
        labels, strengths, first = [], [], 0
        for leaf in jax.tree.leaves(w):
            count = len(self._sums(leaf))
            labels.append(self._spread(first + jnp.arange(count), leaf))
            strengths.append(jnp.broadcast_to(self.strength, count))
            first += count
        return jax.tree.unflatten(jax.tree.structure(w), labels), jnp.concatenate(strengths)

    def _sums(self, leaf: Array) -> Array:
        rows = jnp.atleast_1d(leaf).sum(axis=tuple(range(1, leaf.ndim)))
        if self.groups is None:
            return rows
        if len(self.groups) != len(rows):
            raise ValueError(f"groups has {len(self.groups)} labels for {len(rows)} coefficients")
        return jax.ops.segment_sum(rows, self.groups, self.count)

    def _spread(self, per_group: Array, leaf: Array) -> Array:
        rows = per_group if self.groups is None else per_group[self.groups]
        return jnp.broadcast_to(rows.reshape(leaf.shape[:1] + (1,) * (leaf.ndim - 1)), leaf.shape)
