"""The curvature constants from which plain methods take their steps."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxvr import sampling, tree
from jaxvr.problems.base import Problem
from jaxvr.problems.evaluation import Evaluation
from jaxvr.staging import stage
from jaxvr.tree import PyTree

_POWER_STEPS = 4


class Smoothness(NamedTuple):
    """Curvature at one point, of the loss and the l2 term together."""

    examples: Array  # Lᵢ, of each weighted example
    objective: Array  # β, of their mean
    convexity: Array  # the part of α that the l2 term guarantees
    passes: Array

    def of_example(self, importance: bool) -> Array:
        """L: the largest Lᵢ, or their mean when rows are drawn in proportion to them."""
        return self.examples.mean() if importance else self.examples.max()

    def of_batch(self, size: int, importance: bool) -> tuple[Array, Array]:
        """L(b) = L/b + (1 − 1/b)·β and ρ(b) = L/b, for b rows drawn with replacement."""
        residual = self.of_example(importance) / size
        return residual + (1 - 1 / size) * self.objective, residual


def operator_norm(product: Callable[[PyTree], PyTree], start: PyTree, steps: int) -> Array:
    """Power iteration, which approaches the operator's norm from below."""

    def step(_: int, carry: tuple[PyTree, Array]) -> tuple[PyTree, Array]:
        v, norm = carry
        image = product(tree.scale(1 / jnp.maximum(norm, jnp.finfo(norm.dtype).tiny), v))
        return image, tree.norm(image)

    return lax.fori_loop(0, steps, step, (start, tree.norm(start)))[1]


def l2_range(problem: Problem, params: PyTree) -> tuple[Array, Array]:
    """The least and the greatest l2 strength of any parameter that is fitted."""
    leaves = jax.tree.leaves(problem.fitted(problem.regulariser.l2_like(params)))
    least = jnp.stack([leaf.min(initial=jnp.inf) for leaf in leaves]).min()
    return least, jnp.stack([leaf.max(initial=0) for leaf in leaves]).max()


@functools.partial(stage, static_argnames="objective")
def measure(
    problem: Problem, snapshot: Evaluation, key: Array, objective: bool = True
) -> Smoothness:
    """The constants at the snapshot. Without `objective`, β is only bounded, which is cheaper."""
    examples, passes = problem.example_smoothness(snapshot, key)
    alpha, most = l2_range(problem, snapshot.params)
    examples += most.astype(examples.dtype)
    # Where there is no curvature at all, any step is as good a first guess as another.
    examples = jnp.where(examples.any(), examples, 1)
    if not objective:
        return Smoothness(examples, examples.mean(), alpha, jnp.asarray(passes, examples.dtype))

    v = jax.tree.map(lambda g: sampling.noise(key, g.shape, 4).astype(g.dtype) - 0.4, snapshot.grad)
    largest = operator_norm(functools.partial(problem.hessian_product, snapshot), v, _POWER_STEPS)
    passes += _POWER_STEPS * (problem.difference_cost - 1)  # Stored curvatures cost no gradient.
    beta = jnp.fmin(1.2 * jnp.where(largest > 0, largest, jnp.inf), examples.mean())
    return Smoothness(examples, beta, alpha, jnp.asarray(passes, examples.dtype))
